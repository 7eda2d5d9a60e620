import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import conv2d

from attncache import (
    AttncacheError,
    Interrupted,
    evaluate,
    extract_cache,
    load_student,
    open_cache,
    plan_cache,
    segment,
    verify_cache,
)
from attncache.core.recipe import load_task_recipe
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.labels import read_indices
from attncache.methods.segfix.apply import apply_segfix, export_offsets, export_truth
from attncache.methods.segfix.ground_truth import compute_ground_truth
from attncache.methods.segfix.matfiles import encode_offsets_mat, read_offsets
from attncache.methods.segfix.network import (
    InferenceConfig,
    NetworkConfig,
    SegFixModel,
    load_segfix,
    resize_maps,
)
from attncache.methods.segfix.offsets import ZERO_OFFSET, flip_directions, shift_labels
from attncache.methods.segfix.train import CropLoader, SegFixRecipe, train_segfix
from tests.ranks import assert_same_run, launch_command, signal_at_step
from tests.support import CPU, join_processes, make_image, read_all_files

RELEASED = Path(__file__).parents[2] / "released"
TINY = {"recipe": "segfix-tiny", "overrides": {"train.precision": "fp32"}}


def read_pixels(path):
    return np.asarray(Image.open(path))


def write_offsets(path, offsets):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(encode_offsets_mat(offsets))


def score_masks(data, source, **options):
    return evaluate(
        predictions=data / "coarse", benchmark="folder", data=data, segfix=source, **options
    )


@pytest.fixture(scope="module")
def mat_directory(segfix_run, eval_dataset, tmp_path_factory):
    return Path(
        export_offsets(segfix_run, eval_dataset / "images", tmp_path_factory.mktemp("mats")).out
    )


def test_trained_offsets_improve_held_out_masks(segfix_run, eval_dataset):
    result = score_masks(eval_dataset, segfix_run)
    before, after, ceiling = result.variants
    assert [row["name"] for row in result.variants] == ["plain", "SegFix", "true offsets"]
    assert before["miou"] == score_masks(eval_dataset, None).miou < after["miou"] == result.miou
    assert before["boundary_f"] + 20 < min(after["boundary_f"], ceiling["boundary_f"])
    assert result.segfix["mask_f"] > 70
    assert result.segfix["direction_accuracy"] >= result.segfix["offset_accuracy"] > 30
    assert result.protocol_id != score_masks(eval_dataset, None).protocol_id
    assert result.random_weights and not result.notes


def test_training_images_are_rejected_in_eval(segfix_run, train_dataset, tmp_path):
    options = {"recipe": "tiny", "teachers": ["segfix"], "limit": 2}
    options["overrides"] = {"teachers.segfix.weights": segfix_run}
    cache = extract_cache(train_dataset / "images", tmp_path / "cache", **options)
    for source in (segfix_run, cache.path):
        with pytest.raises(AttncacheError, match=r"\b2 images.*--split"):
            score_masks(train_dataset, source, limit=2)


def test_rerun_preserves_edited_outputs(segfix_run, eval_dataset, tmp_path):
    images, coarse = eval_dataset / "images", eval_dataset / "coarse"
    commands = {
        "20.png": lambda out: apply_segfix(segfix_run, images, coarse, out),
        "20.mat": lambda out: export_offsets(segfix_run, images, out),
        "truth/20.mat": lambda out: export_truth("folder", eval_dataset, out),
    }
    for number, (name, command) in enumerate(commands.items()):
        out = tmp_path / str(number)
        assert command(out) == command(out)
        assert str(eval_dataset) not in (out / "segfix.json").read_text()
        (out / name).write_bytes(b"retouched")
        with pytest.raises(AttncacheError, match=str(out / name)):
            command(out)
        assert (out / name).read_bytes() == b"retouched"


def test_apply_follows_symlinks_and_copies_class_list(segfix_run, eval_dataset, tmp_path):
    predictions = tmp_path / "segmented/masks"
    predictions.mkdir(parents=True)
    (predictions / "linked").symlink_to(eval_dataset / "coarse")
    (predictions.parent / "classes.txt").write_text("bird\ndog\nkitten\nbackground\n")
    assert (
        apply_segfix(segfix_run, eval_dataset / "images", predictions, tmp_path / "out").files == 4
    )
    assert (tmp_path / "out/linked/20.png").is_file()
    assert (tmp_path / "out/classes.txt").read_text().split()[0] == "bird"


