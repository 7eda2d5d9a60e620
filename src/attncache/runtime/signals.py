"""Convert preemption signals and SIGINT into a stop request that a loop polls between steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from attncache.core.errors import Interrupted

PREEMPTION_SIGNALS = ("SIGTERM", "SIGUSR1")

_active_scopes: list[list[int]] = []
"""The received signals of each active `watch_stop_signals`. Nested scopes share one list."""


@contextmanager
def handle_signals(names: Sequence[str], handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in names if is_main_thread and hasattr(signal, name)]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


@contextmanager
def watch_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a `should_stop` predicate. A second SIGINT raises `KeyboardInterrupt`."""
    received = _active_scopes[0] if _active_scopes else []
    launcher_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def record_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    _active_scopes.append(received)
    try:
        with handle_signals((*PREEMPTION_SIGNALS, "SIGINT"), record_signal):
            # SIGUSR1 kills torchrun itself, and its ranks must not continue as orphans.
            yield lambda: bool(received) or launcher_pid not in (None, os.getppid())
    finally:
        _active_scopes.pop()


def request_stop() -> None:
    """Act on the active `watch_stop_signals` as SIGTERM would. Any thread may call this."""
    for received in _active_scopes[:1]:
        if not received:
            received.append(signal.SIGTERM)


def raise_if_stop_requested() -> None:
    """Raise `Interrupted` if a stop is pending. For work that has no state to save."""
    if any(_active_scopes):
        raise Interrupted("Stopped. Repeat the command to resume.")
