"""From `zero_grad()` until backward, a gradient shard needs no memory, and activations can have it.

A rank that has not cleared its gradients yet may still read the others' shards. So each rank reports that it has,
without waiting, and the shards go once all have.

That needs a caching allocator. On a CPU, faulting the pages in again would cost up to a tenth of a step.
"""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine


class Vacancy:
    def __init__(self, engine: "Engine") -> None:
        self.due = False  # an optimizer has stepped since the last forward pass
        self._engine = engine
        self._turn = 0  # how often gradients have been settled: equal on all ranks
        self._lock = threading.Lock()

    def settling(self) -> None:
        """New gradients are about to be set, of which earlier reports say nothing."""
        with self._lock:
            self._turn += 1

    def report(self) -> None:
        """At the start of a forward pass that is due. Stage 1's gradients stay whole, as DDP's do."""
        engine, self.due = self._engine, False
        if engine.config.stage == 1 or engine.optimizer_place.offloaded or engine.transport.pool.retains:
            return
        for unit in engine.units:
            unit.gradient.notice()
        if not any(unit.gradient.present or unit.gradient.unsettled for unit in engine.units):
            engine.coordinator.report_cleared(engine.number, self._turn)

    def all_cleared(self, turn: int) -> None:
        with self._lock:
            for unit in self._engine.units if turn == self._turn else ():
                unit.gradient.vacate()