def test_offsets_export_inside_run_directory_is_isolated(
    segfix_run, train_dataset, eval_dataset, tmp_path
):
    run = shutil.copytree(segfix_run, tmp_path / "run")
    export_offsets(run, eval_dataset / "images", run / "offsets")
    assert score_masks(eval_dataset, run).segfix["direction_accuracy"] is not None
    with pytest.raises(AttncacheError, match="--out"):
        export_offsets(run, train_dataset / "images", run / "offsets")


def test_alpha_only_mask_raises(tmp_path):
    Image.fromarray(np.dstack([np.zeros((4, 4, 3)), 255 * np.eye(4)]).astype("u1")).save(
        tmp_path / "a.png"
    )
    with pytest.raises(AttncacheError, match=r"a\.png.*(transparen|alpha)"):
        read_indices(tmp_path / "a.png")


def test_truncated_backbone_freezes_unused_layers():
    overrides = {"network.model": "mobilenetv3_small_100", "network.stages": [0, 1, 2, 3]}
    network = SegFixModel(load_task_recipe(SegFixRecipe, "segfix-tiny", None, overrides).network)
    sum(x.sum() for x in network.backbone(torch.ones(2, 3, 64, 64))).backward()
    layers = list(network.backbone.parameters())
    assert {(p.requires_grad, p.grad is not None) for p in layers} == {(True, True), (False, False)}


def test_true_offsets_reach_ceiling_and_zero_offsets_are_identity(eval_dataset, tmp_path):
    export_truth("folder", eval_dataset, tmp_path / "true")
    result = score_masks(eval_dataset, tmp_path / "true/offsets")
    assert result.segfix == {"direction_accuracy": None} | dict.fromkeys(
        ("mask_f", "offset_accuracy", "share_of_ceiling"), pytest.approx(100)
    )
    for path in (eval_dataset / "coarse").iterdir():
        write_offsets(
            tmp_path / f"zero/{path.stem}.mat", np.full_like(read_pixels(path), ZERO_OFFSET)
        )
    assert (
        score_masks(eval_dataset, tmp_path / "zero").details.terms
        == score_masks(eval_dataset, None).details.terms
    )
    outputs = apply_segfix(
        tmp_path / "zero", eval_dataset / "images", eval_dataset / "coarse", tmp_path / "out"
    )
    assert outputs.changed_pixels == 0
    assert (
        read_all_files(eval_dataset / "coarse").items() < read_all_files(tmp_path / "out").items()
    )


@pytest.mark.parametrize("format", ["zarr", "webdataset"])
def test_run_cache_and_mat_sources_agree(segfix_run, eval_dataset, mat_directory, tmp_path, format):
    options = {"recipe": "tiny", "teachers": ["segfix"], "format": format}
    options["overrides"] = {"teachers.segfix.weights": segfix_run}
    moved = shutil.copytree(eval_dataset / "images", tmp_path / "moved/elsewhere").parent
    assert plan_cache(moved, measure=1, **options).fields["segfix"].kind == "offsets"
    cache = extract_cache(moved, tmp_path / "cache", shard_size=3, **options)
    actual = cache.read("segfix", "elsewhere/20.png")
    np.testing.assert_array_equal(actual, read_offsets(mat_directory / "20.mat"), strict=True)
    assert verify_cache(cache.path, recompute=1, images=moved).ok
    online, cached, from_files = (
        score_masks(eval_dataset, source) for source in (segfix_run, cache.path, mat_directory)
    )
    assert online.variants == cached.variants == from_files.variants
    assert online.protocol_id == cached.protocol_id
    with pytest.raises(AttncacheError, match=r"segfix\.threshold"):
        score_masks(eval_dataset, cache.path, overrides=["segfix.threshold=0.3"])
    with pytest.raises(AttncacheError, match=r"view\.orientation=exif.*ignore"):
        score_masks(eval_dataset, cache.path, overrides=["view.orientation=ignore"])
    make_image(0).save(tmp_path / "new.png")
    with pytest.raises(AttncacheError, match=r"new\.png.*--teacher segfix"):
        segment("tiny", tmp_path / "new.png", tmp_path / "out", classes="a,b", segfix=cache.path)


