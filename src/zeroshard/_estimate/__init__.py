"""What a rank will hold, from the engine's own plan. Nothing is allocated, and no process group is needed."""

from zeroshard._estimate.batches import usual_loss
from zeroshard._estimate.estimating import adapted, estimate
from zeroshard._estimate.estimator import Estimate, Estimator
from zeroshard._estimate.holdings import Probe, transfer_bytes, unit_bytes

__all__ = ["Estimate", "Estimator", "Probe", "adapted", "estimate", "transfer_bytes", "unit_bytes", "usual_loss"]
