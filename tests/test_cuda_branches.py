"""Every command that takes --device, on a fake GPU. tests/test_gpu.py needs a real one."""

import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from PIL import Image

from attncache import open_cache, train_student
from tests import fake_cuda
from tests.fake_cuda import commands
from tests.support import list_leaf_commands, write_benchmark

pytestmark = pytest.mark.skipif(not fake_cuda.SUPPORTED, reason="fake_cuda needs a newer torch")

DATA = "--benchmark folder --data data --limit 3"
TRAIN = "train --cache cache --source sam --steps 2 --holdout 1"
SHORT = "--steps 2 --batch-size 2 --holdout 1"
PAIRS = "--images data/images --masks foreground"
MPVIT = "--set mpvit.model=mpvit_tiny " + " ".join(
    f"--set mpvit.options.{name}=[{n},{n},{n},{n}]"
    for name, n in (("depths", 1), ("widths", 8), ("paths", 1))
)
COMMANDS = {
    "extract": "extract data/images --cache cache --recipe tiny --shard-size 2",
    "dense clip": "extract data/images --cache cache --recipe mpvit --teacher clip",
    "compact": "extract data/images --cache compact --recipe tiny --compact --limit 2",
    "plan": "cache plan data/images --recipe tiny --measure 1",
    "verify": "cache verify cache --recompute 1 --images data/images",
    "repair": "cache repair broken --images data/images",
    "train": f"{TRAIN} --out run",
    "validate": f"{TRAIN} --out validated --validate folder --data unseen",
    "micro-batches": f"{TRAIN} --out accumulated --micro-batch 1 --set train.precision=bf16 "
    "--set train.recompute_activations=true --set train.clip_norm=1",
    "live": "train --live data/images --recipe tiny --source blur --steps 1 --out live",
    "mpvit": f"{TRAIN} --recipe mpvit --batch-size 2 --out mpvit {MPVIT}",
    "quick extract": "extract data/images --cache quick-cache --recipe quick-tiny",
    "quick train": f"train --cache quick-cache --source blur {SHORT} --out quick",
    "quick eval": f"eval quick {DATA} --precision auto --protocol single",
    "eval": f"eval run {DATA} --precision auto",
    "eval mpvit": "eval mpvit --benchmark folder --data unseen --examples data --protocol single",
    "segment": "segment run unseen/images --classes data/classes.txt --out masks --precision auto",
    "ablate": f"ablate --cache cache --source none --steps 1 --out study {DATA} --protocol single",
    "demo": "demo --images data/images --recipe tiny --limit 2 --set train.steps=1 --out demo",
    "segfix train": f"segfix train {DATA} --recipe segfix-tiny {SHORT} --out segfix "
    "--set train.optimiser=sgd --set train.precision=auto",
    "segfix apply": "segfix apply segfix --images unseen/images --predictions unseen/masks "
    "--out fixed --precision auto",
    "segfix offsets": "segfix offsets segfix --images unseen/images --out offsets",
    "prime train": f"prime train run {DATA} --recipe prime-demo --examples data {SHORT} "
    "--out primer",
    "prime eval": "prime eval primer --benchmark folder --data unseen --segfix segfix "
    "--protocol single --precision auto",
    "focus train": f"focus train {PAIRS} --recipe focus-tiny {SHORT} --out focus "
    "--set train.precision=auto",
    "focus predict": "focus predict focus --images unseen/images --out cut",
}
"""Ordered so that each command follows those that write its inputs."""
LIBRARY_HOST_SYNCS = {"focus train": ["methods/focus/model/decoder.py"]}
"""transformers' pixel decoder uploads its maps' shapes by blocking copies, within one call."""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpu")
    write_benchmark(directory / "data", range(4))
    write_benchmark(directory / "unseen", [10])
    (directory / "foreground").mkdir()
    for path in (directory / "data/masks").iterdir():
        mask = np.asarray(Image.open(path))
        Image.fromarray(mask == mask[-1, 0]).save(directory / "foreground" / path.name)
    return directory


@pytest.fixture(scope="module")
def run_on_gpu(directory):
    """A function that calls a function of `commands` in the fake GPU's process."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, fake_cuda.install_fake_cuda) as pool:
        yield lambda function, *arguments: pool.submit(function, directory, *arguments).result(300)


@pytest.fixture(scope="module")
def extracted(run_on_gpu, directory):
    result = run_on_gpu(commands.run_command, COMMANDS["extract"])
    shutil.copytree(directory / "cache", directory / "broken")
    (directory / "broken/sam/c.1.0.0").unlink()
    return result


@pytest.fixture(scope="module")
def get_result(run_on_gpu, extracted):
    """A function that returns a command's result, after running the preceding commands."""
    results = {"extract": extracted}

    def run_until(target):
        for name, command in COMMANDS.items():
            if name not in results:
                try:
                    results[name] = run_on_gpu(commands.run_command, command)
                except Exception as error:
                    results[name] = error
            if name == target:
                break
        if isinstance(results[target], Exception):
            raise results[target]
        return results[target]

    return run_until


@pytest.mark.parametrize("name", COMMANDS)
def test_command_logs_device_and_has_no_host_sync_in_steps(get_result, name):
    result = get_result(name)
    assert f"({fake_cuda.DEVICE_NAME}) in " in result.log_output
    files = [location.partition(":")[0] for location in result.host_syncs]
    assert files in ([], LIBRARY_HOST_SYNCS.get(name)), " ".join(result.host_syncs)


def test_every_command_with_a_device_is_covered():
    for name, command in list_leaf_commands().items():
        if any(parameter.name == "device" for parameter in command.params):
            assert any(line.startswith(f"{name} ") for line in COMMANDS.values()), name


def test_host_tensor_is_detected(run_on_gpu, extracted):
    with pytest.raises(RuntimeError, match=r"device.*aten\.mul"):
        run_on_gpu(commands.run_with_host_tensor, f"{TRAIN} --out faulty")


def test_host_sync_in_step_is_detected(run_on_gpu, extracted):
    (location,) = run_on_gpu(commands.run_with_host_sync, f"{TRAIN} --out synchronising").host_syncs
    assert location.startswith("train/trainer.py:")


def test_fp16_extraction_is_close_to_cpu(extracted, directory, cache):
    gpu_cache = open_cache(directory / "cache")
    for field in cache.fields:
        actual, expected = (c.read(field, "01.png").astype("f4") for c in (gpu_cache, cache))
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected), field


def test_resumed_fp16_run_improves_like_cpu_run(run_on_gpu, extracted, directory):
    command = "train --cache cache --source sam --steps 6 --holdout 1 --out resumed --json"
    run_on_gpu(commands.run_command, command, 3)
    actual = json.loads(run_on_gpu(commands.run_command, command).stdout)
    expected = train_student(
        directory / "cache", directory / "cpu", source="sam", steps=6, holdout=1
    )
    assert (actual["device"], actual["precision"]) == ("cuda", "fp16")
    gain = expected.before["loss"] - expected.after["loss"]
    assert actual["before"]["loss"] - actual["after"]["loss"] == pytest.approx(gain, rel=0.1)