def test_apply_preserves_dtype_and_palette(eval_dataset, mat_directory, tmp_path):
    predictions = tmp_path / "predictions"
    predictions.mkdir()
    coarse = [read_pixels(eval_dataset / f"coarse/{n}.png") for n in range(20, 24)]
    arrays = [coarse[0], coarse[1].astype(np.uint16) * 1000, coarse[2] > 0, coarse[3]]
    names = ["20.png", "21.PNG", "22.png", "23.png"]
    for name, array in zip(names, arrays, strict=True):
        mask = Image.fromarray(array)
        if name == "20.png":
            mask.putpalette(np.random.default_rng(0).bytes(768))
        (mask.convert("RGB") if name == "23.png" else mask).save(predictions / name)
    for _ in range(2):  # a rerun must not read its earlier output
        assert (
            apply_segfix(
                mat_directory, eval_dataset / "images", predictions, predictions / "out"
            ).files
            == 4
        )
    for name, array in zip(names, arrays, strict=True):
        expected = shift_labels(array, read_offsets(mat_directory / f"{name[:2]}.mat"), 2)
        np.testing.assert_array_equal(
            read_pixels(predictions / "out" / name), expected, strict=True
        )
        assert (expected != array).any()
    assert (
        Image.open(predictions / "out/20.png").getpalette()
        == Image.open(predictions / "20.png").getpalette()
    )


def test_instance_masks_are_refined_independently(eval_dataset, mat_directory, tmp_path):
    images, predictions = tmp_path / "images/city", tmp_path / "predictions"
    for directory in (images, predictions / "21"):
        directory.mkdir(parents=True)
    masks = {"20_0.png": 20, "20_1_car.png": 20, "21/20.png": 21, "22.png": 22}
    for name, number in masks.items():
        shutil.copy(eval_dataset / f"images/{number}.png", images / f"{number}_leftImg8bit.png")
        mask = read_pixels(eval_dataset / f"coarse/{number}.png") > 0
        Image.fromarray(mask * np.uint8(255)).save(predictions / name)
    (predictions / "20_pred.txt").write_text("20_0.png 26 0.9\n")
    with pytest.raises(AttncacheError, match=r"\.png.*--instances"):
        apply_segfix(mat_directory, images.parent, predictions, tmp_path / "out")
    assert (
        apply_segfix(
            mat_directory, images.parent, predictions, tmp_path / "out", instances=True
        ).images
        == 3
    )
    for name, number in masks.items():
        expected = shift_labels(
            read_pixels(predictions / name), read_offsets(mat_directory / f"{number}.mat"), 1
        )
        np.testing.assert_array_equal(read_pixels(tmp_path / "out" / name), expected)
    assert (tmp_path / "out/20_pred.txt").read_text() == "20_0.png 26 0.9\n"


def test_invalid_input_raises_before_writing(
    segfix_run, eval_dataset, mat_directory, trained_run, cache, tmp_path
):
    predictions, out = (
        shutil.copytree(eval_dataset / "coarse", tmp_path / "predictions"),
        tmp_path / "out",
    )

    def assert_raises(pattern, source=segfix_run, out=out, **options):
        with pytest.raises(AttncacheError, match=pattern):
            apply_segfix(source, eval_dataset / "images", predictions, out, **options)
        assert not (tmp_path / "out").exists()

    assert_raises(f"{trained_run}.*student.*segfix train", trained_run)
    assert_raises(f"{eval_dataset}.*segfix train", eval_dataset)
    assert_raises("/nowhere.*segfix train", tmp_path / "nowhere")
    assert_raises(f"{cache.path}.*--teacher segfix", cache.path)
    assert_raises("--out.*--predictions", out=predictions)
    assert_raises(rf"{eval_dataset}.*segfix\.json", out=eval_dataset)
    assert_raises(f"{mat_directory}.*--out", out=mat_directory)
    assert_raises(r"segfix\.scale", overrides=["segfix.scale=-1"])
    shutil.copy(eval_dataset / "images/23.png", predictions)
    assert_raises(r"23\.png.*labelmap\.txt")
    Image.new("L", (10, 12)).save(predictions / "23.png")
    assert_raises(r"23\.png.*10×12")
    with pytest.raises(AttncacheError, match="attncache train"):
        load_student(segfix_run)
    invalid = shutil.copytree(mat_directory, tmp_path / "wrong")
    write_offsets(invalid / "21.mat", np.zeros((5, 6), np.uint8))
    with pytest.raises(AttncacheError, match=r"21\.png.*6×5"):
        score_masks(eval_dataset, invalid)
    (invalid / "21.mat").unlink()
    with pytest.raises(AttncacheError, match=r"21\.mat"):
        score_masks(eval_dataset, invalid)


