"""Between training steps: generating with the weights kept gathered, handing them on, and making room for others."""

from zeroshard._handoff.generation import wrap_generate
from zeroshard._handoff.sleeping import sleep, wake
from zeroshard._handoff.streaming import stream_weights

__all__ = ["sleep", "stream_weights", "wake", "wrap_generate"]
