"""`attncache export`: write a run's blended student in the format of another library."""

import io
import json
import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.core.io.files import check_output_directory
from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.paths import is_dir, is_file
from attncache.core.io.weight_files import (
    OPEN_CLIP_CONFIG,
    redact_source,
    resolve_sibling_file,
    wrap_weight_errors,
)
from attncache.models.checkpoint_conversion import convert_to_eva
from attncache.models.text import TOKENIZER_FILE, read_text_tower
from attncache.runs.load import TrainedStudent, load_student
from attncache.runs.model_card import CARD_FILE, render_model_card
from attncache.runs.records import EXPORT_FILE, ExportRecord, read_export
from attncache.runs.run_directory import STUDENT_TASK
from attncache.runs.serialization import open_saved_model

MODEL_FILES = {
    "open-clip": "open_clip_model.safetensors",
    "eva": "eva_clip.pt",
    "onnx": "model.onnx",
}
MAX_ONNX_BYTES = 2 * 10**9
"""The size limit of a protobuf file."""

Files = dict[str, bytes]


@dataclass(frozen=True)
class Export:
    """The result of `export_run`."""

    folder: str
    file: str
    to: str
    blend: float
    random_weights: bool


def export_run(
    run: str | Path,
    to: str,
    out: str | Path | None = None,
    *,
    blend: float | None = None,
    original: str | Path | None = None,
    grid: tuple[int, int] | None = None,
) -> Export:
    """Write a run's blended student, with its record and a model card.

    Args:
        run: A finished run, or one of a run's checkpoints.
        to: `open-clip` or `eva` for a whole CLIP, or `onnx` for the dense encoder.
        out: The output directory; by default `to` in the run. A different export is never replaced.
        blend: As for `load_student`.
        original: The path of the original weights, if they have moved.
        grid: For `onnx`, the rows and columns of patches in an input; by default `view.grid` each.
    """
    run, to = Path(run).expanduser(), to.lower().replace("_", "-")
    _check_options(to, grid)
    default_directory = run / to if is_dir(run) else Path(f"{run.with_suffix('')}-{to}")
    directory = Path(out).expanduser() if out else default_directory
    check_output_directory(directory, EXPORT_FILE, "export")
    saved = open_saved_model(run, STUDENT_TASK)
    student = load_student(run, blend=blend, original=original)
    info = student.info
    if info.mpvit and to != "onnx":
        raise AttncacheError(
            f"--to {to} needs a CLIP, but {run} is an MPViT. Use --to onnx, or load {saved.file} "
            "directly with `load_student` or timm (see docs/mpvit.md)."
        )

    if to == "onnx":
        grid = grid or (info.view.grid, info.view.grid)
    redacted = info.student.model_copy(update={"weights": redact_source(info.student.weights)})
    record = ExportRecord(
        **dict(info) | {"kind": "export", "student": redacted},
        to=to,
        file=MODEL_FILES[to],
        weights_sha256=student.weights_sha256,
        grid=grid,
    )
    existing = read_export(directory)
    if existing and not existing.is_same_export(record):
        raise AttncacheError(f"{directory} contains another export. Choose another --out.")

    files = {} if existing else {EXPORT_FILE: record.model_dump_json(indent=1).encode()}
    if grid:
        files |= _export_onnx(student, Grid(*grid))
    else:
        files |= _export_eva(student) if to == "eva" else _export_open_clip(student)
    files[CARD_FILE] = render_model_card(record, saved, student.patch).encode()
    outputs = OutputDirectory(directory)
    outputs.check_can_overwrite(n for n in files if _has_changed(directory / n, files[n]))
    for name, content in files.items():
        outputs.write_file(name, content)
    assert info.blend is not None
    return Export(str(directory), str(directory / record.file), to, info.blend, info.random_weights)


