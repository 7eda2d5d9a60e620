"""Run `attncache train` in real processes, and stop it at given steps."""

import json
import os
import signal
import sys
import zlib
from contextlib import contextmanager
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from attncache.cli.app import main
from attncache.train.trainer import Trainer
from tests.support import find_free_port, join_processes, run_python, start_process

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@contextmanager
def hook_train_steps(callback):
    """Call `callback(step, batch)` before each training step, counting from 1 on entry."""
    train_step, steps = Trainer.train_step, count(1)

    def run_hooked_step(self, batch, lr):
        callback(next(steps), batch)
        return train_step(self, batch, lr)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", run_hooked_step)
        yield


def signal_at_step(step, signal_number=signal.SIGTERM):
    return hook_train_steps(
        lambda current, _: current == step and signal.raise_signal(signal_number)
    )


def build_train_command(cache, out, *arguments):
    command = ["train", "--cache", cache.path, "--source", "sam", "--out", out, *arguments]
    return list(map(str, command))


def _run_rank(environment, arguments, signals, record):
    os.environ.update(environment)
    os.setpgrp()
    torch.set_num_threads(1)
    sys.argv = ["attncache", *arguments, "--device", "cpu"]

    def handle_step(step, batch):
        if record:
            with open(f"{record}.{environment['RANK']}", "a") as file:  # noqa: PTH123
                print([zlib.crc32(image.numpy().tobytes()) for image in batch["image"]], file=file)
        if step in signals:
            os.killpg(os.getpid(), signals[step])  # the group contains only this process

    with hook_train_steps(handle_step):
        main()


def launch_training(cache, out, *arguments, **options):
    return launch_command(build_train_command(cache, out, *arguments), **options)


def launch_command(arguments, ranks=1, signals=None, record=None):
    """Start `ranks` processes. `signals[rank][step]` is the signal that a rank sends itself."""
    shared = {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    return [
        start_process(
            _run_rank,
            {**os.environ, **shared, **LOOPBACK, "RANK": str(rank)},
            list(map(str, arguments)),
            (signals or {}).get(rank, {}),
            record,
        )
        for rank in range(ranks)
    ]


def run_train_ranks(cache, out, *arguments, **options):
    """Train, and return the exit status of each rank."""
    return join_processes(*launch_training(cache, out, *arguments, **options))


def run_torchrun(options, port, arguments):
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    launcher = ["-m", "torch.distributed.run", *address, *options]
    return run_python(*launcher, "-m", "attncache", *arguments, env=os.environ | LOOPBACK)


def read_recorded_batches(record):
    """Return the sorted image checksums of all ranks, per step."""
    files = sorted(record.parent.glob(f"{record.name}.*"))
    steps = zip(*(map(json.loads, file.read_text().splitlines()) for file in files), strict=True)
    return [sorted(image for part in step for image in part) for step in steps]


def get_latest_checkpoint_step(out):
    return max((int(path.stem[5:]) for path in out.glob("checkpoints/step-*")), default=0)


def read_metrics(out):
    """Read metrics.jsonl, without the timing keys."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not key.endswith("_s")} for line in lines]


def assert_same_run(out, expected, exact=True):
    models = [run / "model.safetensors" for run in (out, expected)]
    summaries = [json.loads((run / "summary.json").read_text()) for run in (out, expected)]
    metrics = [
        [*read_metrics(run), summary["before"] or {}, summary["after"] or {}]
        for run, summary in zip((out, expected), summaries, strict=True)
    ]
    if exact:
        assert models[0].read_bytes() == models[1].read_bytes()
        assert metrics[0] == metrics[1]
    else:
        torch.testing.assert_close(*map(load_file, models), atol=2e-5, rtol=0)
        assert metrics[0] == [pytest.approx(line, rel=1e-4) for line in metrics[1]]
