"""What is trained, on how many ranks, and over which link."""

from dataclasses import dataclass

from benchmarks.models import DistilGPT2, Synthetic


@dataclass(frozen=True)
class Workload:
    model: Synthetic | DistilGPT2
    ranks: int = 2
    sequences: int = 1
    length: int = 128
    passes: int = 1
    """Backward passes per optimizer step."""
    learning_rate: float = 1e-4
    real_text: bool = False
    """Bytes of Python's own documentation. Otherwise tokens are drawn from Zipf's law."""
    link_mbit: int | None = None
    """Put the two ranks in network namespaces, joined by a link of this rate."""
    device: str = "cpu"
    backend: str = "gloo"

    def __str__(self) -> str:
        link = f"; {self.link_mbit} Mbit/s link" if self.link_mbit else ""
        passes = f"; {self.passes} passes per step" if self.passes > 1 else ""
        tokens = self.sequences * self.length
        return f"{self.model}; ranks: {self.ranks} ({self.device}, {self.backend}); {tokens} tokens each{passes}{link}"


CORE_MODEL = Synthetic(width=768, depth=8, vocabulary=8192)  # 70M parameters
BASE_MODEL = Synthetic(width=512, depth=3, vocabulary=2048)  # 11.8M
TENFOLD_MODEL = Synthetic(width=512, depth=37, vocabulary=2048)  # 119M
