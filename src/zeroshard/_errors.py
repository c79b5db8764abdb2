"""The errors that zeroshard raises. Each message names the cause and, where there is one, the remedy."""


class ZeroShardError(RuntimeError):
    """The base of every error of this library."""


class ConfigError(ZeroShardError, ValueError):
    """A bad setting or config file, or a model and optimizer that cannot be sharded as asked."""


class UnsupportedError(ZeroShardError):
    """An operation on sharded state that would not give the unsharded result, and so is refused."""


class RankError(ZeroShardError):
    """Another rank died, failed, is late, or made a call that does not fit this rank's."""


class CheckpointError(ZeroShardError):
    """A checkpoint or weights file that cannot be written, or cannot be trusted."""


class StorageError(ZeroShardError):
    """An offload file that cannot be made, written or read."""
