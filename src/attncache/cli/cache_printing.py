"""The results of the `cache` commands, as tables."""

from typing import TYPE_CHECKING

from rich.filesize import decimal

from attncache.cli.printing import RANDOM_WEIGHTS_NOTICE, print_table
from attncache.core.formatting import format_count

if TYPE_CHECKING:
    from attncache.cache.info import CacheInfo, FieldInfo
    from attncache.cache.remove import RemovedImages
    from attncache.extract.repair import RepairResult, VerificationResult
    from attncache.reports.targets.score import CacheScore
    from attncache.workflows.plan import CachePlan


def print_plan(plan: "CachePlan") -> None:
    coding = "compact" if plan.compact else "lossless"
    print(
        f"{format_count(plan.images, 'image')} as {coding} {plan.format}: "
        f"{decimal(plan.bytes)}, {plan.files} files\n"
    )
    sizes = {name: field.bytes_per_image for name, field in plan.fields.items()}
    rows = [[name, decimal(size), decimal(size * plan.images)] for name, size in sizes.items()]
    print_table([["field", "per image", "total"], *rows])
    rates = [[name, f"{decimal(rate)}/s"] for name, rate in plan.read_bytes_per_s.items()]
    print()
    print_table([["experiment", f"reads at {plan.images_per_s:g} images/s"], *rates])
    if plan.hours_left:
        hours = plan.hours_left | {"all": sum(plan.hours_left.values())}
        _print_hours("teacher", "left to extract", hours)
    if plan.training_hours:
        _print_hours("experiment", "to train", plan.training_hours)
    if plan.free_bytes is not None:
        status = "It fits" if plan.bytes_left <= plan.free_bytes else "It does NOT fit"
        print(f"\n{status}: {decimal(plan.bytes_left)} to write, {decimal(plan.free_bytes)} free.")


def _print_hours(key_title: str, task: str, hours: dict[str, float]) -> None:
    print()
    rows = [[name, f"{value:.3g}"] for name, value in hours.items()]
    print_table([[key_title, f"hours {task}, on this device"], *rows])


def print_info(info: "CacheInfo") -> None:
    state = "complete"
    if not info.complete:
        state = "INCOMPLETE: wait for any running jobs, or rerun `attncache extract`"
    print(f"{info.path}: {format_count(info.images, 'image')}, {decimal(info.bytes)}, {state}")
    draws = f"{format_count(info.draws, 'region draw')}; " if info.draws else ""
    coding = f"{'compact' if info.compact else 'lossless'} {info.format}"
    sharding = f"up to {format_count(info.shard_size, 'image')} per shard"
    print(f"{coding}, format version {info.version}; grid {info.grid}; {draws}{sharding}\n")
    rows = [["field", "type", "per image", "shards", "size", "weights", "sha256"]]
    notes = []
    for name, field in info.fields.items():
        shards = f"{info.shards - len(field.missing_shards)}/{info.shards}"
        weights = [field.weights or "", (field.weights_sha256 or "")[:12]]
        shape = _format_shape(field)
        rows.append([name, field.dtype, shape, shards, decimal(field.bytes), *weights])
        if missing := field.missing_shards:
            listed = ", ".join(map(str, missing[:12])) + (", …" if len(missing) > 12 else "")
            notes.append(f"{name} lacks {format_count(len(missing), 'shard')}: {listed}")
        if (error := field.error) and not name.startswith("clip"):  # clip is not an input of T
            source = name if field.kind == "attention" else f"{name} with a blur"
            images = format_count(int(error["images"]), "image")
            notes.append(
                f"Rounding moves the target of {source} by {error['mean']:.2%} of refinement's "
                f"effect (at most {error['max']:.2%}, on {images})"
            )
    for name in info.pending:
        notes.append(f"{name} was requested and has no shard. To cancel it, delete its directory.")
    if info.compact and not any(field.error for field in info.fields.values()):
        notes.append(
            "Rounding moves the training target slightly. To measure it, run "
            "`attncache cache verify` with --recompute 8 and --images."
        )
    print_table(rows)
    if notes:
        print("", *sorted(notes, key=lambda note: note.startswith("Rounding")), sep="\n")
    if info.skipped:
        print(f"\nSkipped {format_count(len(info.skipped), 'image')}:")
        for image_id, reason in info.skipped.items():
            print(f"  {image_id}: {reason}")
    if info.removed:
        print(f"\nRemoved {format_count(len(info.removed), 'image')}, which --json lists.")
    if info.random_weights:
        print(f"\n{RANDOM_WEIGHTS_NOTICE}")


