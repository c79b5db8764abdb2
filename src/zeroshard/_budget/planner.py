"""The fastest choice that fits. Pure functions of byte counts: no tensors, no ranks and no clock."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]

_MARGIN = 1.03  # on what was measured, since no two steps are quite alike. State and buffers are counted exactly
# A nominal device. These only rank the choices, so it is their ratios that matter.
_FLOPS, _DEVICE_BANDWIDTH, _COPY_BANDWIDTH, _LINK_BANDWIDTH = 3e14, 2e12, 2.5e10, 1e11
_TRANSFER_SECS, _LEAST_BLOCK_SECS, _VISIT_SECS = 2e-5, 1e-4, 4e-4  # what launches take, however small
_TRAFFIC = 6  # the bytes that a block's forward reads and writes, for each that it saves
_EXPOSED = 0.1  # the share of an overlapped transfer that still shows


class Choice(NamedTuple):
    """Each field stands for a setting."""

    rung: int  # of a ladder of offloaded shares of the state, from none to all
    recomputed: int  # blocks
    offloaded: int  # blocks
    kept: int  # units
    prefetch: int
    pending: int


@dataclass(frozen=True)
class Rung:
    """What some offloaded shares mean for one rank's device. Arrays have an entry for each unit."""

    resident: float  # the state
    stepping: float  # what the optimizer's step needs on top
    fetched: Numbers  # from the host, for each gather
    returned: float  # to the host, in each backward pass
    visiting: Numbers  # to the device, for each step


@dataclass(frozen=True, eq=False)
class Footprint:
    """What is known before any batch. Arrays have an entry for each unit."""

    rung: Callable[[int], Rung]
    gathered: Numbers  # the whole unit, or 0 where it needs no gather
    reduced: Numbers  # its buffer for a reduction, or 0 if it is frozen
    sent: Numbers  # the share of either that crosses the link
    small: NDArray[np.bool_]  # whether it is prefetched beside a sizeable one
    in_flight: float  # the most that earlier reductions may hold
    frugal: Choice
    fastest: Choice  # equal to `frugal` in what the user has set


@dataclass(frozen=True)
class Profile:
    """What was measured under the frugal choice, less the state.

    Arrays have an entry for each place: before the first block, each block, and after the last.
    """

    forward: Numbers  # the peak while forward is there
    backward: Numbers  # and while backward is, once all later places have let go of their activations
    outer: Numbers  # saved even with recomputation
    inner: Numbers  # saved only without it
    operations: Numbers  # of a block's forward
    at_rest: float = 0.0  # when a forward pass begins
    in_step: float = 0.0
    passes: float = 1.0  # in a step
    jumbled: float = 0.0  # 1 if the blocks do not run once each, in their order

    @classmethod
    def blank(cls, blocks: int, taken: float = 0.0) -> "Profile":
        """For a device on which `taken` bytes are not the model's."""
        forward, backward = np.full((2, blocks + 2), float(taken))
        outer, inner, operations = np.zeros((3, blocks + 2))
        return cls(forward, backward, outer, inner, operations, at_rest=taken, in_step=taken)

    def merged(self, other: "Profile") -> "Profile":
        return Profile(*(np.maximum(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)))

    def grown(self, factor: float = 1.0, by: float = 0.0) -> "Profile":
        """For a batch `factor` times as large, with `by` bytes more on the device that are not the model's."""
        peaks: dict[str, Any] = {
            name: np.maximum(getattr(self, name) - self.at_rest, 0) * factor + self.at_rest + by
            for name in ("forward", "backward")
        }
        saved: dict[str, Any] = {"outer": self.outer * factor, "inner": self.inner * factor}
        return replace(self, **peaks, **saved, at_rest=self.at_rest + by, in_step=self.in_step + by)


def peak(footprint: Footprint, profile: Profile, choice: Choice) -> float:
    """An upper bound on the bytes of the device: what was measured, and all that the choice holds beyond that."""
    rung, frugal = footprint.rung(choice.rung), footprint.frugal
    more = held(profile, choice) - held(profile, frugal)
    earlier = more.sum() if profile.jumbled else np.cumsum(more) - more
    unrecomputed = _inner(profile, choice)
    passing = max((profile.forward + earlier + unrecomputed).max(), (profile.backward + earlier).max())
    passing += 2 * (unrecomputed * _leaving(profile, choice)).max()  # two segments are on their way at a time
    passing += _buffers(footprint, choice.kept, choice.prefetch, choice.pending)
    passing -= _buffers(footprint, frugal.kept, frugal.prefetch, frugal.pending)
    stepping = profile.in_step + rung.stepping + footprint.gathered[_kept(footprint, choice.kept)].sum()
    return rung.resident + float(max(passing, stepping))


def held(profile: Profile, choice: Choice) -> Numbers:
    """The activations that each place leaves on the device until backward."""
    return (profile.outer + _inner(profile, choice)) * ~_leaving(profile, choice)


@functools.lru_cache(maxsize=256)
def _buffers(footprint: Footprint, kept: int, prefetch: int, pending: int) -> float:
    """Kept and prefetched units, and reductions in flight: all but the one gather and the one reduction in use."""
    stays = _kept(footprint, kept)
    small, sizeable = (footprint.gathered[~stays & (footprint.small == small)] for small in (True, False))
    ahead = _largest(sizeable, prefetch) + _largest(small, 4 * prefetch)
    in_flight = min(_largest(footprint.reduced, pending - 1), footprint.in_flight)
    return float(footprint.gathered[stays].sum() + ahead + in_flight)


