"""Time every command and its Python call, on the small and extreme inputs of `cases`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import typer

import attncache
from attncache.cli.printing import print_table
from benchmarks.cases import iter_cases, write_inputs


def run_command(command: str) -> None:
    arguments = [sys.executable, "-m", "attncache", *shlex.split(command)]
    process = subprocess.run(arguments, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command}\n{process.stderr}")


def time_action(action: Callable[[], Any], directory: Path) -> float:
    """Time `action` in `directory`, after evicting its files from the page cache if supported."""
    os.sync()
    for path in directory.rglob("*") if hasattr(os, "posix_fadvise") else ():
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with chdir(directory):
        start = time.perf_counter()
        action()
        return time.perf_counter() - start


def main(out: Path | None = None) -> None:
    for name in attncache.__all__:  # the Python column excludes import time
        getattr(attncache, name)
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        shell, python = Path(scratch, "shell"), Path(scratch, "python")
        write_inputs(shell)
        shutil.copytree(shell, python)
        for name, command, call in iter_cases():
            command_seconds = time_action(partial(run_command, command), shell) if command else None
            seconds[name] = [command_seconds, time_action(call, python) if call else None]
    rows = ([name, *(f"{s:.2f}" if s else "" for s in pair)] for name, pair in seconds.items())
    print_table([["", "command, s", "Python, s"], *rows])
    if out:
        out.write_text(json.dumps(seconds, indent=1))


if __name__ == "__main__":
    typer.run(main)
