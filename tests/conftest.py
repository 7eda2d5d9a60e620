import logging
import os
import platform
import shutil
import socket
from functools import partial
from pathlib import Path

import pytest

# Exact comparisons assume fp32, which is the default only on a processor without bf16.
os.environ.update({"ATEN_CPU_CAPABILITY": "avx2"} if platform.machine() == "x86_64" else {})
# The hub's HTTP client passes this timeout to epoll, which raises OverflowError above 2**31 ms.
os.environ.update(HF_HUB_ETAG_TIMEOUT="300")

from attncache import extract_cache, train_student
from attncache.cli.app import main
from tests.support import FORMATS, write_benchmark, write_images

BROWSER_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="session")
def fixtures_directory():
    """The directory of real samples and oracles, which is not part of the repository."""
    directory = os.environ.get("ATTNCACHE_FIXTURES")
    if directory and Path(directory).is_dir():
        return Path(directory)
    return skip_or_fail_test("ATTNCACHE_FIXTURES is not set to the sample data directory")


@pytest.fixture(scope="session", autouse=True)
def user_cache_directory(tmp_path_factory):
    """Isolate the tests from the user's cache directory and from SLURM's GPU variables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNCACHE_HOME", str(tmp_path_factory.mktemp("user")))
        for variable in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"):
            patch.delenv(variable, raising=False)
        yield


@pytest.fixture(scope="session")
def chromium():
    paths = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    return next(paths, None) or skip_or_fail_test("Chromium is not on PATH")


@pytest.fixture
def page(chromium):
    from playwright.sync_api import sync_playwright  # CUDA images do not have it

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        page = browser.new_page(offline=True)
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        browser.close()
    assert not errors
    assert len([url for url in urls if not url.startswith("data:")]) == 1


def skip_or_fail_test(reason):
    (pytest.fail if os.environ.get("ATTNCACHE_REQUIRE_FIXTURES") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Seven images. Shared: do not modify."""
    return write_images(tmp_path_factory.mktemp("images"), range(7))


@pytest.fixture(scope="session")
def cache(images, tmp_path_factory):
    """All of `tiny`'s teachers for `images`, in shards of three. Shared: do not modify."""
    path = tmp_path_factory.mktemp("cache")
    return extract_cache(images, path, recipe="tiny", shard_size=3, device="cpu")


@pytest.fixture(scope="session")
def tar_cache(images, tmp_path_factory):
    """`cache` in webdataset format. Shared: do not modify."""
    options = {"recipe": "tiny", "shard_size": 3, "format": "webdataset", "device": "cpu"}
    return extract_cache(images, tmp_path_factory.mktemp("tars"), **options)


@pytest.fixture(params=FORMATS)
def cache_in_each_format(request):
    """`cache`, then `tar_cache`."""
    return request.getfixturevalue("cache" if request.param == "zarr" else "tar_cache")


@pytest.fixture
def cache_copy_in_each_format(cache_in_each_format, tmp_path):
    return shutil.copytree(cache_in_each_format.path, tmp_path / "cache")


@pytest.fixture(scope="session")
def large_cache(tmp_path_factory):
    """160 images in shards of 8, at grid 8, for the `sam` source. Shared: do not modify."""
    directory = tmp_path_factory.mktemp("large")
    options = {"recipe": "tiny", "grid": 8, "shard_size": 8, "batch_size": 8, "device": "cpu"}
    images = write_images(directory / "images", range(160))
    return extract_cache(images, directory / "cache", teachers=["dino", "crops", "sam"], **options)


@pytest.fixture
def benchmark_directory(tmp_path):
    """`images` with masks, as a `folder` benchmark."""
    return write_benchmark(tmp_path / "data", range(7))


@pytest.fixture(scope="session")
def trained_run(cache, tmp_path_factory):
    """A finished run. Shared: do not modify."""
    out = tmp_path_factory.mktemp("trained")
    train_student(cache.path, out, source="sam", device="cpu", overrides=["train.lr=0.01"])
    return out


@pytest.fixture
def images_copy(images, tmp_path):
    return shutil.copytree(images, tmp_path / "images")


@pytest.fixture
def cache_copy(cache, tmp_path):
    return shutil.copytree(cache.path, tmp_path / "cache")


@pytest.fixture
def offline(monkeypatch):
    """Fail the test on any attempt to use the network."""

    def fail_connection(*arguments, **options):
        pytest.fail("The network was used.")

    monkeypatch.setattr(socket, "getaddrinfo", fail_connection)
    monkeypatch.setattr(socket.socket, "connect", fail_connection)


@pytest.fixture(autouse=True)
def on_cpu(request, monkeypatch):
    """Exact comparisons assume fp32, so only tests marked `gpu` see a GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs the CLI in-process and returns (exit status or message, stdout)."""
    logger = logging.getLogger("attncache")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, [] if name == "handlers" else getattr(logger, name))

    def run_cli(*arguments):
        monkeypatch.setattr("sys.argv", ["attncache", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, capsys.readouterr().out

    return run_cli


@pytest.fixture
def aot_eager_compile(monkeypatch):
    """Make `torch.compile` trace the forward and backward graphs without a C++ compiler."""
    import torch
    from torch._dynamo.utils import counters

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr("attncache.runtime.compiling._probe_compiler", lambda device: None)
    torch.compiler.reset()
    counters.clear()