def test_segment_with_segfix_matches_apply(segfix_run, eval_dataset, tmp_path):
    images, options = eval_dataset / "images", {"classes": "a, b, c", "protocol": "single"}
    segment("tiny", images, tmp_path / "plain", **options)
    result = segment("tiny", images, tmp_path / "fixed", segfix=segfix_run, compare=True, **options)
    assert apply_segfix(
        segfix_run, images, tmp_path / "plain/masks", tmp_path / "out"
    ).changed_pixels
    for mask, comparison in zip(map(Path, result.masks), result.comparisons, strict=True):
        np.testing.assert_array_equal(read_pixels(mask), read_pixels(tmp_path / "out" / mask.name))
        assert Image.open(comparison).width > 2 * Image.open(mask).width
    with pytest.raises(AttncacheError, match=f"{tmp_path / 'plain'}.*--out"):
        segment("tiny", images, tmp_path / "plain", segfix=segfix_run, **options)


def test_crop_targets_match_full_image_targets(train_dataset):
    changes = {"view.brightness": 0, "network.crop": 40}
    recipe = load_task_recipe(SegFixRecipe, "segfix-hrnet", "segfix-tiny", changes)
    loader = CropLoader(SegmentationDataset("folder", train_dataset, "train"), recipe, CPU)
    rng, flips = np.random.default_rng(0), set()
    labels = np.kron(rng.integers(3, size=(3, 14)), np.ones((11, 9))).astype(np.uint16)
    coordinates = np.dstack([*np.indices(labels.shape), labels + 1]).astype(np.uint8)
    target = compute_ground_truth(labels, recipe.truth)
    for _ in range(8):
        sample = loader.augment_sample(Image.fromarray(coordinates), labels, rng)
        y, x, inside = sample["image"].transpose(2, 0, 1)
        flips.add(flipped := bool(x[0, 0] > x[0, 1]))
        direction = flip_directions(target.direction)[:, ::-1] if flipped else target.direction
        assert (sample["boundary"] == np.where(inside, target.boundary[y, x], -1)).all()
        assert (sample["direction"] == np.where(inside, direction[y, x], -1)).all()
    assert flips == {False, True}


def test_resumed_run_matches_uninterrupted_run(train_dataset, tmp_path):
    train_segfix("folder", train_dataset, tmp_path / "uninterrupted", holdout=2, **TINY)
    with signal_at_step(2), pytest.raises(Interrupted):
        train_segfix("folder", train_dataset, tmp_path / "resumed", holdout=2, **TINY)
    assert load_segfix(next(tmp_path.glob("resumed/checkpoints/step-*"))).config.crop == 33
    with pytest.raises(AttncacheError, match=r"/resumed.*checkpoint"):
        load_segfix(tmp_path / "resumed")
    train_segfix("folder", train_dataset, tmp_path / "resumed", holdout=2, **TINY)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_two_ranks_match_two_micro_batches(train_dataset, tmp_path):
    command = ["segfix", "train", "--benchmark", "folder", "--data", train_dataset, "--steps", 2]
    command += ["--recipe", "segfix-tiny", "--set", "train.precision=fp32"]
    command += ["--set", "train.optimiser=sgd", "--out", tmp_path / "two"]
    assert join_processes(*launch_command(command, ranks=2)) == [0, 0]
    overrides = TINY["overrides"] | {"train.optimiser": "sgd"}
    options = {"recipe": "segfix-tiny", "overrides": overrides, "steps": 2, "micro_batch": 1}
    train_segfix("folder", train_dataset, tmp_path / "one", **options)
    one, two = (dict(load_segfix(tmp_path / name).named_parameters()) for name in ("one", "two"))
    torch.testing.assert_close(one, two)


