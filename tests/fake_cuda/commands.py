"""Functions that run in the fake GPU's process."""

import io
import logging
import shlex
import signal
from contextlib import chdir, nullcontext, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import torch

from attncache import Interrupted
from attncache.cli.app import app
from attncache.train.trainer import Trainer
from tests.fake_cuda.tensor import Event, host_syncs_in_steps
from tests.ranks import signal_at_step


@dataclass
class CommandResult:
    stdout: str
    log_output: str
    host_syncs: list[str]


def run_command(directory, command, stop_at=None):
    """Run `command` in `directory`, with SIGTERM at step `stop_at`. Exceptions propagate."""
    stdout, log_output = io.StringIO(), io.StringIO()
    logger = logging.getLogger("attncache")
    logger.handlers = [logging.StreamHandler(log_output)]
    logger.setLevel(logging.INFO)
    host_syncs_in_steps.clear()
    interruption = signal_at_step(stop_at, signal.SIGTERM) if stop_at else nullcontext()
    events = mock.patch.object(torch.cuda, "Event", Event)
    with chdir(directory), redirect_stdout(stdout), interruption, events:
        try:
            status = app(shlex.split(command), standalone_mode=False)
        except Interrupted:
            status = not stop_at
    assert not status, stdout.getvalue()
    return CommandResult(stdout.getvalue(), log_output.getvalue(), sorted(host_syncs_in_steps))


def run_with_host_tensor(directory, command):
    """Run `command` with an injected fault: the losses are multiplied by a host tensor."""
    compute_terms = Trainer._compute_terms

    def compute_faulty_terms(*arguments):
        values = compute_terms(*arguments)
        return values * torch.ones(len(values))

    with mock.patch.object(Trainer, "_compute_terms", compute_faulty_terms):
        return run_command(directory, command)


def run_with_host_sync(directory, command):
    """Run `command` with an injected fault: each micro-batch reads its losses on the host."""
    compute_terms = Trainer._compute_terms

    def compute_faulty_terms(*arguments):
        values = compute_terms(*arguments)
        assert values.isfinite().all()
        return values

    with mock.patch.object(Trainer, "_compute_terms", compute_faulty_terms):
        return run_command(directory, command)
