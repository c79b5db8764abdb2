"""A thread that runs jobs in turn. Not an executor: those refuse work at exit, when a rank must still serve."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future


class Worker:
    def __init__(self, name: str) -> None:
        self.last: Future[None] | None = None  # once it is done, all are
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], Future[None] | None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"zeroshard-{name}", daemon=True)

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def submit(self, job: Callable[[], None]) -> Future[None]:
        if self._thread.ident is None:
            self._thread.start()
        future = self.last = Future[None]()
        self._jobs.put((job, future))
        return future

    def after_all(self, job: Callable[[], None]) -> None:
        """Run a job that cannot fail, once those given so far are done. Takes no lock, so a finalizer may call it."""
        if self._thread.ident is None:
            job()
        else:
            self._jobs.put((job, None))

    def _work(self) -> None:
        while True:
            job, future = self._jobs.get()
            error = None
            try:
                job()
            except BaseException as raised:
                error = raised
            del job  # its buffers must be free by the time that anyone hears
            if future is not None:
                future.set_result(None) if error is None else future.set_exception(error)