def _format_shape(field: "FieldInfo") -> str:
    """Format the shape of `field` as in `H x W x 3`, naming each variable-length axis."""
    names = iter(["regions"] if field.kind == "regions" else ["H", "W"])
    return " x ".join(str(length or next(names, "*")) for length in field.shape)


def print_verification(result: "VerificationResult") -> None:
    status = format_count(len(result.damage), "corrupt or missing file")
    shards = format_count(result.shards, "shard")
    print(f"{result.path}: {shards}, {decimal(result.bytes)}, {status}")
    if result.damage:
        print_table([["file", "problem"], *([d.file, d.problem] for d in result.damage)])
        if all(item.repairable for item in result.damage):
            print("Run `attncache cache repair`.")
    if result.recomputed:
        print("\nThe maximum differences from recomputed values:")
        rows = [["field", "images", "relative error", "target error", ""]]
        for name, check in result.recomputed.items():
            target = "" if check.target_error is None else f"{check.target_error:.2%}"
            state = "ok" if check.ok else "DIFFERS: delete its directory and extract it again"
            rows.append([name, str(check.images), f"{check.error:.2%}", target, state])
        print_table(rows)


def print_repair(repair: "RepairResult") -> None:
    print(f"{repair.path}: repaired {format_count(len(repair.repaired), 'file')}")
    if repair.dropped:
        print(f"Dropped {format_count(len(repair.dropped), 'image')}, from {repair.dropped[0]} on.")
    if repair.repaired:
        print_table([["file", "problem"], *([d.file, d.problem] for d in repair.repaired)])


def print_removed_images(result: "RemovedImages") -> None:
    removed = format_count(len(result.removed), "image")
    print(f"{result.path}: removed {removed}, leaving {result.images:,}.")
    print("Their values stay in the shards. `attncache cache convert` makes a copy without them.")


def print_score(score: "CacheScore") -> None:
    left_out = f"; {score.left_out} more had no classes to separate" if score.left_out else ""
    print(f"{score.benchmark} {score.split}: {format_count(score.images, 'image')}{left_out}\n")
    baseline, *candidates = score.rows
    rows = [["source", "w", "AUC", "gain (95%)", ""]]
    rows.append([baseline.source, "", f"{baseline.auc:.2f}", "", ""])
    for row in sorted(candidates, key=lambda row: (row.weight, -row.auc)):
        gain = f"{row.gain:+.2f}" + ("" if row.ci95 is None else f" ± {row.ci95:.2f}")
        noise = "within noise" if row.ci95 is None or abs(row.gain) <= row.ci95 else ""
        rows.append([row.source, f"{row.weight:g}", f"{row.auc:.2f}", gain, noise])
    print_table(rows)
    if pooled := [(row, row.pooled) for row in score.rows if row.pooled]:
        rows = [["source", "w", "mIoU", "gain (95%)"]]
        for row, metrics in sorted(pooled, key=lambda pair: (pair[0].weight, -pair[1].miou)):
            gain = f"{metrics.gain:+.2f} ({metrics.low:+.2f} to {metrics.high:+.2f})"
            rows.append([row.source, f"{row.weight:g}", f"{metrics.miou:.2f}", gain])
        print("\nThe dense target, as each source pools it:")
        print_table(rows)
    if score.random_weights:
        print(f"\n{RANDOM_WEIGHTS_NOTICE}")
