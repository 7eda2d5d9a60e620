"""A task that trains in milliseconds, for tests of what `run_training` does around any task."""

import hashlib

import pytest
import torch
from torch import nn

from attncache import Interrupted, load_recipe
from attncache.core.settings import TaskRecipe
from attncache.train.fit import TrainTask, build_task_identity, run_training
from attncache.train.loader import BatchLoader
from attncache.train.objective import Objective, ObjectiveTerm
from tests.ranks import signal_at_step
from tests.support import CPU


def hash_number(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


class ToyLoader(BatchLoader):
    def __init__(self):
        self.id_groups, self.device, self.identity = [list("0123456")], CPU, {}
        self.image_hashes = {image_id: hash_number(image_id) for image_id in self.id_groups[0]}

    def load_batch(self, request):
        return {"x": torch.tensor([[float(image_id)] for image_id in request.ids])}


class LinearObjective(Objective):
    terms = (ObjectiveTerm("error"),)

    def __init__(self):
        super().__init__()
        self.line = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))

    def forward(self, batch):
        return {"error": (self.line(batch["x"]) - batch["x"]).square().mean()}

    def get_weights(self):
        return self.state_dict()

    def get_settings(self):
        return {"width": 4}


_TRAIN = load_recipe("tiny").train.model_copy(
    update={"holdout": 1, "warmup_steps": None, "workers": 0}
)


def run_toy_task(out, settings=None, source="toy", **hooks):
    """Two epochs of three steps. `settings` are those of `train`."""
    loader, recipe = ToyLoader(), TaskRecipe(train=_TRAIN.model_copy(update=settings))
    identity = build_task_identity(loader, recipe, source)
    return run_training(
        loader, TrainTask(source, recipe, identity, LinearObjective, False, **hooks), out
    )


def interrupt_toy_task(step, out, settings=None, **hooks):
    with signal_at_step(step), pytest.raises(Interrupted):
        run_toy_task(out, settings, **hooks)
