"""One budget for several trained models on a device. Pure functions of byte counts, as the planner's are.

Each is measured while all are frugal. What the budget leaves above the highest of those peaks is split among them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zeroshard._budget.planner import Footprint, Profile, peak


class Claim(NamedTuple):
    least: float  # the device's peak under the frugal choice
    more: float  # what the fastest choice adds


def levelled(footprint: Footprint, profile: Profile) -> Profile:
    """Another model's peak may come at any place. With the same peak at all, a choice pays for all that it holds."""
    top = peak(footprint, profile, footprint.frugal) - footprint.rung(footprint.frugal.rung).resident
    return replace(profile, forward=np.full_like(profile.forward, top), backward=np.full_like(profile.backward, top))


def claim_of(footprint: Footprint, profile: Profile) -> Claim:
    level = levelled(footprint, profile)
    least, most = (peak(footprint, level, choice) for choice in (footprint.frugal, footprint.fastest))
    return Claim(least, max(most - least, 1))


def share_of(budget: int, own: Claim, others: Sequence[Claim]) -> float:
    """The peak that a model may plan for, with its levelled profile."""
    spare = max(budget - max(claim.least for claim in (own, *others)), 0)
    return own.least + spare * own.more / sum(claim.more for claim in (own, *others))