def cost(footprint: Footprint, profile: Profile, choice: Choice) -> float:
    """For ranking. What a launch costs beside a byte differs from one machine to the next, so both extremes count."""
    return _seconds(footprint, profile, choice, launches=True) * _seconds(footprint, profile, choice, launches=False)


def _seconds(footprint: Footprint, profile: Profile, choice: Choice, *, launches: bool) -> float:
    """A step on the nominal device."""
    rung, kept, places = footprint.rung(choice.rung), _kept(footprint, choice.kept), np.arange(len(profile.outer))

    def moved(nbytes: Numbers, bandwidth: float, least: float = _TRANSFER_SECS) -> Numbers:
        return nbytes / bandwidth + least * launches * (nbytes > 0)

    traffic = _TRAFFIC * (profile.outer + profile.inner) / _DEVICE_BANDWIDTH
    compute = np.maximum(np.maximum(profile.operations / _FLOPS, traffic), _LEAST_BLOCK_SECS * launches + 1e-12)
    copies = moved((profile.outer + _inner(profile, choice)) * _leaving(profile, choice), _COPY_BANDWIDTH)
    forward = compute.sum() + (np.maximum(copies - compute, 0) + _EXPOSED * copies).sum()
    backward = forward + compute.sum() + compute[(places > 0) & (places <= choice.recomputed)].sum()
    gathers = moved(footprint.gathered * footprint.sent, _LINK_BANDWIDTH) + rung.fetched / _COPY_BANDWIDTH
    each_pass, each_step = gathers[~kept].sum(), gathers[kept & (footprint.reduced > 0)].sum()
    reductions = moved(footprint.reduced * footprint.sent, _LINK_BANDWIDTH).sum() + rung.returned / _COPY_BANDWIDTH
    exposed = _EXPOSED * 0.95 ** (max(choice.prefetch - 1, 0) + (choice.pending > 1))

    def beside(compute: float, gathers: float, reductions: float) -> float:
        compute, moving = (compute, gathers + reductions) if choice.prefetch else (compute + gathers, reductions)
        return max(compute, moving) + min(compute, moving) * exposed

    passes = beside(forward, each_pass + each_step / profile.passes, 0) + beside(backward, each_pass, reductions)
    passes += gathers[0] * ~kept[0]  # nothing runs beside the first gather
    return float(profile.passes * passes + moved(rung.visiting, _COPY_BANDWIDTH, _VISIT_SECS).sum())


def allowed(footprint: Footprint, profile: Profile, budget: float) -> Callable[[Choice], bool]:
    """Tells whether a choice fits with the margin, or else needs no more than the frugal one."""
    least = peak(footprint, profile, footprint.frugal)
    in_use = float(footprint.gathered.max() + footprint.reduced.max())  # these buffers are measured, but never vary

    @functools.cache
    def fits(choice: Choice) -> bool:
        need, exact = peak(footprint, profile, choice), footprint.rung(choice.rung).resident + in_use
        exact += _buffers(footprint, choice.kept, choice.prefetch, choice.pending)
        return need + (_MARGIN - 1) * max(need - exact, 0) <= budget or need <= least

    return fits


def fastest(footprint: Footprint, profile: Profile, budget: float) -> Choice:
    """The frugal choice if no other fits.

    Each count buys time at about a fixed price in bytes, so the best choice spends on them in some order, each as far
    as it goes. All orders are tried.
    """
    frugal, best = footprint.frugal, footprint.fastest
    fits = allowed(footprint, profile, budget)
    # Copying all that a block saves takes longer than recomputing it, so only the inputs of recomputed blocks leave.
    tied = frugal.offloaded != best.offloaded and frugal.recomputed != best.recomputed

    def moved(choice: Choice, name: str, value: int) -> Choice:
        choice = choice._replace(**{name: value})
        return choice._replace(offloaded=min(choice.offloaded, choice.recomputed)) if tied else choice

    @functools.cache
    def spend(choice: Choice, name: str) -> Choice:
        good, bad = getattr(choice, name), getattr(best, name)
        if fits(whole_way := moved(choice, name, bad)):
            return whole_way
        while abs(bad - good) > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if fits(moved(choice, name, middle)) else (good, middle)
        return moved(choice, name, good)

    found = {frugal}
    for prefetch, pending in itertools.product(
        range(frugal.prefetch, best.prefetch + 1), {frugal.pending, best.pending}
    ):
        for order in itertools.permutations(("rung", "kept", "recomputed", "offloaded")):
            found.add(functools.reduce(spend, order, frugal._replace(prefetch=prefetch, pending=pending)))
    candidates = sorted(choice for choice in found if fits(choice))
    return min(candidates, key=lambda choice: cost(footprint, profile, choice))


def most_frugal_of(choices: list[Choice]) -> Choice:
    rung, recomputed, offloaded, kept, prefetch, pending = zip(*choices, strict=True)
    return Choice(max(rung), max(recomputed), max(offloaded), min(kept), min(prefetch), min(pending))


def _inner(profile: Profile, choice: Choice) -> Numbers:
    return profile.inner * (np.arange(len(profile.inner)) > choice.recomputed)


def _leaving(profile: Profile, choice: Choice) -> NDArray[np.bool_]:
    return np.arange(len(profile.outer)) <= last_leaving(choice.offloaded, len(profile.outer) - 2)


def last_leaving(offloaded: int, blocks: int) -> int:
    """The last place whose activations are offloaded. Backward needs the last block's at once, so those stay."""
    return min(offloaded, blocks - 1) if offloaded else -1


def _kept(footprint: Footprint, count: int) -> NDArray[np.bool_]:
    return np.arange(len(footprint.gathered)) >= len(footprint.gathered) - count


def _largest(sizes: Numbers, count: int) -> float:
    return float(np.sort(sizes)[::-1][:count].sum())
