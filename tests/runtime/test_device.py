"""Device selection and process group setup, with a mocked driver and network."""

from datetime import timedelta

import pytest
import torch
from torch import distributed as dist

from attncache import AttncacheError
from attncache.cache.storage.timeout import READ_TIMEOUT_SECONDS
from attncache.runtime import distributed
from attncache.runtime.device import enable_tf32, resolve_device
from tests.support import CPU

CUDA = torch.device("cuda")


def make_failing_mock(message):
    def raise_error(*args, **kwargs):
        raise RuntimeError(message)

    return raise_error


@pytest.mark.parametrize(
    "variable",
    ["CUDA_VISIBLE_DEVICES=0", "SLURM_JOB_GPUS=0", "SLURM_STEP_GPUS=2,3", "SLURM_GPUS_ON_NODE=1"],
)
def test_unusable_allocated_gpu_raises_unless_cpu_is_requested(monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    monkeypatch.setattr(
        torch.cuda, "init", make_failing_mock("The NVIDIA driver is too old.\nUpdate it.")
    )
    for name in (None, "cuda"):
        with pytest.raises(AttncacheError, match=f"{variable}.*driver is too old.*--device cpu"):
            resolve_device(name)
    assert resolve_device("CPU") == CPU


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES=-1", "SLURM_GPUS_ON_NODE=0"])
def test_job_without_gpu_uses_cpu(monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    assert resolve_device() == CPU


def test_gpu_without_kernels_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch, "ones", make_failing_mock("CUDA error: no kernel image is available")
    )
    with pytest.raises(AttncacheError, match=r"cuda.*no kernel image.*--device cpu"):
        resolve_device()


@pytest.mark.parametrize(("dtype", "tf32"), [(torch.float16, True), (torch.float32, False)])
def test_tf32_is_set_so_that_inductor_can_read_it(dtype, tf32):
    with enable_tf32(CUDA, dtype):
        assert torch.backends.cuda.matmul.allow_tf32 == tf32
        assert torch.get_float32_matmul_precision() == ("high" if tf32 else "highest")
    assert not torch.backends.cuda.matmul.allow_tf32


def test_timeout_exceeds_read_timeout_and_gloo_error_names_interface_variable(monkeypatch):
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "=ib0"}
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "ib0")])
    timeouts = {}
    monkeypatch.setattr(
        dist, "init_process_group", lambda backend, timeout: timeouts.update({backend: timeout})
    )
    monkeypatch.setattr(dist, "get_backend", lambda *_: "nccl")
    monkeypatch.setattr(dist, "new_group", make_failing_mock("Gloo connectFullMesh failed"))
    with pytest.raises(AttncacheError, match=r"connectFullMesh.*GLOO_SOCKET_IFNAME"):
        distributed.DistributedContext(CUDA)
    assert timeouts["nccl"] > 2 * timedelta(seconds=READ_TIMEOUT_SECONDS)
    assert variables["GLOO_SOCKET_IFNAME"] == "ib0"