def _check_options(to: str, grid: tuple[int, int] | None) -> None:
    if to not in MODEL_FILES:
        raise AttncacheError(f"Invalid --to {to!r}: expected one of {', '.join(MODEL_FILES)}.")
    if grid and to != "onnx":
        raise AttncacheError(f"--grid applies only to --to onnx, got --to {to}. Omit --grid.")
    if grid and not all(2 <= side <= 128 for side in grid):
        raise AttncacheError(f"Invalid --grid {grid}: expected 2 to 128 rows and columns.")
    if to == "onnx" and not find_spec("onnxscript"):
        raise AttncacheError("ONNX export needs an extra: pip install 'attncache[onnx]'.")


def _has_changed(path: Path, content: bytes) -> bool:
    return not is_file(path) or path.read_bytes() != content


def _export_open_clip(student: TrainedStudent) -> Files:
    text, trunk = read_text_tower(student.get_text_config()), student.trunk
    vision: dict[str, Any] = {
        "image_size": trunk.patch_embed.img_size[0],
        "timm_model_name": student.config.model.partition(".")[0],
        "timm_model_pretrained": False,
        "timm_pool": trunk.global_pool,
        "timm_proj": None if student.config.projection else "none",
    }
    if student.config.options:
        vision["timm_model_kwargs"] = student.config.options
    model: dict[str, Any] = {
        "embed_dim": text.width,
        "vision_cfg": vision,
        "text_cfg": text.config,
        "quick_gelu": text.quick_gelu,
        "custom_text": True,
    }
    preprocess: dict[str, Any] = {"mean": student.info.mean, "std": student.info.std}
    if "logit_bias" in text.state:
        model["init_logit_bias"] = text.state["logit_bias"].item()

    files = {}
    if not text.causal:  # SigLIP, whose tokenizer open_clip reads from the export directory
        model["text_cfg"] = text.config | {"hf_tokenizer_name": "."}
        preprocess["resize_mode"] = "squash"
        with wrap_weight_errors(text.source, "student"):
            for file in (TOKENIZER_FILE, "tokenizer_config.json"):
                files[file] = resolve_sibling_file(text.source, file).read_bytes()
    state = {f"visual.trunk.{name}": value for name, value in trunk.state_dict().items()}
    settings = {"model_cfg": model, "preprocess_cfg": preprocess}
    weights = save({name: value.contiguous() for name, value in (state | text.state).items()})
    files[MODEL_FILES["open-clip"]] = weights
    return files | {OPEN_CLIP_CONFIG: json.dumps(settings, indent=1).encode()}


def _export_eva(student: TrainedStudent) -> Files:
    state = student.trunk.state_dict()
    if not {"blocks.0.attn.q_proj.weight", "blocks.0.attn.norm.weight"} <= state.keys():
        name = student.config.model
        raise AttncacheError(f"--to eva needs an EVA02-CLIP, got {name}. Use --to open-clip.")
    file = io.BytesIO()
    torch.save(convert_to_eva(state) | read_text_tower(student.get_text_config()).state, file)
    return {MODEL_FILES["eva"]: file.getvalue()}


class _DenseEncoder(nn.Module):
    def __init__(self, student: TrainedStudent) -> None:
        super().__init__()
        self.student = student

    def forward(self, pixels: Tensor) -> Tensor:
        return self.student(pixels).dense


def _export_onnx(student: TrainedStudent, grid: Grid) -> Files:
    if sum(tensor.nbytes for tensor in student.state_dict().values()) > MAX_ONNX_BYTES:
        raise AttncacheError("The student exceeds ONNX's 2 GB file limit. Use --to open-clip.")
    for library in ("onnxscript", "onnx_ir", "torch.onnx"):  # silence constant-folding warnings
        logging.getLogger(library).setLevel(logging.ERROR)
    width, height = grid.get_pixel_size(student.patch)
    program = torch.onnx.export(
        _DenseEncoder(student).eval(),
        (torch.zeros(2, 3, height, width),),  # a batch of 1 would be specialised
        input_names=["pixels"],
        output_names=["dense"],
        dynamic_shapes=[{0: torch.export.Dim("batch", max=2**16)}],
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with this machine's paths
    return {MODEL_FILES["onnx"]: program.model_proto.SerializeToString()}
