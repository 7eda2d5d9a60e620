import pytest
import torch
from torch.nn.functional import cosine_similarity, kl_div
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import roi_align

from attncache import load_recipe
from attncache.core.geometry import Grid
from attncache.core.refine import blur_attention
from attncache.data.collection import find_images
from attncache.data.sampler import BatchRequest, iter_ordered_batches
from attncache.extract.teachers.registry import load_teachers
from attncache.models.student import VitStudent
from attncache.runtime import kernels
from attncache.runtime.distributed import DistributedContext
from attncache.train.distil.cached import CacheLoader
from attncache.train.distil.objective import VitDistillationObjective
from attncache.train.schedule import compute_learning_rate
from attncache.train.trainer import Trainer
from attncache.workflows.live import OnlineLoader
from tests.support import CPU

SOURCES = ["none", "blur", "sd", "sam", "ijepa"]
REQUEST = BatchRequest(["01.png", "04.png", "06.png"], 1)


def build_objective(source, overrides=()):
    recipe = load_recipe("tiny", overrides)
    student = VitStudent(recipe.student)
    student.unfreeze()
    return VitDistillationObjective(student, recipe, source)


def compute_losses_and_gradient(objective, batch):
    losses = objective(batch)
    losses["loss"] = objective.compute_total_loss(losses)
    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(losses["loss"], trained)])
    return torch.stack(list(losses.values())).detach(), gradient


def is_close(a, b):
    """Equal within fp16's rounding, whose relative step is about 1e-3."""
    return (
        torch.allclose(a[0], b[0], rtol=1e-3, atol=0) and (a[1] - b[1]).norm() < 1e-3 * a[1].norm()
    )


@pytest.mark.parametrize("source", SOURCES)
def test_cached_targets_match_live(images, cache, source):
    recipe, objective = load_recipe("tiny"), build_objective(source)
    teachers = load_teachers(recipe, recipe.list_required_fields(source), CPU)
    loader = OnlineLoader(find_images(images), recipe, teachers, CPU)
    live = compute_losses_and_gradient(objective, loader.read_batch(REQUEST))
    batch = CacheLoader(cache, source, CPU).read_batch(REQUEST)
    assert is_close(live, compute_losses_and_gradient(objective, batch))
    for name in batch.keys() & {"dino", "crops", "attention"}:
        shifted = batch | {name: batch[name].roll(1, 0)}
        assert not is_close(live, compute_losses_and_gradient(objective, shifted)), name


@pytest.mark.parametrize(
    ("source", "first", "mode"),
    [("sam", "student", "csa"), ("blur", "teacher", "qq"), ("none", "student", "qq")],
)
def test_losses_match_per_image_reference(cache, source, first, mode):
    objective = build_objective(source, {"loss.kl_first": first, "student.attention": mode})
    batch = CacheLoader(cache, source, CPU).read_batch(REQUEST)
    features = objective.student(objective.student.normalise(batch["image"]))

    def compute_cosines(x):
        return cosine_similarity(x[:, None], x[None], dim=-1)

    def compute_kl(student, teacher):
        p, q = (student, teacher) if first == "student" else (teacher, student)
        return kl_div((q / 0.2).log_softmax(1), (p / 0.2).softmax(1), reduction="batchmean")

    def compute_bins(tokens, box):
        grid = tokens.T.reshape(1, -1, 4, 4)
        return roi_align(grid, [4 * box[None]], 3, aligned=True).flatten(2)[0].T

    context, content, region = [], [], []
    for i, valid in enumerate(batch["valid"]):
        dino = batch["dino"][i].float()
        target = compute_cosines(dino)
        if source != "none":
            a = blur_attention(Grid(4, 4), 2) if source == "blur" else batch["attention"][i].float()
            target = (0.3 * (a / a.sum(1, keepdim=True)) @ target + 0.7 * target).fill_diagonal_(1)
        assert len(features.context) == (2 if mode == "csa" else 1)
        context.append(
            compute_kl(
                torch.stack([compute_cosines(x[i]) for x in features.context]).mean(0), target
            )
        )
        for box, crop in zip(batch["boxes"][i, valid], batch["crops"][i, valid], strict=True):
            f, t = compute_bins(features.dense[i], box), crop.float()
            pooled = cosine_similarity(f, t[None]).softmax(0) @ f
            content.append(1 - cosine_similarity(pooled, t, dim=0))
            region.append(compute_kl(compute_cosines(f), compute_cosines(compute_bins(dino, box))))
    context, content, region = (torch.stack(x).mean() for x in (context, content, region))
    expected = {"context": context, "content": content, "region": region}
    torch.testing.assert_close(objective(batch), expected)
    torch.testing.assert_close(
        objective.compute_total_loss(expected), content + region + 2 * context
    )


