"""Stop on Ctrl-C, even from within a compilation or a long decomposition."""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console

GRACE = 1.0  # seconds in which a command may tidy up and end by itself
RESUMING = ("compare", "distill", "sweep")


@contextlib.contextmanager
def interruptible(command: str | None, owns_process: bool) -> Iterator[None]:
    """Say what Ctrl-C left. If the process is the command's own, also end it promptly.

    Python raises `KeyboardInterrupt` only once native code returns, and then waits for every
    thread. Output is renamed into place when whole, so ending without either loses none.
    """
    first = threading.Lock()

    def finish() -> None:
        with first:
            message = "Interrupted. Earlier output is whole."
            if command in RESUMING:
                message += " Finished runs are kept: run the same command again to resume."
            try:
                Console(stderr=True).show_cursor()  # which a progress bar hides
                print(message, file=sys.stderr, flush=True)
            finally:
                if owns_process:
                    os._exit(128 + signal.SIGINT)

    if owns_process:
        _watch(finish)
    try:
        yield
    except KeyboardInterrupt:
        finish()
        raise


def _watch(finish: Callable[[], None]) -> None:
    """Call `finish` from another thread, if the main one has not ended soon after Ctrl-C."""
    signals, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    lost, report = threading.Event(), sys.unraisablehook

    def note_lost(unraisable: Any) -> None:
        """Python drops what is raised in JAX's garbage-collection callback, and carries on."""
        if unraisable.exc_type is KeyboardInterrupt:
            lost.set()
        else:
            report(unraisable)

    def watch() -> None:
        while signals.recv(1)[0] != signal.SIGINT:
            pass
        deadline = time.monotonic() + GRACE
        while lost.wait(max(deadline - time.monotonic(), 0)) and time.monotonic() < deadline:
            lost.clear()
            time.sleep(0.01)  # to be out of the hook
            _thread.interrupt_main()
        finish()

    sys.unraisablehook = note_lost
    threading.Thread(target=watch, daemon=True).start()
