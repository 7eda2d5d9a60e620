"""Creating, repeating and extending a cache."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from attncache import AttncacheError, cache_info, extract_cache, open_cache
from attncache.extract.teachers.base import Teacher
from attncache.extract.teachers.crops import CropsTeacher
from attncache.extract.teachers.dino import DinoTeacher
from tests.checkpoints import TINY_RECIPE, save_vit
from tests.support import (
    build_teacher,
    compute_teacher_output,
    get_shard_stats,
    make_decoded_image,
    make_image,
    read_all_files,
    write_images,
)

DINO = {"recipe": "tiny", "teachers": ["dino"], "shard_size": 3}


def assert_features_match_images(cache, seeds):
    """Assert that each id in `seeds` has the features of the image with that seed."""
    dino = build_teacher("dino")
    for image_id, seed in seeds.items():
        np.testing.assert_array_equal(
            cache.read("dino", image_id),
            compute_teacher_output(dino, make_decoded_image(seed)).half(),
        )


@pytest.mark.parametrize(
    ("name", "override", "pattern"),
    [
        ("dino", "view.grid=5", r"view\.grid\D+4\D+5"),
        ("dino", "view.orientation=ignore", "view.orientation"),
        ("dino", "teachers.dino.precision=bf16", "teachers.dino.precision"),
        ("dino", "teachers.dino.options.num_heads=3", "num_heads"),
        ("sam", "teachers.sam.layers=[1]", "teachers.sam.layers"),
        ("ijepa", "teachers.ijepa.layers=[-1]", "teachers.ijepa.layers"),
        ("sd", "teachers.sd.timestep=81", r"teachers\.sd\.timestep\D+101\D+81"),
        ("sd", "teachers.sd.size=128", "teachers.sd.size"),
        ("sd", "teachers.sd.seed=1", "teachers.sd.seed"),
        ("sd", "teachers.sd.fusion=mean", "teachers.sd.fusion"),
        ("sd", "teachers.sd.threshold=0.2", "teachers.sd.threshold"),
        ("crops", "teachers.crops.seed=1", "teachers.crops.seed"),
        ("crops", "student.options.depth=2", "student.options.depth"),
    ],
)
def test_changed_setting_is_rejected_by_name(images, cache_copy, name, override, pattern):
    before = read_all_files(cache_copy)
    with pytest.raises(AttncacheError, match=pattern):
        extract_cache(images, cache_copy, teachers=[name], overrides=[override])
    assert read_all_files(cache_copy) == before


def test_weights_are_identified_by_content(images, cache_copy, tmp_path):
    def extract_with_scale(scale):
        path = save_vit(
            tmp_path / f"{scale}.safetensors", TINY_RECIPE.teachers["dino"], scale=scale
        )
        extract_cache(images, cache_copy, overrides={"teachers.dino.weights": path}, **DINO)

    extract_with_scale(1.0)
    with pytest.raises(AttncacheError, match="weights_sha256"):
        extract_with_scale(1.001)


def test_one_changed_pixel_is_rejected(images_copy, cache_copy):
    pixels = np.array(make_image(4))
    pixels[0, 0, 0] ^= 1
    Image.fromarray(pixels).save(images_copy / "04.png")
    with pytest.raises(AttncacheError, match=r"sha256.*04\.png"):
        extract_cache(images_copy, cache_copy, **DINO)


def test_moved_cache_needs_no_recomputation(images_copy, cache_copy, monkeypatch):
    monkeypatch.setattr(Teacher, "__call__", lambda *_: pytest.fail("A teacher ran."))
    before = read_all_files(cache_copy)
    extract_cache(images_copy, cache_copy, batch_size=5, overrides=["extract.workers=0"])
    assert read_all_files(cache_copy) == before


def test_values_are_independent_of_order_batch_size_and_workers(images, cache, tmp_path):
    paths = sorted(images.iterdir(), reverse=True)
    overrides = {"extract.workers": 0}
    other = extract_cache(paths, tmp_path, recipe="tiny", batch_size=4, overrides=overrides)
    assert other.ids == cache.ids[::-1]
    for field in cache.fields:
        for image_id in cache.ids:
            expected = cache.read(field, image_id)
            np.testing.assert_allclose(other.read(field, image_id), expected, atol=1e-4, rtol=2e-3)


def test_cache_stores_student_input_and_source_hash(images, cache):
    original = Image.open(images / "03.png")
    size = [round(length * 64 / max(original.size)) for length in original.size]
    expected = original.resize(size, Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(cache.read("image", "03.png"), expected)
    sha256 = hashlib.sha256((images / "03.png").read_bytes()).hexdigest()
    assert cache.get_source_info("03.png") == ("03.png", sha256, *original.size, None)


def test_extending_cache_rewrites_no_shard(images_copy, tmp_path):
    path = tmp_path / "cache"
    extract_cache(images_copy, path, **DINO | {"teachers": ["dino", "crops"]})
    before = get_shard_stats(path)
    extract_cache(images_copy, path, teachers=["sd-m"], overrides=["teachers.sd-m.fusion=mean"])
    write_images(images_copy / "a", [7, 8])
    extract_cache(images_copy, path, teachers=["crops"], draws=5)
    assert not cache_info(path).complete
    extended = extract_cache(images_copy, path)
    assert list(extended.fields) == ["crops", "crops.2", "dino", "image", "sd-m"]
    assert before.items() < get_shard_stats(path).items()
    assert cache_info(path).complete

    settings = ["teachers.sd.fusion=mean"]
    expected = extract_cache(
        images_copy, tmp_path / "new", recipe="tiny", draws=5, overrides=settings
    )
    assert extended.ids == expected.ids
    for image_id in expected.ids:
        np.testing.assert_array_equal(
            extended.read("dino", image_id), expected.read("dino", image_id)
        )
        np.testing.assert_array_equal(
            extended.read("sd-m", image_id), expected.read("sd", image_id)
        )
        blocks = np.concatenate([extended.read(name, image_id) for name in ("crops", "crops.2")])
        np.testing.assert_allclose(blocks, expected.read("crops", image_id), atol=1e-4, rtol=2e-3)


def test_each_distinct_cell_is_computed_once(images, tmp_path, monkeypatch):
    computed, render = [], CropsTeacher.render_crops

    def record_cells(self, decoded, cells):
        computed.extend((decoded.id, cell) for cell in cells)
        return render(self, decoded, cells)

    monkeypatch.setattr(CropsTeacher, "render_crops", record_cells)
    for count in (6, 7, 12):
        cache = extract_cache(images, tmp_path, recipe="tiny", teachers=["crops"], draws=count)
    regions = build_teacher("crops").region_sampler
    sampled = [
        (i, cell) for i in cache.ids for n in range(12) for cell in regions.sample_cells(i, n)
    ]
    assert sorted(computed) == sorted(set(sampled)) != sorted(sampled)


def test_same_files_under_another_root_are_rejected(images_copy, cache_copy):
    with pytest.raises(AttncacheError, match=r"images/00\.png .* 00\.png.*--image-root"):
        extract_cache(images_copy, cache_copy, image_root=images_copy.parent, **DINO)


def test_unusual_file_names_map_to_correct_features(tmp_path):
    seeds = {"a.b.c.PNG": 0, "naïve 写真 (1).png": 1, "one/x.png": 2, "two/x.png": 3}
    for name, seed in seeds.items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        make_image(seed).save(tmp_path / "in" / name)
    cache = extract_cache(tmp_path / "in", tmp_path / "cache", **DINO)
    assert cache.ids == list(seeds)
    assert_features_match_images(cache, seeds)


@pytest.fixture
def truncated_images(images_copy):
    """`03.png` is truncated."""
    path = images_copy / "03.png"
    path.write_bytes(path.read_bytes()[:200])
    return images_copy


def test_extraction_resumes_after_broken_image_is_repaired(truncated_images, cache, tmp_path):
    path = tmp_path / "cache"
    with pytest.raises(AttncacheError, match=r"03\.png.*--skip-broken"):
        extract_cache(truncated_images, path, **DINO)
    assert cache_info(path).fields["dino"].missing_shards == [1, 2]
    write_images(truncated_images, [3])
    extract_cache(truncated_images, path, **DINO)
    assert read_all_files(path / "dino") == read_all_files(cache.path / "dino")


@pytest.mark.parametrize("shard_size", [1, 3])
def test_extraction_resumes_after_broken_image_is_deleted(truncated_images, tmp_path, shard_size):
    options = DINO | {"shard_size": shard_size}
    with pytest.raises(AttncacheError, match=r"03\.png.*--skip-broken"):
        extract_cache(truncated_images, tmp_path / "cache", **options)
    (truncated_images / "03.png").unlink()
    cache = extract_cache(truncated_images, tmp_path / "cache", **options)
    cache.check_fields_complete(["image", "dino"])
    assert (len(cache), list(cache.skipped)) == (6, ["03.png"])


def test_skip_broken_skips_only_unreadable_images(truncated_images, tmp_path):
    directory = truncated_images
    make_image(0).convert("L").save(directory / "grey.jpg")
    make_image(0).convert("CMYK").save(directory / "cmyk.jpg")
    make_image(9).save(directory / "png.jpg", "PNG")
    (directory / "empty.jpg").touch()
    broken = ["missing.jpg", "empty.jpg", "03.png"]
    readable = ["grey.jpg", "cmyk.jpg", "png.jpg", "06.png"]
    paths = [directory / name for name in [*broken, *readable[:2], "gone.png", *readable[2:]]]
    cache = extract_cache(paths, tmp_path / "cache", skip_broken=True, **DINO)

    assert (cache.ids, list(cache.skipped)) == (readable, [*broken, "gone.png"])
    assert str(tmp_path) not in str(cache.skipped)
    assert_features_match_images(cache, {"png.jpg": 9, "06.png": 6})
    grey, cmyk = (cache.read("image", name).astype(int) for name in readable[:2])
    assert np.ptp(grey, axis=2).max() == 0
    expected = make_image(0).resize(cmyk.shape[1::-1], Image.Resampling.BICUBIC)
    assert np.abs(cmyk - expected).mean() < 4
    with pytest.raises(AttncacheError, match=r"03\.png.*skip"):
        cache.read("dino", "03.png")

    assert extract_cache(paths, cache.path, teachers=["sam"]).skipped == cache.skipped
    write_images(directory, [3])
    repaired = extract_cache(paths, cache.path, **DINO)
    assert repaired.ids == [*readable, "03.png"]
    assert "03.png" not in repaired.skipped
    assert_features_match_images(repaired, {"03.png": 3})


@pytest.mark.parametrize("value", [float("nan"), 70000.0])
def test_values_outside_fp16_range_are_never_stored(images, tmp_path, monkeypatch, value):
    compute, calls = DinoTeacher.compute, iter(range(7))

    def compute_with_overflow(self, inputs):
        features = compute(self, inputs)
        return features.index_fill(1, torch.tensor(3), value) if next(calls) == 4 else features

    monkeypatch.setattr(DinoTeacher, "compute", compute_with_overflow)
    with pytest.raises(AttncacheError, match=r"dino.*04\.png.*fp16"):
        extract_cache(images, tmp_path, **DINO)
    assert cache_info(tmp_path).fields["dino"].missing_shards == [1, 2]
    assert not list(tmp_path.rglob(".*"))


def test_failed_settings_are_not_recorded(images, tmp_path):
    with pytest.raises(AttncacheError, match=r"teachers\.sd\.layers = \[0, 4\].*attn1"):
        extract_cache(
            images, tmp_path, recipe="tiny", teachers=["sd"], overrides=["teachers.sd.layers=[0,4]"]
        )
    assert "sd" in extract_cache(images, tmp_path, recipe="tiny", teachers=["sd"]).fields


def test_non_cache_directory_is_not_modified(images_copy):
    before = read_all_files(images_copy)
    with pytest.raises(AttncacheError, match=r"manifest\.json"):
        extract_cache(images_copy, images_copy, **DINO)
    assert read_all_files(images_copy) == before


def test_copy_of_some_fields_is_valid_cache(cache, cache_copy):
    for name in ("image", "sd", "dino"):
        shutil.rmtree(cache_copy / name)
    part = open_cache(cache_copy)
    assert part.ids == cache.ids
    np.testing.assert_array_equal(part.read("sam", "06.png"), cache.read("sam", "06.png"))


def test_path_list_with_changed_common_root_is_rejected(tmp_path):
    readable = sorted(write_images(tmp_path / "in/a", range(2)).iterdir())
    with pytest.raises(AttncacheError, match=r"b/gone\.png.*--skip-broken"):
        extract_cache([*readable, tmp_path / "in/b/gone.png"], tmp_path / "cache", **DINO)
    with pytest.raises(AttncacheError, match=r" a/00\.png.*--image-root"):
        extract_cache(readable, tmp_path / "cache", **DINO)
    assert len(extract_cache(readable, tmp_path / "cache", image_root=tmp_path / "in", **DINO)) == 2


def test_corrected_annotation_restores_skipped_image(images, tmp_path):
    def extract_with_width(width):
        record = {"file_name": "00.png", "width": width, "height": make_image(0).height}
        (tmp_path / "a.json").write_text(json.dumps({"images": [record]}))
        options = {"image_root": images, "skip_broken": True, **DINO}
        return extract_cache(tmp_path / "a.json", tmp_path / "cache", **options).ids

    assert (extract_with_width(1), extract_with_width(make_image(0).width)) == ([], ["00.png"])


def test_variant_inherits_nested_settings():
    variant = build_teacher("dino-deep", ["teachers.dino-deep.options.depth=3"]).model.trunk
    assert (len(variant.blocks), variant.embed_dim) == (3, 24)
