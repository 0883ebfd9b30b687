"""Long work on the host: its threads, and its reports of progress."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

# Called with what is being done, the steps finished and the steps in all.
Progress = Callable[[str, int, int], None]


def quiet(doing: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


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
