"""The `attncache` command."""

import errno
import logging
import sys
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from attncache.cli import ablate, demo, export, extract, focus, prime, segfix, train
from attncache.cli import cache as cache_commands
from attncache.cli import eval as eval_commands
from attncache.core.errors import AttncacheError, Interrupted
from attncache.runtime.huge_pages import enable_huge_pages
from attncache.runtime.signals import PREEMPTION_SIGNALS, handle_signals

SECTIONS = {
    "Start here": ("demo",),
    "Extract and train": ("extract", "cache", "train"),
    "Use a model": ("segment", "eval", "export"),
    "Compare teachers": ("ablate", "report"),
    "Other methods": ("segfix", "prime", "focus"),
}


class SectionedCommandGroup(TyperGroup):
    """A group whose help lists the commands under the headings of `SECTIONS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        limit = formatter.width - width - 6
        for title, names in SECTIONS.items():
            rows = [(n.ljust(width), self.commands[n].get_short_help_str(limit)) for n in names]
            with formatter.section(title):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=SectionedCommandGroup,
    epilog="`attncache COMMAND --help` shows a command's options and an example.",
    help="Extract DeCLIP+'s teachers once, then train from the cache alone.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(demo.app)
app.add_typer(extract.app)
app.add_typer(train.app)
app.add_typer(cache_commands.app, name="cache")
app.add_typer(eval_commands.app)
app.add_typer(ablate.app)
app.add_typer(export.app)
app.add_typer(segfix.app, name="segfix")
app.add_typer(prime.app, name="prime")
app.add_typer(focus.app, name="focus")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"attncache {metadata.version('attncache')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def _exit_on_signal(signal_number: int, frame: object) -> None:
    """Exit with the preemption status. Outside the training loop there is no state to save."""
    print("Stopped. Rerun the command to resume.", file=sys.stderr)
    sys.exit(Interrupted.STATUS)


def main() -> None:
    """Run the command line. A user error prints one message and exits with status 1."""
    enable_huge_pages()
    logger = logging.getLogger("attncache")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    is_resumable = not {"train", "ablate"}.isdisjoint(sys.argv[1:3])
    try:
        with handle_signals(PREEMPTION_SIGNALS if is_resumable else (), _exit_on_signal):
            app(prog_name="attncache")
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        sys.exit(interruption.STATUS)
    except AttncacheError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = ". Free disk space, and rerun the command." if is_disk_full else ""
        sys.exit(f"Error: {error}{advice}")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, since torch is not imported here
            raise
        sys.exit("Error: the GPU ran out of memory. Lower the batch size, or load fewer models.")
