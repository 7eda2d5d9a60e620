from itertools import accumulate, count, cycle

import pytest

from attncache import AttncacheError, cache_info, convert_cache, extract_cache, plan_cache
from attncache.cache.storage.store import DiskUsage, LocalStore
from attncache.extract.teachers.base import Teacher
from tests.support import FORMATS, read_all_files


@pytest.fixture
def set_free_space(monkeypatch):
    return lambda *free: monkeypatch.setattr(
        LocalStore, "get_disk_usage", lambda self: DiskUsage(*free)
    )


@pytest.mark.parametrize("measure", [0, 2])
def test_plan_matches_extracted_cache(images, cache_in_each_format, measure):
    options = {"recipe": "tiny", "shard_size": 3, "format": cache_in_each_format.header.format}
    plan = plan_cache(images, measure=measure, **options)
    info = cache_info(cache_in_each_format.path)
    assert plan.bytes == pytest.approx(info.bytes, rel=0.1)
    assert plan.files == len(read_all_files(cache_in_each_format.path))
    read_bytes = sum(info.fields[name].bytes for name in ("image", "dino", "crops", "sd"))
    assert plan.read_bytes_per_s["sd"] == pytest.approx(400 * read_bytes / 7, rel=0.1)


@pytest.mark.parametrize("format", FORMATS)
def test_plan_matches_extraction_with_real_weights(fixtures_directory, tmp_path, format):
    options = {"recipe": "b16-16", "teachers": ["dino"], "limit": 3, "format": format}
    images = fixtures_directory / "data/VOCdevkit/VOC2012/JPEGImages"
    plan = plan_cache(images, **options)
    for name, field in cache_info(extract_cache(images, tmp_path, **options).path).fields.items():
        assert 3 * plan.fields[name].bytes_per_image == pytest.approx(field.bytes, rel=0.1)


def test_planning_the_full_study_needs_no_weights_and_files_follow_shards(images, offline):
    plan = plan_cache(images)
    assert 8e6 < plan.bytes / 7 < 11e6
    assert plan.files == plan_cache(images, limit=1).files


def test_plan_counts_only_remaining_work(images, cache_copy_in_each_format):
    assert plan_cache(images, cache_copy_in_each_format).bytes_left == 0
    plan = plan_cache(
        images, cache_copy_in_each_format, draws=5, overrides=["teachers.sd-mean.fusion=mean"]
    )
    remaining = {
        name: field.images_left for name, field in plan.fields.items() if field.images_left
    }
    assert remaining == {"crops.2": 7, "sd-mean": 7}


@pytest.mark.parametrize(
    ("free", "message"), [((50_000, None), r"50\.0 kB"), ((None, 9), r"\b9\b.*--shard-size")]
)
def test_insufficient_space_is_rejected_before_writing(
    images, cache, tmp_path, set_free_space, monkeypatch, free, message
):
    set_free_space(*free)
    monkeypatch.setattr(
        Teacher, "describe_field", lambda *_, **__: pytest.fail("A teacher was loaded.")
    )
    with pytest.raises(AttncacheError, match=message):
        extract_cache(images, tmp_path / "cache", recipe="tiny")
    with pytest.raises(AttncacheError, match=message):
        convert_cache(cache.path, tmp_path / "cache")
    assert not list(tmp_path.iterdir())


def test_exact_space_finished_cache_and_ignore_space_pass_space_check(
    images, tmp_path, set_free_space
):
    options = {"recipe": "tiny", "teachers": ["dino"]}
    set_free_space(plan_cache(images, **options).bytes)
    extract_cache(images, tmp_path / "a", **options)
    set_free_space(0, 0)
    extract_cache(images, tmp_path / "a", **options)
    extract_cache(images, tmp_path / "b", ignore_space=True, **options)
    assert read_all_files(tmp_path / "a") == read_all_files(tmp_path / "b")


def test_hours_left_use_measured_time_per_teacher(images, tmp_path, monkeypatch):
    ticks = count()
    monkeypatch.setattr("attncache.extract.forward._read_clock", lambda: 3600 * next(ticks))
    options = {"recipe": "tiny", "teachers": ["dino", "crops"], "shard_size": 3}
    assert plan_cache(images, **options).hours_left == {}
    cache = extract_cache(images, tmp_path, part="0/2", **options)
    assert plan_cache(images, tmp_path, measure=2).hours_left == pytest.approx(
        {"dino": 3, "crops": 3}
    )
    assert cache.get_extraction_seconds("dino") == 7 * 3600


def test_unpadded_plan_excludes_padding_tokens(images, tmp_path):
    options = {"recipe": "tiny", "teachers": ["dino", "sam"], "grid": 16}
    options["overrides"] = ["view.padding=false", "teachers.sam.options.img_size=256"]
    plan = plan_cache(images, **options)
    for name, field in cache_info(extract_cache(images, tmp_path, **options).path).fields.items():
        assert 7 * plan.fields[name].bytes_per_image == pytest.approx(field.bytes, rel=0.3)


def test_training_hours_extrapolate_measured_steps(images, cli, monkeypatch):
    ticks = accumulate(cycle([0, 9000, 0, 7200, 0, 8000]))
    monkeypatch.setattr("attncache.workflows.plan.perf_counter", lambda: next(ticks))
    options = {"recipe": "quick-tiny", "teachers": ["dino", "clip", "sam"]}
    assert plan_cache(images, **options).training_hours == {}
    # Two epochs of three batches, at two hours for each.
    assert plan_cache(images, measure=3, **options).training_hours == {"none": 12, "sam": 12}
    text = cli("cache", "plan", images, "--recipe", "quick-tiny", "--measure", 1)[1]
    assert text.split()[-2:] == ["none", "24"]


def test_plan_succeeds_if_training_cannot_be_timed(images, caplog):
    assert not plan_cache(images, recipe="quick-tiny", teachers=["sam"], measure=1).training_hours
    plan = plan_cache(images, recipe="quick-tiny", overrides=["train.batch_size=8"], measure=1)
    assert plan.hours_left and not plan.training_hours
    assert "--batch-size 7" in caplog.text


@pytest.mark.parametrize(("blocks", "start"), [(2, "activations"), (3, "image")])
def test_read_rates_count_the_field_that_a_step_starts_from(images, blocks, start):
    plan = plan_cache(images, recipe="quick-tiny", overrides={"train.blocks": blocks})
    sizes = [plan.fields[name].bytes_per_image for name in (start, "dino", "clip")]
    assert plan.read_bytes_per_s == {"none": 400 * sum(sizes)}
