"""Decode image and mask files.

Pillow has no mode for high-bit-depth colour or more than four bands, so tifffile decodes grey and
RGB TIFFs, and imagecodecs 16-bit colour PNGs. Shards store `BrokenImageError` messages as skip
reasons, and a repaired shard must be byte-identical, so those messages must not change.
"""

import io
import logging
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from attncache.core.errors import AttncacheError, BrokenImageError
from attncache.core.settings import Orientation
from attncache.data.shards import find_member

MAX_PIXELS = 160_000_000
MAX_BYTES = 2 * 2**30
# An allowlist, because some of Pillow's other decoders run external programs.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")

_HEIF_SIGNATURES = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")  # at byte offset 4
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_GREY_SCALES = {2: 85, 4: 17}  # bit depth to the factor that scales its maximum to 255


class Raster(NamedTuple):
    """A decoded image with the metadata of its file."""

    image: Image.Image
    """8-bit colour, or unscaled grey (in an `I` or `F` mode above 8 bits)."""
    lossy: bool = False
    grey_scale: int = 1
    """The factor that scaled 2-bit or 4-bit grey to the range 0 to 255."""
    from_bands: bool = False
    """Whether the colours come from high-bit-depth bands, or from bands tagged as grey."""
    no_data: float | None = None
    """GDAL's no-data value."""


def read_file(path: Path) -> bytes:
    """Read the file or tar member `path`, or raise `BrokenImageError`."""
    with _wrap_decode_errors():
        try:
            status = path.stat()
        except NotADirectoryError:
            if (member := find_member(path)) is None:
                raise FileNotFoundError from None
            size, read = member.size, member.read_bytes
        else:
            if not stat.S_ISREG(status.st_mode):  # reading a FIFO would block
                raise BrokenImageError("it is not an ordinary file")
            size, read = status.st_size, path.read_bytes
        if size > MAX_BYTES:
            raise BrokenImageError("the file is over the limit of 2 GiB")
        return read()


def decode_raster(content: bytes, orientation: Orientation, path: Path) -> Raster:
    """Decode the first frame of `content`, which was read from `path`.

    TIFF and HEIC rotations are part of those formats, and apply regardless of `orientation`.

    Raises:
        BrokenImageError: `content` is invalid. The message omits `path`.
        AttncacheError: `content` is HEIC and pillow-heif is missing. Such an image must not be
            skipped as broken.
    """
    formats = _init_decoders()
    with _wrap_decode_errors():
        if content.startswith(_TIFF_SIGNATURES):
            return _decode_tiff(content)
        try:
            image = open_header(io.BytesIO(content))
        except UnidentifiedImageError:
            if "HEIF" in formats or not content.startswith(_HEIF_SIGNATURES, 4):
                raise
            raise AttncacheError(
                f"{path} is a HEIC image, which requires the heic extra. Run pip install "
                '".[heic]" in the attncache checkout, or pip install pillow-heif.'
            ) from None
        _check_pixel_count(*image.size)
        grey_scale = 1
        if image.format == "PNG":
            bits, is_grey = content[24], content[25] == 0  # in the IHDR chunk, which comes first
            if bits == 16 and not is_grey:
                return _decode_16bit_png(content, image, orientation)
            grey_scale = _GREY_SCALES.get(bits, 1) if is_grey else 1
        image.load()
        if orientation == "exif":
            ImageOps.exif_transpose(image, in_place=True)
        lossy = image.format == "WEBP" and b"VP8L" not in content
        return Raster(image, lossy or image.format in ("JPEG", "MPO", "AVIF", "HEIF"), grey_scale)


def open_mask(path: Path, orientation: Orientation) -> Raster:
    """Decode the mask or prediction `path`. Errors include the path."""
    try:
        return decode_raster(read_file(path), orientation, path)
    except BrokenImageError as error:
        raise AttncacheError(f"Cannot read the mask {path}: {error}. Restore it.") from None


def open_header(file: Path | io.BytesIO) -> Image.Image:
    """Open `file` lazily, without decoding pixels."""
    return Image.open(file, formats=_init_decoders())


def scale_to_uint8(values: NDArray[Any], no_data: float | None = None) -> NDArray[np.uint8]:
    """Scale all bands of `values` by one factor. Non-finite and `no_data` pixels become 0.

    Sensors store 10 to 14 bits in 16-bit files, so white is the lowest of `_WHITE_LEVELS` that
    covers the maximum. Floats up to 2 are reflectances, whose specular highlights exceed 1.
    """
    scaled = values.astype(np.float32)
    scaled[~np.isfinite(scaled)] = 0
    if no_data is not None:
        scaled[values == no_data] = 0
    minimum, maximum = float(scaled.min()), float(scaled.max())
    if values.dtype.kind == "f" and maximum <= 2:
        maximum = 1
    white = next((white for white in _WHITE_LEVELS if white >= maximum), None)
    if white is None or minimum < -white / 8:  # calibration can give slightly negative values
        raise BrokenImageError("its values are outside 0 to 65535, so white is undefined")
    scaled *= 255 / white
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _decode_16bit_png(content: bytes, header: Image.Image, orientation: Orientation) -> Raster:
    from imagecodecs import png_decode

    bands = png_decode(content)
    alpha = bands[..., -1] if bands.shape[2] in (2, 4) else None
    image = _bands_to_image(bands[..., :3] if bands.shape[2] > 2 else bands[..., :1], alpha)
    if orientation == "exif":
        image = _apply_orientation(image, header.getexif().get(ExifTags.Base.Orientation, 1))
    return Raster(image, from_bands=True)


