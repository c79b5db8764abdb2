"""Sharded models as stages of `torch.distributed.pipelining`, which knows only DDP and FSDP.

A few of PyTorch's methods are wrapped. For a module that is not sharded they do what they did.

stage module  The module that one `PipelineStage` runs. "Stage" alone is ZeRO's, as everywhere else.
split         A backward pass in two parts, for the inputs and later for the weights, as zero-bubble schedules make.
"""

from zeroshard._pipelines.watching import watch_pipelines

__all__ = ["watch_pipelines"]
