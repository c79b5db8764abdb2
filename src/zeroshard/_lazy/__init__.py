"""Models that never lie whole in memory: building one, and filling its shards from stored weights.

lazy tensor  A stored tensor that has a shape, and is read by indexing: `lazy[a:b]` for rows, `lazy[...]` for all.
source       A mapping from the names in a model's `state_dict()` to lazy tensors.
"""

from zeroshard._lazy.building import drop_placeholders, is_lazy, lazy_init
from zeroshard._lazy.loading import Loader
from zeroshard._lazy.sources import Weights

__all__ = ["Loader", "Weights", "drop_placeholders", "is_lazy", "lazy_init"]
