"""Master weights, and edits that the user made to their rounded copies."""

import torch
from torch import Tensor


def keep_edits(exact: Tensor, seen: Tensor) -> Tensor:
    """Overwrite `exact` where `seen`, which was rounded from it, has been changed since."""
    seen = seen.to(exact.device)
    if exact.dtype == seen.dtype:
        return exact.copy_(seen)
    return torch.where(exact.to(seen.dtype) == seen, exact, seen, out=exact)
