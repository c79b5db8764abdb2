"""The ranks of one save, load or export, and how a failure on one becomes the same error on all.

They are those that the model is sharded over, and their partners along the other dimensions of its mesh and along its
pipeline. Those of a model's own session talk through its coordinator. The first rank of each session speaks for it to
the other sessions, through the stores of those dimensions' groups, so nothing is launched on a device.
"""

import json
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from zeroshard._engine import Sharded
from zeroshard._errors import CheckpointError, RankError
from zeroshard._torch_private import root_of, store_of

_POLL_SECS = 0.02

_Report = list[Any]  # the text of a failure or None, and a result


class Team:
    """For the user's thread. Without a sharded model it is one process. Ranks are numbered within the team.

    A *stage* here is a pipeline's: the ranks that hold the same modules. It is known by its first rank, its *leader*.
    """

    def __init__(self, models: Sequence[Sharded], call: str) -> None:
        """Only the ranks of the models' session, until `widen`."""
        engine = models[0].engine if models else None
        self._models, self._call = models, call
        self._session = engine.session if engine else None
        self._timeout = engine.policy.timeout if engine else 0.0
        self._axes: list[dist.ProcessGroup] = []
        self.rank, self._names = (engine.session.rank, [*engine.session.names]) if engine else (0, [0])
        self.leaders = [0] * self.size  # of each rank's stage
        self.sessions = [0] * self.size  # the first rank of each rank's session
        self.own_session = list(range(self.size))  # its ranks, in its own order

    @property
    def size(self) -> int:
        return len(self._names)

    @property
    def leader(self) -> int:
        return self.leaders[self.rank]

    @property
    def leads(self) -> bool:
        return self.rank == self.leader

    @property
    def stages(self) -> list[int]:
        return sorted(set(self.leaders))

    def widen(self, meshes: Sequence[DeviceMesh], folder: Path | None = None) -> "Team":
        """Inside a meeting: take in the other sessions. Stages that each name a folder of their own stay apart."""
        if self._session is None or not (axes := _axes_of(self._models, meshes)):
            return self
        self._axes, own = list(axes), self._session.names
        stage = [group.rank() for group, cuts_tensors in axes.items() if not cuts_tensors]
        found = list(self._across_sessions({str(own[0]): [own, stage, str(folder)]}).values())
        if len(folders := {path for _, _, path in found}) > 1:
            places = {(str(key), path) for _, key, path in found}
            if not len(places) == len(folders) == len({key for key, _ in places}):
                raise CheckpointError(
                    f"All ranks must pass the same folder to {self._call}, or each stage of a pipeline one of its own, "
                    f"but they have {' and '.join(sorted(folders)[:4])}."
                )
            found = [session for session in found if session[1] == stage]
            self._axes = [group for group, cuts_tensors in axes.items() if cuts_tensors]
        self._names = sorted(name for names, _, _ in found for name in names)
        numbers = {name: rank for rank, name in enumerate(self._names)}
        self.leaders, self.sessions, leaders = [0] * self.size, [0] * self.size, dict[str, int]()
        for names, key, _ in sorted(found):
            leader = leaders.setdefault(str(key), numbers[names[0]])
            for name in names:
                self.leaders[numbers[name]], self.sessions[numbers[name]] = leader, numbers[names[0]]
        self.own_session = [numbers[name] for name in own]
        self.rank = self.own_session[self._session.rank]
        return self

    def each(self, action: Callable[[], Any]) -> list[Any]:
        """Run `action` on every rank, and return the results, which JSON must be able to hold."""
        cause: Exception | None = None
        report: _Report = [None, None]
        try:
            report[1] = action()
        except RankError:
            raise
        except CheckpointError as error:
            cause, report = error, [str(error), None]
        except Exception as error:
            where = f" on rank {self._names[self.rank]}" if self.size > 1 else ""
            cause, report = error, [f"{self._call} failed{where} with {type(error).__name__}: {error}", None]
        reports = self._trade(report) if self.size > 1 else [report]
        for failure, _ in reports:
            if failure is not None:
                raise CheckpointError(failure) from cause
        return [result for _, result in reports]

    def first(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0 while the others wait. All get its result."""
        return self.each(action if self.rank == 0 else lambda: None)[0]

    def each_leader(self, action: Callable[[], Any]) -> dict[int, Any]:
        """Run `action` on the first rank of each stage. All get the results."""
        results = self.each(action if self.leads else lambda: None)
        return {leader: results[leader] for leader in self.stages}

    def in_stage(self, results: list[Any]) -> list[Any]:
        """Of a result for each rank, those of this rank's stage."""
        return [result for result, leader in zip(results, self.leaders, strict=True) if leader == self.leader]

    def claim(self, token: str, found: Collection[str], folder: Path) -> None:
        """On rank 0, with the tokens `found` in the folder: refuse to replace what other ranks of the job saved."""
        if self._session is None or self.size == dist.get_world_size():
            return
        store = store_of()
        store.set(f"zeroshard/savers/{token}", json.dumps(self._names))
        for key in (f"zeroshard/savers/{other}" for other in found):
            if store.check([key]) and {*self._names}.isdisjoint(others := json.loads(store.get(key))):
                raise CheckpointError(
                    f"Ranks {self._names[0]} and {others[0]} save different models to {folder}, and one would replace "
                    "the other. Give each a folder of its own. If they are the stages of a pipeline, pass "
                    'mesh=mesh["dp"] to shard(), or make the PipelineStage before save().'
                )

    def _trade(self, report: _Report) -> list[_Report]:
        assert self._session is not None
        reports = self._session.meet(self._call, report, timeout=self._timeout)
        if not self._axes:
            return reports
        by_name = self._across_sessions(dict(zip(map(str, self._session.names), reports, strict=True)))
        return [by_name[str(name)] for name in self._names]

    def _across_sessions(self, known: dict[str, Any]) -> dict[str, Any]:
        """The union of what the sessions know. They form a grid, so it is enough to go along each axis once."""
        assert self._session is not None
        report: _Report | None = None
        if self._session.rank == 0:
            try:
                for group in self._axes:
                    known = {key: value for theirs in self._along(group, known) for key, value in theirs.items()}
                report = [None, known]
            except RankError as error:
                report = [str(error), None]
        failure, union = self._session.meet(self._call, report, timeout=self._timeout * (len(self._axes) + 1))[0]
        if failure is not None:
            raise RankError(failure)
        return dict(union)

    def _along(self, group: dist.ProcessGroup, value: Any) -> list[Any]:
        store, own, deadline = store_of(group), group.rank(), time.monotonic() + self._timeout
        turn, values = store.add(f"zeroshard/team/turns/{own}", 1), []
        store.set(f"zeroshard/team/{turn}/{own}", json.dumps([self._call, value]))
        for rank, name in enumerate(dist.get_process_group_ranks(group)):
            if not self._arrives(store, key := f"zeroshard/team/{turn}/{rank}", deadline):
                raise RankError(
                    f"Rank {name} has not done its part of {self._call} within {self._timeout:.0f} s. All ranks of the "
                    "model's mesh and pipeline must call it, unless shard() was given process_group= in place of a "
                    "slice of that mesh. If it is only slow, raise overlap.sync_timeout_secs."
                )
            call, theirs = json.loads(store.get(key))
            if call != self._call:
                raise RankError(f"Rank {name} is in {call}, but rank {dist.get_rank()} in {self._call}.")
            values.append(theirs)
        store.delete_key(f"zeroshard/team/{turn - 1}/{own}")  # all have read it, or they had not come to this turn
        return values

    def _arrives(self, store: Any, key: str, deadline: float) -> bool:
        """It polls, since a blocking wait would hold the store's one connection against other threads."""
        assert self._session is not None
        start = time.monotonic()
        while not store.check([key]):
            if (failure := self._session.failure) is not None:
                raise RankError(failure)
            if (now := time.monotonic()) > deadline:
                return False
            time.sleep(min((now - start) / 2, _POLL_SECS))
        return True


class BackgroundTeam(Team):
    """Talks only through a store, which any thread may use. Only rank 0 gets the results."""

    def __init__(self, team: Team, token: str) -> None:
        vars(self).update(vars(team), _models=())
        self._token = token
        self._round = 0
        if team._models:
            self._store = store_of(None if team._axes else team._models[0].engine.transfers.group)

    def _trade(self, report: _Report) -> list[_Report]:
        self._round += 1
        prefix = f"zeroshard/save/{self._token}/{self._round}"
        deadline, others = time.monotonic() + self._timeout, range(1, self.size)
        if self.rank:
            self._store.set(f"{prefix}/from/{self.rank}", json.dumps(report))
            return [self._take(f"{prefix}/to/{self.rank}", 0, deadline + self._timeout)]
        reports = [report, *(self._take(f"{prefix}/from/{rank}", rank, deadline) for rank in others)]
        failure = next((failure for failure, _ in reports if failure is not None), None)
        for rank in others:
            self._store.set(f"{prefix}/to/{rank}", json.dumps([failure, None]))
        return reports

    def _take(self, key: str, sender: int, deadline: float) -> _Report:
        if not self._arrives(self._store, key, deadline):
            late = f"Rank {self._names[sender]} has not done its part of {self._call} in time."
            return [f"{late} If the disk is that slow, raise overlap.sync_timeout_secs.", None]
        report: _Report = json.loads(self._store.get(key))
        self._store.delete_key(key)
        return report


def _axes_of(models: Sequence[Sharded], meshes: Sequence[DeviceMesh]) -> dict[dist.ProcessGroup, bool]:
    """The groups that lead to other sessions, and whether DTensors lie across each."""
    across = [group for sharded in models for group in sharded.partners]
    across += [group for mesh in meshes for group in mesh.get_all_groups()]
    beside = [
        group for sharded in models if sharded.mesh is not None for group in root_of(sharded.mesh).get_all_groups()
    ]
    beside += [sharded.pipeline for sharded in models if sharded.pipeline is not None]
    groups: dict[frozenset[int], dist.ProcessGroup] = {}
    for group in (*across, *beside):
        ranks = frozenset(dist.get_process_group_ranks(group))
        if len(ranks) > 1 and len(ranks.intersection(models[0].engine.names)) == 1:
            groups.setdefault(ranks, group)
    return {group: group in across for group in groups.values()}
