"""Stop on Ctrl-C, even from within a compilation or a long decomposition."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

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

    def explain() -> None:
        if first.acquire(blocking=False):
            resume = " Finished runs are kept: run the same command again to resume."
            message = "Interrupted. Earlier output is whole." + resume * (command in RESUMING)
            print(message, file=sys.stderr, flush=True)

    def watch(signals: socket.socket, _kept_open: socket.socket) -> None:
        while signals.recv(1)[0] != signal.SIGINT:
            pass
        time.sleep(GRACE)
        try:
            Console(stderr=True).show_cursor()  # which a progress bar hides
            explain()
        finally:
            os._exit(128 + signal.SIGINT)

    if owns_process and threading.current_thread() is threading.main_thread():
        ends = socket.socketpair()
        ends[1].setblocking(False)
        signal.set_wakeup_fd(ends[1].fileno())
        threading.Thread(target=watch, args=ends, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        explain()
        raise
