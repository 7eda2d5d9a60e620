"""A small task on images of several shapes, and a reference implementation of its training."""

import os
from collections import defaultdict

import torch
from torch import nn

from attncache import load_recipe
from attncache.runtime.distributed import DistributedContext
from attncache.train.objective import Objective, ObjectiveTerm
from attncache.train.trainer import Trainer
from tests.ranks import LOOPBACK
from tests.support import CPU

STEPS, LEARNING_RATE = 3, 0.05
_RANDOM = torch.Generator().manual_seed(0)
IMAGES = [torch.randn(length, 3, generator=_RANDOM) for length in (2, 2, 2, 5, 7, 5, 9, 5)]
"""As (tokens, channels). At a size of 2, the first six need 4 micro-batches, and the rest 2."""


class MixedCountObjective(Objective):
    terms = (
        ObjectiveTerm("token", 2, count=lambda batch: batch["x"].shape[:2].numel()),
        ObjectiveTerm("image", 0.5),
    )

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(3, 4)

    def forward(self, batch):
        y = self.linear(batch["x"])
        return {"token": y.square().mean(), "image": y.amax(1).mean()}

    def get_weights(self):
        return dict(self.state_dict())

    def get_settings(self):
        return {}


def build_trainer():
    settings = {"optimiser": "sgd", "weight_decay": 0, "batch_size": 8, "micro_batch": 2}
    config = load_recipe("tiny", {f"train.{key}": value for key, value in settings.items()}).train
    return Trainer(MixedCountObjective(), config, DistributedContext(CPU))


def group_by_shape(images):
    by_shape = defaultdict(list)
    for image in images:
        by_shape[image.shape].append(image)
    return [{"x": torch.stack(group)} for group in by_shape.values()]


def run_reference_training():
    """The losses before training, and the weights after it."""
    model, history = MixedCountObjective(), []
    optimiser = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    for _ in range(STEPS):
        outputs = [model.linear(image) for image in IMAGES]
        token = torch.cat(outputs).square().mean()
        image = torch.stack([output.amax(0) for output in outputs]).mean()
        loss = 2 * token + 0.5 * image
        history.append({"loss": loss.item(), "token": token.item(), "image": image.item()})
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return history[0], model.get_weights()


def run_rank(rank, port, out):
    """Save what `run_reference_training` returns, as one of two ranks computes it."""
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    os.environ.update(address | LOOPBACK, RANK=str(rank), WORLD_SIZE="2")
    trainer, batch = build_trainer(), group_by_shape(IMAGES[6:] if rank else IMAGES[:6])
    losses = trainer.evaluate_batches([batch])
    for _ in range(STEPS):
        trainer.train_step(batch, LEARNING_RATE)
    torch.save((losses, trainer.objective.get_weights()), out)
