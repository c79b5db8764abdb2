"""Hugging Face transformers: loading a model that is too big for one rank, and a Trainer that shards."""

from zeroshard.hf._pretrained import from_pretrained
from zeroshard.hf._trainer import Trainer

__all__ = ["Trainer", "from_pretrained"]