@pytest.mark.parametrize(
    ("model", "stages", "widths"),
    [("hrnet_w18_small", (1, 2, 3, 4), [16, 32, 64, 128]), ("test_convnext", (0, 1), [24, 32])],
)
def test_heads_match_concatenated_backbone_features(model, stages, widths, tmp_path):
    state = timm.create_model(model).state_dict()
    save_file(state, tmp_path / "weights")
    config = NetworkConfig(model=model, weights=str(tmp_path / "weights"), stages=stages, hidden=4)
    network = SegFixModel(config).eval().requires_grad_(False)
    network.load_backbone()
    assert torch.equal(next(network.backbone.parameters()), next(iter(state.values())))
    assert network.widths == widths
    image = torch.tensor(np.array(make_image(0, (64, 32))))[None]
    maps = network.backbone(network.normalise(image))
    joined = torch.cat([resize_maps(x, maps[0].shape[2:]) for x in maps], 1)
    first, second = network.norm(conv2d(joined, network.mix.weight)).relu().chunk(2, 1)
    expected = resize_maps(
        torch.cat([network.boundary(first), network.direction(second)], 1), (32, 64)
    )
    torch.testing.assert_close(network(image), expected, atol=1e-4 * expected.abs().max(), rtol=0)
    prediction = network.predict_offsets(make_image(1, (45, 1)), InferenceConfig())
    assert prediction.offsets.shape == (1, 45)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ("network.model=hf-hub:a/b", r"network\.model='hf-hub:a/b'"),
        ("network.model=test_vit", r"network\.stages.*test_vit"),
        ("network.stages=[0, 9]", r"network\.stages=\[0, 9\]"),
        ("network.model=hrnet_w18", r"network\.crop.*\b33\b"),
        ("truth.kernel=4", r"truth\.kernel.*\b4\b"),
        ("truth.width=9", r"truth\.deepest.*truth\.width"),
        ("train.recompute_activations=true", "--micro-batch"),
    ],
)
def test_invalid_recipes_raise(train_dataset, tmp_path, change, pattern):
    with pytest.raises(AttncacheError, match=pattern):
        train_segfix(
            "folder", train_dataset, tmp_path / "run", recipe="segfix-tiny", overrides=[change]
        )
    assert not (tmp_path / "run").exists()


def test_sliding_window_and_bf16_approximate_full_fp32(segfix_run, eval_dataset):
    model, image = load_segfix(segfix_run), Image.open(eval_dataset / "images/21.png")
    full, one, many = (
        model.predict_offsets(image, InferenceConfig(window=w))[0] for w in (None, 99, 40)
    )
    with torch.autocast("cpu", torch.bfloat16):
        half = model.predict_offsets(image, InferenceConfig()).offsets
    np.testing.assert_array_equal(full, one)
    assert min((many == full).mean(), (half == full).mean()) > 0.8


def test_cli_commands_run(cli, train_dataset, eval_dataset, tmp_path):
    run, data = tmp_path / "run", ["--benchmark", "folder", "--data", eval_dataset]
    train = ["segfix", "train", "--benchmark", "folder", "--data", train_dataset, "--out", run]
    train += ["--recipe", "segfix-tiny", "--set", "train.precision=bf16", "--instances"]
    assert json.loads(cli(*train, "--json")[1])["steps"] == 4
    images = ["--images", eval_dataset / "images"]
    assert "4 files" in cli("segfix", "offsets", run, *images, "--out", tmp_path / "mats")[1]
    assert "8 files" in cli("segfix", "truth", *data, "--out", tmp_path / "truth")[1]
    predictions = ["--predictions", eval_dataset / "coarse"]
    status, text = cli("segfix", "apply", run, *images, *predictions, "--out", tmp_path / "out")
    assert status == 0
    assert "random weights" in text
    text = cli("eval", *predictions, *data, "--segfix", run)[1]
    assert all(part in text for part in ("true offsets", "Boundary F", "mask F-score"))
    error = cli("eval", *predictions, *data, "--set", "segfix.scale=3")[0]
    assert "segfix.scale" in error and "--segfix" in error


def test_released_network_reproduces_released_offsets():
    cache = open_cache(RELEASED / "cache-v1-offsets")
    stored = cache.read("segfix", "shapes.png")
    image = cache.read("image", "shapes.png")  # stored at its original size
    actual = load_segfix(RELEASED / "segfix-v1.safetensors").predict_offsets(
        image, InferenceConfig()
    )
    assert (actual.offsets == stored).mean() > 0.99
    assert len(np.unique(stored)) > 4
