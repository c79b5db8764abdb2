"""Sparing device memory: the activations of the blocks, and `memory_budget`, which chooses all such settings."""

from zeroshard._budget.manager import MemoryManager

__all__ = ["MemoryManager"]
