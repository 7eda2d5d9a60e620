"""The GPU tests, the main commands, the stock pipeline and a profile, offline and time-limited.

Each stage is a process with a timeout. A stage that fails or times out keeps the results that it
has written, and the later stages still run. This module imports no torch.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

import typer
from typer import Option

RESULTS_FILE, LOG_FILE, PROFILE_FILE = "results.json", "log.txt", "profile.txt"
TIMEOUT_SECONDS = 470
RESERVED_SECONDS = {"tests": 80, "quick": 95, "fast": 95, "live": 35, "teachers": 75, "profile": 45}
"""The stages in order, each with the part of `TIMEOUT_SECONDS` that earlier ones cannot use."""
GRACE_SECONDS = 4
"""Between SIGINT, on which a stage prints its traceback or test failures, and SIGKILL."""
TEACHERS = ("dino", "crops", "sam", "ijepa", "sd")
"""Those that have a stock implementation."""
REPOSITORY = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class StageOptions:
    """The arguments of a stage's process, which receives them as JSON."""

    stage: str
    output_directory: str
    scratch_directory: str
    image_directory: str | None
    image_count: int
    teachers: list[str]
    overrides: list[str]
    tiny: bool


def update_results(output_directory: Path, section: str, values: dict[str, Any]) -> None:
    """Merge `values` into one section of the results file, atomically."""
    path = output_directory / RESULTS_FILE
    results = json.loads(path.read_text()) if path.exists() else {}
    results[section] = results.get(section, {}) | values
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(results, indent=1))
    temporary_path.replace(path)


def get_stage_timeout(later_stages: list[str], remaining: float, total: float) -> float:
    """The `remaining` seconds of `total`, less what `later_stages` have reserved."""
    reserved = sum(RESERVED_SECONDS[stage] for stage in later_stages)
    return max(0, remaining - reserved * total / TIMEOUT_SECONDS - GRACE_SECONDS)


def run_with_timeout(
    command: list[str], timeout: float, log_path: Path, environment: dict[str, str]
) -> str:
    """Run `command` and end all its descendants. Returns `passed`, `failed` or `timeout`."""
    with log_path.open("a") as log:
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=REPOSITORY,
            env=os.environ | environment,
            process_group=0,
            stdin=subprocess.DEVNULL,
        )
    try:
        return "failed" if process.wait(timeout) else "passed"
    except subprocess.TimeoutExpired:
        return "timeout"
    finally:
        for signal_number, seconds in ((signal.SIGINT, GRACE_SECONDS - 1), (signal.SIGKILL, 1)):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal_number)
                process.wait(seconds)


def run_stage(options: StageOptions, timeout: float) -> str:
    """Run one stage, and return its status."""
    output_directory, scratch = Path(options.output_directory), Path(options.scratch_directory)
    log_path = output_directory / LOG_FILE
    # An empty ATTNCACHE_HOME keeps the timings of random weights out of the user's estimates.
    environment = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "ATTNCACHE_HOME": str(scratch)}
    if options.stage != "tests":
        command = [sys.executable, "-m", "benchmarks.gpu_stages", json.dumps(asdict(options))]
        return run_with_timeout(command, timeout, log_path, environment)

    report_path = scratch / "junit.xml"
    command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "-v", "--tb=short"]
    command += ["-n", "logical", "--maxprocesses=12", "--dist=worksteal", "--durations=5"]
    command += [f"--junitxml={report_path}"]
    environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    status = run_with_timeout(command, timeout, log_path, environment)
    with suppress(FileNotFoundError, ElementTree.ParseError):
        suite = ElementTree.parse(report_path).getroot()[0]
        counts = {key: int(suite.get(key, 0)) for key in ("tests", "failures", "errors", "skipped")}
        update_results(output_directory, "tests", counts)
        if status == "passed" and counts["skipped"] and not options.tiny:
            return "skipped"
    return status


def main(
    out: Annotated[Path, Option(help=f"Gets {RESULTS_FILE}, {LOG_FILE} and {PROFILE_FILE}.")],
    images: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="Default: bundled images in COCO's sizes."),
    ] = None,
    stage: Annotated[list[str] | None, Option(help=f"Of {', '.join(RESERVED_SECONDS)}.")] = None,
    teacher: Annotated[list[str] | None, Option(help=f"Of {', '.join(TEACHERS)}.")] = None,
    overrides: Annotated[list[str] | None, Option("--set", help="For every recipe.")] = None,
    image_count: Annotated[int, Option(min=16, help="The maximum to extract.")] = 512,
    timeout: Annotated[float, Option(min=1, help="Seconds for all stages.")] = TIMEOUT_SECONDS,
    tiny: Annotated[bool, Option("--tiny", help="Tiny models, which need no GPU.")] = False,
) -> None:
    """Check and time the product on a GPU. The exit status is 1 unless every stage passes."""
    deadline = time.monotonic() + timeout
    for option, values, choices in (
        ("--stage", stage, RESERVED_SECONDS),
        ("--teacher", teacher, TEACHERS),
    ):
        if unknown := [value for value in values or () if value not in choices]:
            message = f"got {unknown[0]!r}, expected one of {', '.join(choices)}"
            raise typer.BadParameter(message, param_hint=option)
    stages = [name for name in RESERVED_SECONDS if not stage or name in stage]
    out.mkdir(parents=True, exist_ok=True)
    for name in (RESULTS_FILE, LOG_FILE, PROFILE_FILE):
        (out / name).unlink(missing_ok=True)

    statuses = []
    for index, name in enumerate(stages):
        start = time.monotonic()
        stage_timeout = get_stage_timeout(stages[index + 1 :], deadline - start, timeout)
        update_results(out, name, {"status": "running", "timeout": round(stage_timeout)})
        with (out / LOG_FILE).open("a") as log:
            print(f"\n==== stage {name}, timeout {stage_timeout:.0f} s ====", file=log)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch_directory:
            options = StageOptions(
                stage=name,
                output_directory=str(out.resolve()),
                scratch_directory=scratch_directory,
                image_directory=images and str(images.resolve()),
                image_count=image_count,
                teachers=teacher or list(TEACHERS),
                overrides=overrides or [],
                tiny=tiny,
            )
            statuses.append(run_stage(options, stage_timeout))
        seconds = round(time.monotonic() - start, 1)
        update_results(out, name, {"status": statuses[-1], "seconds": seconds})
        print(f"{name}: {statuses[-1]} after {seconds} s", flush=True)
    print(f"The results are in {out / RESULTS_FILE}, and the stages' output in {out / LOG_FILE}.")
    raise typer.Exit(0 if set(statuses) == {"passed"} else 1)


if __name__ == "__main__":
    typer.run(main)
