"""Decode a cached chunk into one row of a batch, cropped to the image's grid."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncache.cache.codec import Chunk, decode_chunk, get_decoded_size
from attncache.cache.manifest import CacheField
from attncache.core.geometry import Grid


class RowDecoder:
    """Decodes the chunks of `field` for images of one `grid`. One thread uses an instance."""

    def __init__(self, field: CacheField, grid: Grid, side: int, patch: int) -> None:
        """`side` is the stored square grid's, in tokens, and `patch` a token's, in pixels."""
        self.field, self.grid, self.side = field, grid, side
        self._scratch: NDArray[np.uint8] | None = None
        stored_shape: Any = field.shape
        if field.kind == "image":
            self.row_shape: tuple[int, ...] = (grid.h * patch, grid.w * patch, 3)
        elif field.kind == "attention":
            self.row_shape = (grid.tokens, grid.tokens)
        else:
            self.row_shape = (stored_shape[0] - side**2 + grid.tokens, stored_shape[1])

    def decode_into(self, chunk: Chunk, row: NDArray[Any]) -> None:
        """Fill the contiguous `row` of shape `row_shape`, with at most one copy after decoding."""
        field, side, (h, w) = self.field, self.side, self.grid
        if field.shape == self.row_shape:
            decode_chunk(chunk, field.dtype, field.shape, row.view(np.uint8))
        elif field.kind == "image":
            pixels = decode_chunk(chunk, field.dtype, field.shape)
            height, width, _ = pixels.shape
            row[:height, :width] = pixels
            row[height:] = row[:height, width:] = 0
        elif field.kind == "attention":
            square = self._decode_square(chunk).reshape(side, side, side, side)
            row.reshape(h, w, h, w)[:] = square[:h, :w, :h, :w]
        else:
            tokens, prefix = self._decode_square(chunk), len(row) - h * w
            row[:prefix] = tokens[:prefix]
            row[prefix:].reshape(h, w, -1)[:] = tokens[prefix:].reshape(side, side, -1)[:h, :w]

    def _decode_square(self, chunk: Chunk) -> NDArray[Any]:
        """Decode into a reused buffer, which stays in the processor's cache."""
        if self._scratch is None:
            self._scratch = np.empty(get_decoded_size(chunk), np.uint8)
        return decode_chunk(chunk, self.field.dtype, self.field.shape, self._scratch)
