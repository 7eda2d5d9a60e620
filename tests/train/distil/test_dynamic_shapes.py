"""One compilation serves every grid."""

import pytest
import torch
from torch._dynamo.utils import counters

from attncache import load_recipe
from attncache.core.geometry import Grid
from attncache.models.student import VitStudent
from attncache.train.batch import GridBatch
from attncache.train.distil.objective import VitDistillationObjective

GRIDS = [Grid(12, 12), Grid(9, 12), Grid(12, 8)]


def make_batch(grid):
    tensors = {
        "activations": torch.randn(2, 1 + grid.tokens, 32),
        "dino": torch.randn(2, grid.tokens, 24),
        "clip": torch.randn(2, grid.tokens, 16),
        "attention": torch.rand(2, grid.tokens, grid.tokens),
        "boxes": torch.tensor([0.1, 0.2, 0.7, 0.9]).repeat(2, 4, 1),
        "valid": torch.ones(2, 4, dtype=torch.bool),
        "crops": torch.randn(2, 4, 16),
    }
    return GridBatch(tensors, grid)


def compute_gradients(objective, batch):
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    return torch.autograd.grad(objective.compute_total_loss(objective(batch)), parameters)


@pytest.mark.parametrize("recipe_name", ["quick-tiny", "tiny"])
def test_dynamic_graphs_compile_once_and_match_eager(recipe_name, aot_eager_compile):
    recipe = load_recipe(recipe_name)
    student = VitStudent(recipe.student)
    student.unfreeze(2)
    objective = VitDistillationObjective(student, recipe, "sam", block=1)
    torch.manual_seed(0)
    batches = [make_batch(grid) for grid in GRIDS]
    expected = [compute_gradients(objective, batch) for batch in batches]
    objective.compile_modules(2, dynamic=True)
    actual = [compute_gradients(objective, batch) for batch in batches]
    torch.testing.assert_close(actual, expected)
    assert counters["stats"]["unique_graphs"] == 2  # the block; the head and losses
    assert not counters["graph_break"]
