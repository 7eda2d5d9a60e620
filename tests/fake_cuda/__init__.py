"""A fake CUDA device, so that the CUDA branches of whole commands run on any machine.

Tensors report cuda:0 and store their values on the host. As on a real GPU, mixing devices raises,
autocast uses CUDA's op lists, and some operations synchronise the host. It does not model NCCL,
SyncBatchNorm, Triton, streams, graphs, memory or speed.

`install_fake_cuda` is irreversible and uses private torch APIs, so it runs in a separate process.
"""

import os

import torch
from torch import nn
from torch.nn import functional
from torch.utils._device import _device_constructors

from tests.fake_cuda.backward import run_backward
from tests.fake_cuda.tensor import Dispatcher

SUPPORTED = hasattr(torch._C, "_ensureCUDADeviceGuardSet")
DEVICE_NAME = "Fake GPU"


def install_fake_cuda():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # hide real GPUs
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` dispatches a copy op
    _device_constructors()  # caches the unpatched `torch.empty`
    torch.backends.cudnn.enabled = False
    return_values = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "mem_get_info": (2**30, 2**30),
        "current_device": 0,
        "get_device_name": DEVICE_NAME,
    }
    no_ops = ("_lazy_init", "set_device", "synchronize", "manual_seed", "manual_seed_all")
    for name, value in (return_values | dict.fromkeys(no_ops)).items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)

    empty = torch.empty
    torch.empty = lambda *shape, pin_memory=False, **options: empty(*shape, **options)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.backward = run_backward
    nn.Module._apply = _convert_module
    functional.scaled_dot_product_attention = _compute_attention
    Dispatcher().__enter__()


def _convert_module(module, convert, recurse=True):
    """Replace the parameters of `module`, since a tensor cannot become a subclass in place."""
    for submodule in module.modules() if recurse else [module]:
        for name, parameter in submodule.named_parameters(recurse=False, remove_duplicate=False):
            with torch.no_grad():
                value = convert(parameter)
            if value is not parameter:
                submodule._parameters[name] = nn.Parameter(value, parameter.requires_grad)
        for name, buffer in submodule.named_buffers(recurse=False, remove_duplicate=False):
            submodule._buffers[name] = convert(buffer)
    return module


def _compute_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options
):
    """Use the math backend, since selecting a fused kernel would query the driver."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
    with torch.autocast(device, enabled=False):
        inputs = (x.to(dtype).float() for x in (query, key, value))
        reference = torch.ops.aten._scaled_dot_product_attention_math
        return reference(*inputs, attn_mask, dropout_p, is_causal, **options)[0].to(dtype)
