"""Read and write the MATLAB files of the authors' SegFix code, openseg.pytorch."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat, savemat

from attncache.core.errors import AttncacheError
from attncache.methods.segfix.ground_truth import DEGREES_PER_STEP, SegFixGroundTruth
from attncache.methods.segfix.offsets import OFFSET_VECTORS, Offsets

_CODES = np.argsort(3 * OFFSET_VECTORS[:, 0] + OFFSET_VECTORS[:, 1]).astype(np.uint8)
"""Maps 3·dy + dx + 4 to the offset code of (dy, dx)."""


def read_offsets(path: Path) -> Offsets:
    try:
        vectors = loadmat(path, variable_names=["mat"])["mat"]
        valid = vectors.shape[2:] == (2,) and np.isin(vectors, (-1, 0, 1)).all()
    except Exception:  # SciPy's reader raises many types on corrupt input
        valid = False
    if not valid:
        raise AttncacheError(
            f"{path} is not a SegFix offset file. Expected a variable `mat` of H×W×2 unscaled "
            "steps, each −1, 0 or 1."
        )
    vectors = vectors.astype(np.int8)
    return _CODES.take(3 * vectors[..., 0] + vectors[..., 1] + 4)


def encode_offsets_mat(offsets: Offsets) -> bytes:
    return _encode_mat(mat=OFFSET_VECTORS.take(offsets, 0))


def encode_ground_truth_mat(target: SegFixGroundTruth) -> bytes:
    return _encode_mat(dir_deg=target.angle, depth=target.depth, deg_reduce=DEGREES_PER_STEP)


def _encode_mat(**variables: Any) -> bytes:
    file = io.BytesIO()
    savemat(file, variables, do_compression=True)
    return file.getvalue()