def test_declip_recipe_matches_original_objective(cache):
    recipe = load_recipe("declip", base=cache.recipe)
    student, batch = VitStudent(recipe.student), CacheLoader(cache, "none", CPU).read_batch(REQUEST)
    objective, features = (
        VitDistillationObjective(student, recipe, "none"),
        student(student.normalise(batch["image"])),
    )

    def compute_cosines(x):
        return cosine_similarity(x[:, :, None], x[:, None], dim=-1)

    similarity = sum(map(compute_cosines, features.context)) / 2
    context = (similarity - compute_cosines(batch["dino"].float())).square().sum(-1).sqrt().mean()
    boxes = [4 * boxes[valid] for boxes, valid in zip(batch["boxes"], batch["valid"], strict=True)]
    pooled = roi_align(features.dense.mT.unflatten(2, (4, 4)), boxes, 1, aligned=True).flatten(1)
    content = 1 - cosine_similarity(pooled, batch["crops"][batch["valid"]].float()).mean()
    torch.testing.assert_close(
        objective.compute_total_loss(objective(batch)), content + 0.25 * context
    )


class OperatorRecorder(TorchDispatchMode):
    """Records every operation with the shapes of its inputs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, [a.shape for a in args if isinstance(a, torch.Tensor)]))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_step_has_static_shapes_and_no_host_sync(cache, precision):
    config = load_recipe("tiny", {"train.precision": precision, "train.micro_batch": 1}).train
    trainer, loader = (
        Trainer(build_objective("sam"), config, DistributedContext(CPU)),
        CacheLoader(cache, "sam", CPU),
    )
    batches = [loader.read_batch(request) for request in iter_ordered_batches(cache.ids[:6], 2)]
    assert batches[1]["valid"].sum() != batches[2]["valid"].sum()
    trainer.train_step(batches[0], 1e-3)
    traces = []
    for batch in batches[1:]:
        with OperatorRecorder() as operations:
            trainer.train_step(batch, 1e-3)
        traces.append(operations.calls)
    assert traces[0] == traces[1]
    used = {func for func, _ in traces[0]}
    is_tiled = precision == "bf16" and not kernels._HAS_AMX
    assert any("flash_attention" in str(func) for func in used) != is_tiled
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [func for func in used if waits & set(func.tags)]


@pytest.mark.parametrize(("micro_batch", "recompute"), [(3, False), (2, False), (1, True)])
def test_updates_match_reference_adamw(cache, micro_batch, recompute):
    settings = {"train.warmup_steps": 2, "train.batch_size": 3, "train.micro_batch": micro_batch}
    config = load_recipe("tiny", settings).train
    batch = CacheLoader(cache, "sam", CPU).read_batch(REQUEST)
    trainer, reference = (
        Trainer(build_objective("sam"), config, DistributedContext(CPU)),
        build_objective("sam"),
    )
    trainer.objective.student.recompute_activations = recompute
    groups = [
        {"params": [value], "weight_decay": 0 if "bias" in name or "norm" in name else 0.1}
        for name, value in reference.named_parameters()
    ]
    optimiser = torch.optim.AdamW(groups)
    for step, scale in enumerate([0.5, 1, 1, 0.75, 0.25]):
        assert compute_learning_rate(config, step, 5) == pytest.approx(1e-3 * scale)
        trainer.train_step(batch, compute_learning_rate(config, step, 5))
        for group in optimiser.param_groups:
            group["lr"] = 1e-3 * scale
        optimiser.zero_grad()
        reference.compute_total_loss(reference(batch)).backward()
        optimiser.step()
    torch.testing.assert_close(trainer.objective.state_dict(), reference.state_dict())


def test_gradient_checkpointing_saves_fewer_activations(cache):
    batch, saved_sizes = CacheLoader(cache, "sam", CPU).read_batch(REQUEST), []
    for recompute in (False, True):
        objective, sizes = build_objective("sam", {"student.options.depth": 12}), []
        objective.student.recompute_activations = recompute
        with torch.autograd.graph.saved_tensors_hooks(lambda x, s=sizes: s.append(x.numel()), id):
            objective.student(objective.student.normalise(batch["image"]))
        saved_sizes.append(sum(sizes))
    assert saved_sizes[1] < saved_sizes[0] / 4


def test_held_out_losses_are_independent_of_batching(cache):
    trainer = Trainer(build_objective("sam"), load_recipe("tiny").train, DistributedContext(CPU))
    loader = CacheLoader(cache, "sam", CPU)
    whole, split = (
        trainer.evaluate_batches(map(loader.read_batch, iter_ordered_batches(cache.ids, size)))
        for size in (7, 2)
    )
    assert split == pytest.approx(whole, rel=1e-5)
