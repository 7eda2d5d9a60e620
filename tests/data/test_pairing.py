import pytest

from attncache import AttncacheError
from attncache.data.pairing import find_files_by_name, find_images_by_name, pair_files, pair_names


@pytest.mark.parametrize(
    ("names", "candidates", "expected"),
    [
        (["a/Cat"], ["A/cat"], ["A/cat"]),
        (["Cat", "cat"], ["cat", "Cat"], ["Cat", "cat"]),
        (["Cat", "CAT"], ["cat"], [None, None]),
        (["a", "face_mask"], ["a_MASK", "face_mask_mask"], ["a_MASK", "face_mask_mask"]),
        (["bonn/b_1_leftImg8bit"], ["val/label/b_1"], ["val/label/b_1"]),
        (["x/a", "y/b"], ["a", "b_mask"], ["a", "b_mask"]),
        (["x/a", "y/a"], ["a"], [None, None]),
        (["x/a", "y/b"], ["y/a", "y/b"], [None, "y/b"]),
    ],
)
def test_inexact_names_pair_only_if_unambiguous(names, candidates, expected):
    pairs = pair_names(names, candidates)
    assert [pairs.get(name) for name in names] == expected


def test_symlinks_are_deduplicated_for_images_but_not_masks(tmp_path):
    for name in ("images/a.jpg", "images/b.jpg", "masks/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "images/again.jpg").symlink_to("a.jpg")
    (tmp_path / "masks/b.PNG").symlink_to("a.png")
    pairs = pair_files(find_images_by_name(tmp_path / "images"), tmp_path / "masks")
    assert pairs == {"a": tmp_path / "masks/a.png", "b": tmp_path / "masks/b.PNG"}

    (tmp_path / "masks/a.tif").touch()
    assert list(find_files_by_name(tmp_path / "masks", ".png")) == ["a", "b"]
    with pytest.raises(AttncacheError, match=r"a\.png.*a\.tif"):
        find_files_by_name(tmp_path / "masks")
