"""Threads for work on the host."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor


@contextlib.contextmanager
def threads(count: int, initializer: Callable[[], object] | None = None) -> Iterator[Executor]:
    """A pool that drops its queue on a failure, and on Ctrl-C does not wait for running work."""
    pool = ThreadPoolExecutor(count, "tcrjax", initializer)
    try:
        yield pool
    except BaseException as error:
        pool.shutdown(wait=not isinstance(error, KeyboardInterrupt), cancel_futures=True)
        raise
    pool.shutdown()
