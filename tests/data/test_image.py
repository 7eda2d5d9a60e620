import os
import struct
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from attncache import AttncacheError, extract_cache
from attncache.core.errors import BrokenImageError
from attncache.data import raster
from attncache.data.collection import ImageCollection
from attncache.data.image import load_collection_image, open_image
from tests.support import make_image, read_all_files, write_images

HEIC_PATH = Path(__file__).with_name("red_then_blue.heic")
EXIF_TRANSFORMS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def read_pixels(path, size=None, orientation="exif"):
    images = ImageCollection(path.parent, {path.name: size})
    return np.asarray(load_collection_image(images, path.name, orientation).image)


def save_with_orientation(path, upright, orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = orientation, "private-artist-name"
    Image.fromarray(EXIF_TRANSFORMS[orientation](np.asarray(upright))).save(path, exif=exif)


def test_all_exif_orientations_give_same_image_and_targets(tmp_path):
    (tmp_path / "in").mkdir()
    for orientation in EXIF_TRANSFORMS:
        save_with_orientation(
            tmp_path / "in" / f"{orientation}.png", make_image(0, (64, 40)), orientation
        )
    cache = extract_cache(tmp_path / "in", tmp_path / "c", recipe="tiny", teachers=["dino", "sam"])
    assert len(cache) == 8
    for image_id in cache.ids:
        np.testing.assert_array_equal(cache.read("image", image_id), make_image(0, (64, 40)))
        for field in ("dino", "sam"):
            np.testing.assert_array_equal(cache.read(field, image_id), cache.read(field, "1.png"))
    assert not any(b"private-artist" in content for content in read_all_files(cache.path).values())


@pytest.mark.parametrize("orientation", EXIF_TRANSFORMS)
def test_16bit_tiff_orientation_is_applied(tmp_path, orientation):
    stored = EXIF_TRANSFORMS[orientation](scale_to_dtype(RGB, 4095, "u2"))
    tag = (274, "H", 1, orientation)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extratags=[tag])
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif"), RGB)


def test_size_mismatch_with_annotation_is_rejected(tmp_path):
    save_with_orientation(tmp_path / "a.png", make_image(0, (60, 40)), 6)
    assert read_pixels(tmp_path / "a.png", (60, 40)).shape == (40, 60, 3)
    assert read_pixels(tmp_path / "a.png", (40, 60), "ignore").shape == (60, 40, 3)
    with pytest.raises(BrokenImageError, match=r"\(40, 60\).*\(60, 40\).*orientation"):
        read_pixels(tmp_path / "a.png", (40, 60))


