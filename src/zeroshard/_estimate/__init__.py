"""What a rank will hold, from the engine's own plan. Nothing is allocated, and no process group is needed."""

from zeroshard._estimate.estimating import estimate
from zeroshard._estimate.estimator import Estimate
from zeroshard._estimate.holdings import Probe, transfer_bytes, unit_bytes

__all__ = ["Estimate", "Probe", "estimate", "transfer_bytes", "unit_bytes"]
