"""A thread that runs jobs in turn. Not an executor: those refuse work at exit, when a rank must still serve."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

# Waits, with a deadline, until `ready(seconds)` is true; that may block for those seconds. The text says for what.
Watch = Callable[[Callable[[float], bool], str], None]


def finish(future: Future[None], watch: Watch, what: str) -> None:
    """Wait for a job, and raise its error."""

    def ready(seconds: float) -> bool:
        with suppress(TimeoutError):
            future.exception(seconds)
        return future.done()

    if not future.done():
        watch(ready, what)
    future.result()


class Worker:
    def __init__(self, name: str, on_error: Callable[[BaseException], BaseException] = lambda error: error) -> None:
        """`on_error` is told at once of a job's error, and returns what its future is to raise."""
        self._on_error = on_error
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Future[None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"zeroshard-{name}", daemon=True)

    def submit(self, job: Callable[[], object]) -> Future[None]:
        if self._thread.ident is None:
            self._thread.start()
        future: Future[None] = Future()
        self._jobs.put((job, future))
        return future

    def close(self, seconds: float) -> None:
        """Let it finish its jobs: a thread that is inside PyTorch when Python ends aborts the process."""
        if self._thread.is_alive():
            self._jobs.put(None)
            self._thread.join(seconds)

    def _work(self) -> None:
        while entry := self._jobs.get():
            (job, future), error = entry, None
            try:
                job()
            except BaseException as raised:
                error = self._on_error(raised)
            del job, entry  # its buffers must be free by the time that anyone hears
            future.set_result(None) if error is None else future.set_exception(error)