def _decode_tiff(content: bytes) -> Raster:
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        _check_pixel_count(page.imagewidth, page.imagelength)
        if page.nbytes > MAX_BYTES:
            raise BrokenImageError("its bands are over the limit of 2 GiB, so tile or shrink it")
        lossy = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
        tagged_grey, bits = page.photometric == PHOTOMETRIC.MINISBLACK, page.bitspersample
        is_8bit_jpeg = lossy and bits == 8 and page.samplesperpixel <= (2 if tagged_grey else 4)
        if is_8bit_jpeg or bits == 1 or not (tagged_grey or page.photometric == PHOTOMETRIC.RGB):
            image = open_header(io.BytesIO(content))  # a palette, CMYK or YCbCr needs converting
            image.load()
            return Raster(image, lossy=lossy)
        planes, _, height, width, samples = page.shaped
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        bands = np.moveaxis(stored, 0, 2).reshape(height, width, planes * samples)
        no_data = page.nodata if "GDAL_NODATA" in page.tags else None
        exif_orientation = page.tags.valueof("Orientation", 1)

    band_count = bands.shape[2]
    extras = page.extrasamples
    if band_count == 4 and not (extras or tagged_grey):  # OpenCV does not tag its alpha band
        extras = (EXTRASAMPLE.UNASSALPHA,)
    colours = bands[..., :3] if band_count > 2 else bands[..., :1]
    extra_types = dict(enumerate(extras, band_count - len(extras)))
    extra_bands = range(colours.shape[2], band_count)  # GDAL's ALPHA=YES may mark a colour as alpha
    alpha = next(
        (band for band in extra_bands if extra_types.get(band)), None
    )  # 0 is "unspecified"
    grey_scale = _GREY_SCALES.get(bits, 1)
    image = _bands_to_image(
        colours * grey_scale if grey_scale > 1 else colours,
        None if alpha is None else bands[..., alpha],
        no_data,
        premultiplied=EXTRASAMPLE.ASSOCALPHA in extras,
    )
    from_bands = band_count > 1 and (bits != 8 or (tagged_grey and band_count > 2))
    return Raster(
        _apply_orientation(image, exif_orientation), lossy, grey_scale, from_bands, no_data
    )


def _bands_to_image(
    colours: NDArray[Any],
    alpha: NDArray[Any] | None,
    no_data: float | None = None,
    premultiplied: bool = False,
) -> Image.Image:
    """Build an image from `colours` (H, W, 1 or 3) and `alpha` (H, W), of any bit depth."""
    if alpha is not None and alpha.dtype != np.uint8:
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        is_alpha = alpha.min() < alpha.max() == opaque
        alpha = np.rint(alpha.clip(0) * (255 / opaque)).astype(np.uint8) if is_alpha else None
        if alpha is not None:  # transparent pixels must not affect the white level
            colours = colours * (alpha[..., None] > 0)
    if colours.dtype != np.uint8:
        if alpha is None and (colours.shape[2] == 1 or (colours == colours[..., :1]).all()):
            grey = colours[..., 0]  # not scaled, since the values may be class indices
            if grey.dtype != np.uint16:
                grey = grey.astype(np.float32 if grey.dtype.kind == "f" else np.int32)
            return Image.fromarray(grey)
        colours = scale_to_uint8(colours, no_data)
    if alpha is None:
        return Image.fromarray(colours if colours.shape[2] == 3 else colours[..., 0])
    image = Image.fromarray(np.dstack([colours, alpha]))
    if premultiplied and image.mode == "RGBA" and alpha.max() == 255:
        return Image.frombytes("RGBa", image.size, image.tobytes()).convert("RGBA")
    return image


def _apply_orientation(image: Image.Image, exif_orientation: int) -> Image.Image:
    image.getexif()[ExifTags.Base.Orientation] = exif_orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _make_size_error(f"{width}×{height}")


def _make_size_error(subject: str) -> BrokenImageError:
    limit = f"{MAX_PIXELS // 10**6} megapixels"
    return BrokenImageError(f"{subject} is over the limit of {limit}, so tile or shrink it")


@contextmanager
def _wrap_decode_errors() -> Iterator[None]:
    """Convert the various exceptions of decoders to `BrokenImageError`."""
    try:
        yield
    except (AttncacheError, MemoryError):
        raise
    except FileNotFoundError:
        raise BrokenImageError("the file does not exist") from None
    except UnidentifiedImageError:
        raise BrokenImageError("the file is not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise _make_size_error("its size") from None
    except OSError as error:
        raise BrokenImageError(error.strerror or str(error)) from None
    except Exception:
        raise BrokenImageError("the file is damaged or cut short") from None


@cache
def _init_decoders() -> tuple[str, ...]:
    """Return the available `IMAGE_FORMATS`. Runs on first use, so import has no side effects."""
    # Pillow warns from 89 megapixels on, but `MAX_PIXELS` is the limit here.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    for library in ("imagecodecs", "tifffile"):  # their log messages omit the path
        logging.getLogger(library).addHandler(logging.NullHandler())
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return tuple(name for name in IMAGE_FORMATS if name != "HEIF")
    register_heif_opener(thumbnails=False)
    return IMAGE_FORMATS
