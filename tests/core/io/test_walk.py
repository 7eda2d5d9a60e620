import os
import random

from attncache.core.io.walk import walk_files


def create_files(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_names(root, *args, **options):
    return sorted(p.relative_to(root).as_posix() for p in walk_files(root, *args, **options))


def test_file_is_yielded_once_by_its_real_name(tmp_path):
    create_files(tmp_path, "2024/a.jpg", ".hidden/b.jpg", "2024/.c.jpg")
    (tmp_path / "1-latest").symlink_to("2024")
    (tmp_path / "0-best.jpg").symlink_to("2024/a.jpg")
    assert list_names(tmp_path) == ["2024/a.jpg"]
    assert list_names(tmp_path, include_duplicate_links=True) == ["0-best.jpg", "2024/a.jpg"]


def test_symlinks_are_followed_except_to_ancestors(tmp_path):
    create_files(
        tmp_path, "data/train/a.jpg", "data/val/b.jpg", "disk/more/c.jpg", "disk/other/d.jpg"
    )
    (tmp_path / "data/train/up").symlink_to("..")
    (tmp_path / "data/train/more").symlink_to(tmp_path / "disk/more")
    (tmp_path / "disk/more/up").symlink_to("..")
    assert list_names(tmp_path / "data/train") == ["a.jpg", "more/c.jpg"]

    (tmp_path / "data/linked").symlink_to(tmp_path / "disk/other")
    (tmp_path / "disk/other/home").symlink_to(tmp_path / "data")
    assert list_names(tmp_path / "data/linked") == ["d.jpg"]


def test_predicate_sees_symlink_names_including_broken_ones(tmp_path):
    create_files(tmp_path, "blobs/0f3a")
    (tmp_path / "a.jpg").symlink_to("blobs/0f3a")
    (tmp_path / "gone.jpg").symlink_to("nowhere")
    (tmp_path / "loop.jpg").symlink_to("loop.jpg")
    actual = list_names(tmp_path, lambda name: name.endswith(".jpg"))
    assert actual == ["a.jpg", "gone.jpg", "loop.jpg"]


def test_random_symlink_graph_yields_each_reachable_file_once(tmp_path):
    for seed in range(20):
        rng, top = random.Random(seed), tmp_path / str(seed)
        create_files(top, *(f"{n}/file" for n in range(7)))
        edges = {n: rng.sample(range(7), rng.choice([0, 1, 2, 7])) for n in range(7)}
        for n, targets in edges.items():
            for target in targets:
                (top / f"{n}/to-{target}").symlink_to(f"../{target}")
                (top / f"{n}/file-of-{target}").symlink_to(f"../{target}/file")
        reachable = {0}
        for _ in range(7):
            reachable |= {target for n in reachable for target in edges[n]}
        actual = sorted(map(os.path.realpath, walk_files(top / "0")))
        assert actual == [os.path.realpath(top / f"{n}/file") for n in sorted(reachable)]
