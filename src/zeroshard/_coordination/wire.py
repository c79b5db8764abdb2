"""Point-to-point transfers of host memory, over a gloo group that the user's program cannot see or destroy."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

# gloo closes a connection for good when a wait times out. The arbiter keeps the time instead.
_NEVER = timedelta(days=30)


class Wire:
    def __init__(self, store: Any, rank: int, size: int, blame: Callable[[], AbstractContextManager[None]]):
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, _NEVER) if size > 1 else None
        self._blame = blame
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def start(
        self, tag: int, sends: Iterable[tuple[int, Tensor]] = (), receives: Iterable[tuple[int, Tensor]] = ()
    ) -> list[Any]:
        """Start the transfers, given as (peer, tensor). They go on without this thread. Empty tensors are skipped."""
        with self._blame():
            works = [self._group.recv([tensor], peer, tag) for peer, tensor in receives if tensor.numel()]
            return works + [self._group.send([tensor], peer, tag) for peer, tensor in sends if tensor.numel()]

    def finish(self, works: list[Any]) -> None:
        """Wait for started transfers, and let go of their tensors."""
        with self._blame():
            while works:
                works.pop().wait()

    def behind(self, job: Callable[[], None]) -> Future[None]:
        """Run `job` on a background thread, after those given earlier. gloo cannot be asked whether it is done."""
        if self._worker is None:
            # Not an executor: those refuse work once the interpreter exits, when a rank must still serve.
            self._worker = threading.Thread(target=self._work, name="zeroshard-wire", daemon=True)
            self._worker.start()
        future: Future[None] = Future()
        self._jobs.put((job, future))
        return future

    def _work(self) -> None:
        while True:
            job, future = self._jobs.get()
            try:
                job()
            except BaseException as error:
                future.set_exception(error)
            else:
                del job  # its buffers must be free by the time that anyone hears
                future.set_result(None)
