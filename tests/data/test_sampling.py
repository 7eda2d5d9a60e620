import random
from collections import Counter
from itertools import chain

import numpy as np
import pytest

from attncache.data.regions import REGION_GRIDS, RegionIndex, RegionSampler
from attncache.data.sampler import compute_epoch_order, iter_shuffled_batches, split_holdout

REGIONS = RegionSampler(seed=0, max_regions=20)
IDS = [f"{number}.jpg" for number in range(2400)]


def test_region_samples_match_published_statistics():
    samples = [REGIONS.sample_cells(image_id, 0) for image_id in IDS]
    counts = Counter(cells[0][:2] for cells in samples)
    assert len(REGION_GRIDS) == len(counts) == 24
    assert 65 < min(counts.values()) < max(counts.values()) < 135
    assert all(len(set(c)) == len(c) == min(20, c[0].rows * c[0].columns) for c in samples)
    assert sum(map(len, samples)) / len(IDS) == pytest.approx(13, abs=0.6)
    distinct = [len(REGIONS.list_unique_cells(image_id, 6)) for image_id in IDS]
    assert sum(distinct) / len(IDS) == pytest.approx(71, abs=2)


def test_more_samples_only_append_cells():
    for image_id in IDS[:50]:
        prefix = REGIONS.list_unique_cells(image_id, 2)
        assert REGIONS.list_unique_cells(image_id, 5)[: len(prefix)] == prefix


def test_cells_depend_on_seed():
    assert RegionSampler(1, 20).list_unique_cells("a", 6) != REGIONS.list_unique_cells("a", 6)


def make_id_groups(count, size):
    return [IDS[start : min(count, start + size)] for start in range(0, count, size)]


@pytest.mark.parametrize("shard_size", [2, 22])
def test_each_epoch_is_reshuffled_deterministically_and_drops_last(shard_size):
    def sample_batches(seed):
        return list(iter_shuffled_batches(make_id_groups(22, shard_size), 4, 10, seed, window=3))

    batches = sample_batches(0)
    assert batches == sample_batches(0) != sample_batches(1)
    first, second = ([i for b in batches if b.epoch == epoch for i in b.ids] for epoch in (0, 1))
    assert len(set(first)) == len(set(second)) == 20
    assert first != second


def test_epoch_order_is_a_permutation_for_any_shard_sizes():
    rng = np.random.default_rng(0)
    for trial in range(200):
        sizes = rng.integers(1, 20, rng.integers(1, 30)).tolist()
        order = compute_epoch_order(sizes, int(rng.integers(1, 9)), trial)
        assert sorted(order) == list(range(sum(sizes)))


def test_batches_mix_shards_while_few_shards_are_in_use():
    shard_indices = compute_epoch_order([128] * 200, 16, "key") // 128
    assert min(len(set(batch)) for batch in shard_indices.reshape(-1, 16)) >= 15
    assert max(len(set(span)) for span in shard_indices.reshape(-1, 256)) <= 2 * 16
    assert set(shard_indices[:16]) != set(compute_epoch_order([128] * 200, 16, "other")[:16] // 128)


def test_mean_position_is_uniform_across_images():
    positions = [np.argsort(compute_epoch_order([10] * 12, 4, epoch)) for epoch in range(400)]
    assert np.abs(np.mean(positions, 0) / 119 - 0.5).max() < 0.06


def test_holdout_does_not_depend_on_order():
    training, held_out = split_holdout(make_id_groups(30, 8), 7)
    assert (len(training), len(held_out)) == (4, 7)
    assert sorted(chain(held_out, *training)) == sorted(IDS[:30])
    assert set(split_holdout([IDS[:30][::-1]], 7)[1]) == set(held_out)


@pytest.mark.parametrize("seed", range(3))
def test_grouping_by_shape_only_reorders_images_within_the_window(seed):
    groups, batch_size, window = make_id_groups(1003, 32), 4, 8
    rng = random.Random(seed)
    shapes = {i: rng.choices("abcd", [60, 30, 9, 1])[0] for ids in groups for i in ids}
    steps_per_epoch, steps_per_span = 250, 64
    arguments = (groups, batch_size, 2 * steps_per_epoch, seed, window)
    ungrouped = list(iter_shuffled_batches(*arguments))
    grouped = list(iter_shuffled_batches(*arguments, shapes=shapes))
    for epoch_start in (0, steps_per_epoch):
        epoch = slice(epoch_start, epoch_start + steps_per_epoch)
        for start in range(0, steps_per_epoch, steps_per_span):
            spans = [requests[epoch][start:][:steps_per_span] for requests in (ungrouped, grouped)]
            expected, actual = (sorted(i for ids, _ in span for i in ids) for span in spans)
            assert actual == expected
            assert sum(len({shapes[i] for i in ids}) > 1 for ids, _ in spans[1]) <= 3
    assert all(len(ids) == batch_size for ids, _ in grouped)
    for start in (1, 64, 100, 251):
        assert list(iter_shuffled_batches(*arguments, start, shapes)) == grouped[start:]


def test_region_index_matches_rehashing_in_any_order():
    regions = RegionSampler(seed=0, max_regions=20)
    index = RegionIndex(regions)
    for sample_index in (2, 0, 3, 9, 5, 10):
        cells, indices = index.locate_sample("a.jpg", sample_index)
        stored = regions.list_unique_cells("a.jpg", sample_index + 1)
        assert [stored[i] for i in indices] == cells == regions.sample_cells("a.jpg", sample_index)
