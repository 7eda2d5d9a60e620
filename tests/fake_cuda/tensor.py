"""The tensors of the fake GPU, and CUDA's rules for operations on them."""

import traceback
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import attncache

PACKAGE = f"{Path(attncache.__file__).parent}/"
aten = torch.ops.aten
HALF_DTYPES = (torch.float16, torch.bfloat16)
MATMUL_OPS = {
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.convolution,
    aten.convolution_backward,
}
INDEX_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPY_OPS = {aten._to_copy, aten.copy_}
SYNC_OPS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal}
"""Operations whose result or result shape requires a host synchronisation."""

host_syncs_in_steps = set()
"""The `file:line` of each host synchronisation in a training step, in evaluation's encoder thread
or in a teacher's forward pass."""


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device="cuda:0",
        )
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"GpuTensor({self.on_host})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, args, kwargs or {})


class Event:
    """Replaces `torch.cuda.Event`. Operations are synchronous here, so it only records syncs."""

    def __init__(self, **options):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        _record_host_sync()

    def elapsed_time(self, end):
        return 1.0


class Dispatcher(TorchDispatchMode):
    """Also intercepts operations without a GPU input, such as `zeros` and `to`."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, args, kwargs or {})


def _dispatch_operation(operation, args, kwargs):
    kind = operation.overloadpacket
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    gpu_inputs = {id(tensor.on_host): tensor for tensor in tensors if isinstance(tensor, GpuTensor)}
    if kwargs.get("device") is not None:
        output_on_gpu = torch.device(kwargs["device"]).type == "cuda"
    else:
        output_on_gpu = args[0].is_cuda if kind is aten.copy_ else bool(gpu_inputs)
    if not gpu_inputs and not output_on_gpu:
        return operation(*args, **kwargs)

    if kind not in COPY_OPS and "device" not in kwargs:
        _check_same_device(operation, args, tensors)
    if _needs_host_sync(kind, args, kwargs, output_on_gpu):
        _record_host_sync()
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = tree_map_only(GpuTensor, lambda tensor: tensor.on_host, (args, kwargs))
    result = _run_on_host(operation, args, kwargs)
    if not output_on_gpu:
        return result

    def wrap_output(values):
        is_mutated = operation._schema.is_mutable and id(values) in gpu_inputs
        return gpu_inputs[id(values)] if is_mutated else GpuTensor(values)

    return tree_map_only(torch.Tensor, wrap_output, result)


def _check_same_device(operation, args, tensors):
    """CUDA accepts from the host only scalars, and indices into a tensor on the GPU."""
    indices = args[1] if operation.overloadpacket in INDEX_OPS and args[0].is_cuda else ()
    for tensor in tensors:
        if tensor.ndim and not tensor.is_cuda and not any(tensor is index for index in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def _needs_host_sync(kind, args, kwargs, output_on_gpu):
    if kind in COPY_OPS:
        source = args[1] if kind is aten.copy_ else args[0]
        non_blocking = args[2:] == (True,) or kwargs.get("non_blocking")
        return source.is_cuda != output_on_gpu and not non_blocking
    if kind in INDEX_OPS:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or not index.is_cuda for index in indices)
    return kind in SYNC_OPS


def _record_host_sync():
    frames = [frame for frame in traceback.extract_stack() if frame.filename.startswith(PACKAGE)]
    functions = {(Path(frame.filename).name, frame.name) for frame in frames}
    in_addon = ("pipeline.py", "_build_job") in functions
    in_encoder = ("pipeline.py", "_predict_chunk") in functions and not in_addon
    in_teacher = ("runner.py", "_run_batch") in functions
    if ("trainer.py", "train_step") in functions or in_encoder or in_teacher:
        host_syncs_in_steps.add(f"{frames[-1].filename.removeprefix(PACKAGE)}:{frames[-1].lineno}")


def _run_on_host(operation, args, kwargs):
    """Run `operation` on the host, emulating the dtype combinations that only CUDA accepts."""
    kind = operation.overloadpacket
    if kind in (aten._softmax, aten._log_softmax):
        values, dim, half_to_float = args
        return operation(values.float() if half_to_float else values, dim, False)
    if kind in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        *inputs, dtype = args
        return operation(*inputs, inputs[0].dtype).to(dtype)
    dtypes = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
    if kind in MATMUL_OPS and len(dtypes) == 1 and (dtype := dtypes.pop()) in HALF_DTYPES:
        # Tensor cores accumulate in fp32, which is also much faster on a CPU.
        result = operation(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda values: values.to(dtype), result)
    return operation(*args, **kwargs)
