"""The trainer's options, on a task that is not distillation."""

import pytest
import torch
from torch import nn

from attncache import AttncacheError, load_recipe
from attncache.runtime.distributed import DistributedContext
from attncache.train.objective import Objective, ObjectiveTerm
from attncache.train.trainer import Trainer
from tests.support import find_free_port, join_processes, start_process
from tests.train import shapes

BATCH = {"x": torch.linspace(-1, 1, 150).view(2, 3, 5, 5)}


class Shrink(Objective):
    terms = (ObjectiveTerm("size"),)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    def forward(self, batch):
        return {"size": self.conv(batch["x"]).square().mean()}

    def get_weights(self):
        return self.state_dict()

    def get_settings(self):
        return {}

    def get_lr_scale(self, parameter):
        return 0.1 if parameter == "conv.bias" else 1


def build_trainer(**settings):
    config = load_recipe("tiny", {f"train.{key}": value for key, value in settings.items()}).train
    return Trainer(Shrink(), config, DistributedContext(torch.device("cpu")))


def test_sgd_with_clipping_and_lr_scales_matches_reference():
    trainer, reference = build_trainer(optimiser="sgd", clip_norm=0.1, weight_decay=0), Shrink()
    groups = [{"params": [reference.conv.weight]}, {"params": [reference.conv.bias], "lr": 0.05}]
    optimiser = torch.optim.SGD(groups, lr=0.5, momentum=0.9)
    for _ in range(3):
        trainer.train_step(BATCH, 0.5)
        optimiser.zero_grad()
        reference(BATCH)["size"].backward()
        assert nn.utils.clip_grad_norm_(reference.parameters(), 0.1) > 0.1
        optimiser.step()
    torch.testing.assert_close(trainer.objective.state_dict(), reference.state_dict())


@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
def test_restored_trainer_matches_with_channels_last(optimiser):
    uninterrupted, resumed = build_trainer(optimiser=optimiser), build_trainer(optimiser=optimiser)
    uninterrupted.train_step(BATCH, 0.01)
    resumed.load_state_dict(
        {name: value.clone() for name, value in uninterrupted.state_dict().items()}
    )
    for trainer in (uninterrupted, resumed):
        trainer.train_step(BATCH, 0.01)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_sync_batch_norm_refuses_uneven_batch_split():
    uneven = build_trainer(batch_size=8, micro_batch=2)
    uneven.distributed.world_size = 3
    uneven.check_equal_micro_batches(8)
    uneven.objective.norm = nn.SyncBatchNorm(4)
    uneven.check_equal_micro_batches(9)
    with pytest.raises(AttncacheError, match="--micro-batch"):
        uneven.check_equal_micro_batches(8)


def test_fp16_sgd_recovers_from_first_step_overflow(monkeypatch):
    # Fresh memory may hold anything, and zeros would hide the bug.
    monkeypatch.setattr(torch, "empty_like", lambda x, **_: torch.full_like(x, torch.nan))
    skipped, reference = (build_trainer(optimiser="sgd", precision="fp16") for _ in range(2))
    skipped.scaler, reference.scaler = (torch.GradScaler("cpu", scale) for scale in (256.0, 128.0))
    skipped.train_step({"x": 1e5 * BATCH["x"]}, 0.1)
    for trainer in (skipped, reference):
        trainer.train_step(BATCH, 0.1)
    assert not torch.equal(reference.objective.conv.weight, Shrink().conv.weight)
    torch.testing.assert_close(skipped.objective.get_weights(), reference.objective.get_weights())


def test_incomplete_objective_raises_on_construction():
    with pytest.raises(TypeError, match="settings"):
        type("Partial", (Objective,), {"forward": Shrink.forward, "weights": Shrink.get_weights})()


def test_mixed_shapes_match_reference_gradient():
    trainer, (losses, weights) = shapes.build_trainer(), shapes.run_reference_training()
    batch = shapes.group_by_shape(shapes.IMAGES)
    assert trainer.evaluate_batches([batch]) == pytest.approx(losses)
    for _ in range(shapes.STEPS):
        trainer.train_step(batch, shapes.LEARNING_RATE)
    torch.testing.assert_close(trainer.objective.get_weights(), weights)


def test_unequal_micro_batch_counts_match_reference_gradient(tmp_path):
    port = find_free_port()
    ranks = [start_process(shapes.run_rank, rank, port, tmp_path / str(rank)) for rank in range(2)]
    assert join_processes(*ranks) == [0, 0]
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / str(rank)), shapes.run_reference_training(), atol=1e-5, rtol=0
        )


def test_sync_batch_norm_refuses_unequal_shape_counts():
    uneven = shapes.build_trainer()
    uneven.distributed.world_size = 2
    uneven.objective.norm, uneven.distributed.all_gather_object = (
        nn.SyncBatchNorm(4),
        lambda count: [count, count + 1],
    )
    with pytest.raises(AttncacheError, match=r"view\.padding"):
        uneven.train_step(shapes.group_by_shape(shapes.IMAGES), 0.1)
