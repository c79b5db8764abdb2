"""Point-to-point transfers of host memory, over a gloo group that the user's program cannot see or destroy."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from zeroshard._coordination.worker import Worker
from zeroshard._torch_private import gloo_beside

# gloo closes a connection for good when a wait times out. The arbiter keeps the time instead.
_NEVER = timedelta(days=30)


class Wire:
    def __init__(self, beside: dist.ProcessGroup, store: Any, blame: Callable[[], AbstractContextManager[None]]):
        self._group: Any = gloo_beside(beside, store, _NEVER) if beside.size() > 1 else None
        self._blame = blame
        self._worker = Worker("wire")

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
        return self._worker.submit(job)