@pytest.mark.parametrize(("white", "dtype"), [(65535, "<u2"), (4095, ">u2"), (1, "f4")])
def test_high_bit_depth_grey_is_scaled(tmp_path, white, dtype):
    ramp = np.arange(256).reshape(16, 16)
    Image.fromarray((ramp * white / 255).astype(dtype)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif"), np.dstack([ramp] * 3))


def test_transparent_pixels_become_white(tmp_path):
    Image.fromarray(np.uint8([[[9, 8, 7, 0], [9, 8, 7, 255]]])).save(tmp_path / "a.png")
    assert read_pixels(tmp_path / "a.png").tolist() == [[[255, 255, 255], [9, 8, 7]]]


def test_image_above_max_pixels_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("attncache.data.raster.MAX_PIXELS", 99)
    make_image(0, (10, 10)).save(tmp_path / "a.png")
    with pytest.raises(BrokenImageError, match=r"10×10.*megapixels"):
        read_pixels(tmp_path / "a.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 20_000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, side):
    make_image(0, (8, 8)).save(tmp_path / "a.png")
    png = bytearray((tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(BrokenImageError, match=r"a\.png.*160 megapixels"):
        open_image(tmp_path / "a.png", "exif")


def test_fifo_is_rejected_without_blocking(tmp_path):
    """Shards store the reason, so its text is fixed."""
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(BrokenImageError, match="not an ordinary file"):
        read_pixels(tmp_path / "pipe.jpg")


def test_heic_is_read_upright():
    pytest.importorskip("pillow_heif")
    upright = read_pixels(HEIC_PATH)
    assert upright.shape == (64, 96, 3)
    np.testing.assert_allclose(upright[32, [10, 85]], [[200, 40, 40], [40, 40, 200]], atol=8)


@pytest.mark.parametrize(("name", "brand"), [("b.heic", b"heic"), ("renamed.jpg", b"mif1")])
def test_heic_without_pillow_heif_is_rejected_and_not_skipped(tmp_path, monkeypatch, name, brand):
    pytest.importorskip("pillow_heif")
    images = write_images(tmp_path / "images", [0])
    (images / name).write_bytes(HEIC_PATH.read_bytes().replace(b"heic", brand, 1))
    options = {"recipe": "tiny", "teachers": ["dino"], "skip_broken": True}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        patch.setattr(raster, "_init_decoders", raster._init_decoders.__wrapped__)
        assert open_image(images / "00.png", "exif").image.size == make_image(0).size
        with pytest.raises(AttncacheError, match=rf"{name}.*pip install.*\[heic\]") as caught:
            extract_cache(images, tmp_path / "cache", **options)
    assert not isinstance(caught.value, BrokenImageError)
    cache = extract_cache(images, tmp_path / "cache", **options)
    assert (list(cache.ids), cache.skipped) == (["00.png", name], {})


RGB = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)


def scale_to_dtype(values, white, dtype):
    return (values * (white / 255) + (0.5 if white > 1 else 0)).astype(dtype)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    ("white", "dtype", "photometric", "bands", "options"),
    [
        (4095, "u2", "rgb", 3, {}),
        (65535, "u2", "minisblack", 3, {"compression": "lzw", "predictor": True}),
        (16383, "i2", "minisblack", 8, {"tile": (16, 16), "bigtiff": True, "byteorder": ">"}),
        (1, "f4", "rgb", 4, {"compression": "zstd", "extrasamples": ["unassalpha"]}),
        (1023, "u2", "rgb", 4, {"extrasamples": ["unassalpha"]}),
        (4095, "u2", "minisblack", 4, {"extrasamples": ["unassalpha", 0, 0]}),
        (1, "f8", "minisblack", 3, {"compression": "deflate"}),
        (255, "u1", "minisblack", 3, {}),
        (255, "u1", "rgb", 4, {"extrasamples": ["unassalpha"]}),
    ],
)
def test_tiff_of_any_depth_and_layout_gives_first_three_bands(
    tmp_path, planar, white, dtype, photometric, bands, options
):
    stored = scale_to_dtype(np.dstack([RGB, *[RGB[..., 0] // 2] * (bands - 3)]), white, dtype)
    tifffile.imwrite(
        tmp_path / "a.tif",
        np.moveaxis(stored, 2, 0) if planar else stored,
        photometric=photometric,
        planarconfig="separate" if planar else "contig",
        **options,
    )
    decoded = open_image(tmp_path / "a.tif", "exif")
    np.testing.assert_array_equal(decoded.image, RGB)
    assert decoded.decoding == 2


def test_16bit_png_preserves_colour_and_alpha(tmp_path):
    colours, alpha = scale_to_dtype(RGB, 4095, "u2"), np.full(RGB.shape[:2], 65535, "u2")
    alpha[0] = 0
    composited = np.where(alpha[..., None], RGB, 255)
    for bands, expected in (
        (colours, RGB),
        (np.dstack([colours, alpha]), composited),
        (np.dstack([colours | ~alpha[..., None], alpha]), composited),
        (np.dstack([colours, colours[..., 0]]), RGB),
        (np.dstack([colours[..., 0], alpha]), composited[..., [0, 0, 0]]),
    ):
        (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(bands))
        np.testing.assert_array_equal(read_pixels(tmp_path / "a.png"), expected)


@pytest.mark.parametrize(
    ("white", "dtype", "no_data"), [(4095, "u2", 65535), (1, "f4", -9999), (1, "f4", np.nan)]
)
@pytest.mark.parametrize("bands", [[0, 1, 2], [0]])
def test_no_data_pixels_are_black_and_excluded_from_white_level(
    tmp_path, white, dtype, no_data, bands
):
    stored, expected = scale_to_dtype(RGB[..., bands], white, dtype), RGB[..., (bands * 3)[:3]]
    stored[0], expected[0] = no_data, 0
    tag = (42113, "s", 0, str(no_data))
    tifffile.imwrite(
        tmp_path / "a.tif", stored.squeeze(), photometric=len(bands) // 2 + 1, extratags=[tag]
    )
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif"), expected)


def test_specular_highlight_does_not_rescale_reflectances(tmp_path):
    stored, expected = scale_to_dtype(RGB, 1, "f4"), RGB.copy()
    stored[0, 0], expected[0, 0] = (1.3, -0.02, 1), (255, 0, 255)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb")
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif"), expected)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw", "tiffinfo": {274: 6}}])
def test_8bit_tiff_matches_pillow_with_decoding_version_1(tmp_path, mode, options):
    bands = np.dstack([RGB, RGB[..., 0] | 15]) if "A" in mode else RGB
    Image.fromarray(bands).convert(mode).save(tmp_path / "a.tif", **options)
    with (tmp_path / "a.tif").open("rb") as file:
        reference = Image.open(file).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", reference.size, "white"), reference).convert(
        "RGB"
    )
    decoded = open_image(tmp_path / "a.tif", "exif")
    np.testing.assert_array_equal(decoded.image, expected)
    assert decoded.decoding == 1


def test_unusual_real_images_are_all_extracted(fixtures_directory, tmp_path):
    cache = extract_cache(fixtures_directory / "data/odd-images", tmp_path, recipe="tiny")
    assert (len(cache), cache.skipped) == (23, {})

    def compute_distance(a, b):
        return np.abs(cache.read("image", a).astype(int) - cache.read("image", b)).mean()

    for orientation in range(2, 9):  # the scenes differ only in the overlaid digit
        assert compute_distance("exif/Landscape_1.jpg", f"exif/Landscape_{orientation}.jpg") < 3
    assert compute_distance("formats/pil_sample_cmyk.jpg", "formats/pil_sample_rgb.jpg") < 30
    assert compute_distance("formats/i_trns.png", "formats/l_trns.png") == 0
    scaled = cache.read("image", "formats/16bit.cropped.tif")
    assert scaled.min() + 50 < scaled.max() < 255
