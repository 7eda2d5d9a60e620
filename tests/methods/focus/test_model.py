"""FOCUS modules and objective."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from torchvision.ops import box_convert, generalized_box_iou_loss
from transformers.models.mask2former.modeling_mask2former import Mask2FormerHungarianMatcher

from attncache import AttncacheError
from attncache.core.recipe import load_recipe, load_task_recipe
from attncache.data.sampler import BatchRequest
from attncache.extract.teachers.registry import resolve_teacher_configs
from attncache.methods.focus.config import TARGETS, FocusRecipe
from attncache.methods.focus.inputs import compute_edge_image
from attncache.methods.focus.model.clip_loss import ClipLoss, compute_contrastive_loss
from attncache.methods.focus.model.decoder import Decoder, QueryPrediction, compute_foreground_map
from attncache.methods.focus.model.interaction import Extractor, Injector, MultiScaleTokens
from attncache.methods.focus.model.network import FocusModel
from attncache.methods.focus.model.pca import compute_principal_component
from attncache.methods.focus.objective import FocusObjective, masks_to_boxes
from attncache.models.weights import rename_keys, strip_prefix
from attncache.runtime.device import autocast, fork_seeded_rng
from tests.methods.focus.support import build_loader, load_batch, load_tiny_recipe
from tests.support import CPU


@pytest.fixture(autouse=True)
def seeded_rng():
    with fork_seeded_rng(CPU, "focus"):
        yield


def test_interaction_blocks_match_reference_code(fixtures_directory):
    arrays = np.load(fixtures_directory / "spec/oracles/focus_interaction.npz")
    state = rename_keys(
        {k: torch.tensor(v) for k, v in arrays.items()}, [("dwconv.dwconv", "dwconv")]
    )
    injector, extractor = Injector(16, 2), Extractor(16, 2)
    injector.load_state_dict(strip_prefix(state, "injector."))
    extractor.load_state_dict(strip_prefix(state, "extractor."))
    edges = MultiScaleTokens(state["edge_in"], [(8, 12), (4, 6), (2, 3)])
    patches = injector(MultiScaleTokens(state["vit_in"], [(4, 6)]), edges)
    torch.testing.assert_close(patches.values, state["vit_out"])
    torch.testing.assert_close(extractor(edges, patches).values, state["edge_out"])


def test_interaction_blocks_have_published_parameter_counts():
    sizes = [sum(p.numel() for p in kind(384, 6).parameters()) for kind in (Injector, Extractor)]
    assert sizes == [233_112, 253_224]


def test_edge_image_marks_only_step_edge():
    pixels = np.zeros((16, 16, 3), np.uint8)
    pixels[:, 8:], pixels[:, 8] = 200, 100
    row = compute_edge_image(pixels)[8, :, 0]
    assert (row[0], row[8], row[-1]) == (0, pytest.approx(70 + 76.5, abs=1), 140)
    assert row[7] < 70 < row[9] < 140


def test_pca_matches_svd_regardless_of_padding_or_sign():
    inside = torch.zeros(12, 8)
    inside[3:8, 2:6] = 1
    features = torch.randn(12, 8, 40) + inside[..., None] * torch.randn(40)
    padded = torch.cat([features, 50 * torch.randn(12, 4, 40)], 1)
    valid = (torch.arange(12) < 8).expand(2, 12, 12)
    actual = compute_principal_component(torch.stack([padded, -padded]), valid)
    flat = features.flatten(0, 1)
    exact = torch.linalg.svd(flat - flat.mean(0)).U[:, 0].view(12, 8)
    exact = exact * (exact * inside).sum().sign()
    exact = (exact - exact.min()) / (exact.max() - exact.min())
    torch.testing.assert_close(actual[:, :, :8], exact.expand(2, -1, -1), atol=1e-4, rtol=0)
    assert not actual[:, :, 8:].any()


def test_first_layer_attends_to_prior_or_everywhere_if_empty():
    decoder, captured = Decoder(load_tiny_recipe().model, 8), []
    decoder.layers[0].cross_attn.register_forward_hook(lambda _, __, out: captured.append(out[1]))
    first = -torch.ones(2, 2, 2, 2)
    first[0, 0, 0, 1] = first[0, 1, 1] = first[1, 1, 0, 0] = 1
    assert len(decoder([torch.randn(2, 8, n, n) for n in (16, 8, 4, 2)], first)) == 4
    expected = [[[0, 1, 0, 0], [0, 0, 1, 1]], [[1, 1, 1, 1], [1, 0, 0, 0]]]
    assert (captured[0] > 0).int().tolist() == expected


def test_initial_injectors_do_not_change_dinov2(pairs):
    model, captured = FocusModel(load_tiny_recipe()).eval(), []
    model.dino.trunk.patch_embed.register_forward_pre_hook(
        lambda _, inputs: captured.append(inputs[0])
    )
    model.narrow.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
    model(load_batch(pairs, load_tiny_recipe()))
    actual = captured[-1]
    torch.testing.assert_close(
        actual, model.dino.forward_tokens(captured[0], 4)[:, model.dino.num_prefix_tokens :]
    )


def test_foreground_map_uses_confident_queries():
    masks = torch.tensor([[[-9.0, 4, 6, -200]], [[9, 6, -9, -201]]])
    background, foreground = masks.sigmoid()[..., :3]
    class_logits = 9 * torch.eye(3)
    both = compute_foreground_map(masks, class_logits[[1, 0]])
    torch.testing.assert_close(both[..., :3], foreground / (foreground + background))
    assert both[0, 3] < 0.5
    torch.testing.assert_close(
        compute_foreground_map(masks, class_logits[[2, 0]])[..., :3], foreground
    )
    torch.testing.assert_close(
        compute_foreground_map(masks, class_logits[[1, 2]])[..., :3], 1 - background
    )
    torch.testing.assert_close(
        compute_foreground_map(masks[1:], class_logits[:1])[..., :3], foreground
    )
    assert not compute_foreground_map(masks[1:], torch.tensor([[0.0, 1, 9]])).any()


def test_clip_loss_backpropagates_only_to_masks(pairs):
    recipe = load_tiny_recipe()
    refiner, masks = ClipLoss(recipe.refiner, recipe.prompts, False), torch.zeros(2, 2, 8, 8)
    images = load_batch(pairs, recipe)["image"]
    before = refiner(images, masks.requires_grad_()).sum()
    before.backward()
    assert masks.grad.flatten(2).any(2).all()
    assert refiner(images, masks - 1e-3 * masks.grad.sign()).sum() < before
    assert not any(parameter.requires_grad for parameter in refiner.parameters())

    objective = FocusObjective(recipe)
    objective(load_batch(pairs, recipe))["clip"].backward()
    assert objective.focus.decoder.to_mask[0].weight.grad.any()


@pytest.mark.slow
def test_real_clip_prefers_true_masks_to_swapped_ones(fixtures_directory):
    recipe = load_task_recipe(FocusRecipe, "focus-full", None, {"augment": False, "edges": False})
    directory = fixtures_directory / "data/foreground/ECSSD"
    loader = build_loader((directory / "images", directory / "ground_truth_mask"), recipe)
    batch = loader.load_batch(BatchRequest(loader.id_groups[0][1:150:15], 0))
    refiner, masks = ClipLoss(recipe.refiner, recipe.prompts, False), 2.0 * batch["masks"] - 1
    assert (refiner(batch["image"], masks) < refiner(batch["image"], -masks)).sum() >= 9


def test_contrastive_loss_matches_symmetric_cross_entropy():
    logits, diagonal = torch.randn(1, 2, 2), torch.arange(2)
    expected = (cross_entropy(logits[0], diagonal) + cross_entropy(logits[0].T, diagonal)) / 2
    torch.testing.assert_close(compute_contrastive_loss(logits)[0], expected)


def test_tasks_have_distinct_prompts():
    recipes = [load_tiny_recipe({"task": task.upper()}) for task in TARGETS]
    assert len({prompt for recipe in recipes for prompt in recipe.prompts}) == 10
    assert [recipe.clip_weight for recipe in recipes] == [1, 1, 1, 1, 0.01]
    assert load_tiny_recipe({"refiner.prompts": ["a", "b"]}).prompts == ("a", "b")


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"refiner": False, "edges": False},
        {"edges.inject": False, "edges.canny": False, "edges.rate": 0},
        {"model.background": False, "model.pca_mask": False, "model.dino_rate": 0},
        {"train.recompute_activations": True},
    ],
)
def test_bf16_gradients_are_finite_even_without_foreground(pairs, overrides):
    objective, batch = (
        FocusObjective(load_tiny_recipe(overrides)),
        load_batch(pairs, load_tiny_recipe(overrides)),
    )
    empty = batch | {"masks": torch.stack([batch["masks"][:, 0] & False, batch["masks"].any(1)], 1)}
    for inputs in (batch, empty):
        objective.zero_grad()
        with autocast(CPU, torch.bfloat16):
            terms = objective(inputs)
        assert {term.dtype for term in terms.values()} == {torch.float32}
        objective.compute_total_loss(terms).backward()
        for name, parameter in objective.named_parameters():
            assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def test_perfect_prediction_has_zero_loss_in_either_query_order(monkeypatch):
    masks = torch.zeros(2, 2, 256, 256, dtype=torch.bool)
    masks[0, 0, 64:128, 32:192] = True
    masks[:, 1] = ~masks[:, 0]
    assert masks_to_boxes(masks[0].float()).tolist() == [[0.125, 0.25, 0.75, 0.5], [0, 0, 1, 1]]
    full_box = [0.5, 0.5, 1, 1]
    boxes = torch.tensor([[full_box, [0.4375, 0.375, 0.625, 0.25]], [full_box, [0.1] * 4]])
    classes = 20 * torch.eye(3)[torch.tensor([[1, 0], [1, 2]])]
    perfect = QueryPrediction(40.0 * masks.flip(1) - 20, classes, boxes)
    objective = FocusObjective(load_tiny_recipe({"refiner": False}))
    monkeypatch.setattr(objective.focus, "forward", lambda _: [perfect])
    terms = objective({"masks": masks})
    assert max(terms["box"], terms["giou"], terms["class"]) < 1e-5
    assert max(terms["bce"], terms["dice"]) < 0.1  # points on an edge have soft labels
    assert objective.count_term_elements({"masks": masks}).tolist() == pytest.approx(
        [3, 3, 3, 3, 3.1]
    )


@pytest.mark.parametrize("background", [True, False])
def test_losses_match_mask2former(monkeypatch, background):
    recipe, query_count = (
        load_tiny_recipe({"refiner": False, "model.background": background}),
        1 + background,
    )
    objective, loss = FocusObjective(recipe), recipe.loss
    masks = torch.zeros(16, 2, 32, 32, dtype=torch.bool)
    for mask, (top, left) in zip(masks, torch.randint(16, (16, 2)).tolist(), strict=True):
        mask[0, top : top + 12, left : left + 15] = True
    masks[:, 1] = ~masks[:, 0]
    shape = (len(masks), query_count)
    prediction = QueryPrediction(
        3 * torch.randn(*shape, 8, 8), torch.randn(*shape, 3), torch.rand(*shape, 4)
    )
    monkeypatch.setattr(objective.focus, "forward", lambda _: [prediction])
    with fork_seeded_rng(CPU, "points"):
        actual = objective({"masks": masks})

    matcher = Mask2FormerHungarianMatcher(
        loss.class_weight, loss.bce_weight, loss.dice_weight, loss.points
    )
    targets, labels = (
        list(masks[:, :query_count].float()),
        [torch.arange(query_count) for _ in masks],
    )
    with fork_seeded_rng(CPU, "points"):
        matches = matcher(prediction.masks, prediction.classes, targets, labels)
        mask_losses = objective.criterion.loss_masks(
            prediction.masks, targets, matches, 16 * query_count
        )
    assert len({tuple(order.tolist()) for _, order in matches}) == query_count
    target_boxes = torch.cat(
        [masks_to_boxes(mask)[t] for mask, (_, t) in zip(targets, matches, strict=True)]
    )
    boxes, compute_label_losses = prediction.boxes.flatten(0, 1), objective.criterion.loss_labels
    expected = {
        "bce": mask_losses["loss_mask"],
        "dice": mask_losses["loss_dice"],
        "box": (boxes - box_convert(target_boxes, "xyxy", "cxcywh")).abs().sum(1).mean(),
        "giou": generalized_box_iou_loss(
            box_convert(boxes, "cxcywh", "xyxy"), target_boxes, "mean"
        ),
        "class": compute_label_losses(prediction.classes, labels, matches)["loss_cross_entropy"],
    }
    torch.testing.assert_close(actual, expected)


def test_step_has_no_host_synchronisation(pairs):
    called = set()

    class CallRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            called.add(function.__name__)
            return function(*arguments, **options or {})

    objective, batch = (
        FocusObjective(load_tiny_recipe()).train(),
        load_batch(pairs, load_tiny_recipe()),
    )
    with CallRecorder():
        objective.count_term_elements(batch)
        objective.compute_total_loss(objective(batch))
    assert "grid_sample" in called
    assert not called & {"item", "tolist", "nonzero", "__bool__", "cpu", "numpy", "linalg_eigh"}


def test_augmentation_is_aligned_and_seeded_by_epoch(pairs):
    recipe = load_tiny_recipe({"augment.colour": 0.1})
    first, repeated, later = (load_batch(pairs, recipe, 6, epoch) for epoch in (0, 0, 1))
    assert torch.equal(first["image"], repeated["image"])
    assert not torch.equal(first["image"], later["image"])
    for batch in (first, later):
        bright = batch["image"].amin(3) > 150
        assert (bright != batch["masks"][:, 0]).float().mean() < 0.01
        inside = batch["masks"].any(1).float().mean((1, 2))
        torch.testing.assert_close(inside, batch["extent"].prod(1))


def test_exif_orientation_applies_to_pairs(pairs_copy):
    expected = load_batch(pairs_copy, load_tiny_recipe(), 1)
    path, exif = pairs_copy[0] / "00.png", Image.Exif()
    exif[0x0112] = 6
    Image.open(path).rotate(90, expand=True).save(path, exif=exif)
    torch.testing.assert_close(load_batch(pairs_copy, load_tiny_recipe(), 1), expected)
    with pytest.raises(AttncacheError, match="EXIF"):
        load_batch(pairs_copy, load_tiny_recipe({"view.orientation": "ignore"}), 1)


def test_built_in_recipes_load_and_reject_invalid_overrides():
    def load_focus_recipe(name, overrides=()):
        return load_task_recipe(FocusRecipe, "focus-full", name, overrides)

    full, cached, demo = map(load_focus_recipe, ["focus-full", "focus-cached", "focus-demo"])
    assert [r.model.cached for r in (full, cached, demo)] == [False, True, True]
    assert [bool(r.refiner) for r in (full, cached, demo)] == [True, True, False]
    assert load_focus_recipe("focus-demo", ["refiner=false"]) == demo
    distillation = load_recipe("b16-35")
    assert cached.view == distillation.view
    assert (
        cached.teachers.dino.to_dict()
        == resolve_teacher_configs(distillation, ["dino"])["dino"].to_dict()
    )
    with pytest.raises(AttncacheError, match=r"augment=false.*edges\.inject=false"):
        load_focus_recipe("focus-full", ["model.cached=true"])
    with pytest.raises(AttncacheError, match="--steps"):
        load_focus_recipe("focus-demo", ["train.epochs=5"])


def test_held_out_losses_are_deterministic(pairs):
    objective, batch = (
        FocusObjective(load_tiny_recipe()).eval(),
        load_batch(pairs, load_tiny_recipe()),
    )
    assert objective(batch) == objective(batch)
