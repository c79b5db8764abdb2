"""`FullyShardedDataParallel`: stage 3. Inner wrappers name the units, and the outermost one shards the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import ConfigError, UnsupportedError
from zeroshard.fairscale._wrapper import Wrapper, refusal


class FullyShardedDataParallel(Wrapper):
    """Shards parameters, gradients and optimizer state. Make the optimizer afterwards, from `parameters()`.

    No wrapper knows that it is the outermost until the model runs, so sharding waits for the first forward pass.
    `process_group_reduce_scatter`, `disable_reshard_on_root`, `flatten_parameters`, `bucket_cap_mb`, `verbose`,
    `gradient_predivide_factor` and `allow_reset_parameters` tune FairScale's own machinery, and are not needed here.
    """

    def __init__(
        self,
        module: nn.Module,
        process_group: dist.ProcessGroup | None = None,
        process_group_reduce_scatter: Any = None,
        reshard_after_forward: bool = True,
        disable_reshard_on_root: bool = True,
        mixed_precision: bool = False,
        fp32_reduce_scatter: bool = False,
        flatten_parameters: bool = True,
        move_params_to_cpu: bool = False,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        move_grads_to_cpu: bool | None = None,
        bucket_cap_mb: int = 25,
        compute_device: torch.device | None = None,
        no_broadcast_optim_state: bool | None = False,
        state_dict_device: torch.device | None = None,
        clear_autocast_cache: bool = False,
        force_input_to_fp32: bool = False,
        verbose: bool = False,
        cpu_offload: bool = False,
        state_dict_on_rank_0_only: bool = False,
        gradient_predivide_factor: float | None = None,
        allow_reset_parameters: bool = False,
    ) -> None:
        super().__init__(module)
        if no_broadcast_optim_state:
            raise refusal("no_broadcast_optim_state", True, "ranks cannot keep experts of their own.")
        if force_input_to_fp32:
            raise refusal("force_input_to_fp32", True, "cast the inputs in the module's forward.")
        if buffer_dtype and any(b.is_floating_point() and b.dtype != buffer_dtype for b in module.buffers()):
            raise refusal("buffer_dtype", buffer_dtype, "buffers are never cast. Convert them yourself.")
        if compute_dtype and not mixed_precision and any(p.dtype != compute_dtype for p in module.parameters()):
            raise refusal("compute_dtype", compute_dtype, "pass mixed_precision=True too, or convert the module.")
        half = (compute_dtype or torch.float16) if mixed_precision and compute_dtype != torch.float32 else None
        offload = move_params_to_cpu or cpu_offload
        # By FairScale's names, for the error about wrappers that disagree.
        self._options: dict[str, Any] = {
            "process_group": None if process_group is dist.group.WORLD else process_group,
            "reshard_after_forward": reshard_after_forward,
            "move_params_to_cpu": offload,
            "move_grads_to_cpu": offload if move_grads_to_cpu is None else move_grads_to_cpu,
        }
        self._precision: dict[str, Any] = (
            {"compute_dtype": half, "fp32_reduce_scatter": fp32_reduce_scatter} if half else {}
        )
        self._compute_device = compute_device
        self._state_dict_device = state_dict_device
        self._state_dict_on_rank_0_only = state_dict_on_rank_0_only
        self._clear_autocast_cache = clear_autocast_cache
        self._sharded = False
        self._outer: list[FullyShardedDataParallel] = []  # in a list, or it would be registered as a child
        for inner in self._inner():
            inner._outer = [self]
        self._guards = [p.register_hook(_refuse_bypass) for p in module.parameters() if p.requires_grad]
        self.register_load_state_dict_pre_hook(_add_prefix)  # type: ignore[no-untyped-call]

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self._options["process_group"] or dist.group.WORLD

    @property
    def rank(self) -> int:
        return dist.get_rank(self.process_group) if dist.is_initialized() else 0

    @property
    def world_size(self) -> int:
        return dist.get_world_size(self.process_group) if dist.is_initialized() else 1

    def shard(self, optimizer: Optimizer | Sequence[Optimizer] | None = None, **arguments: Any) -> None:
        """Shard now and not at the first forward pass, with further arguments of `zeroshard.shard`. Not FairScale's."""
        if self._outer:
            return self._outer[0].shard(optimizer, **arguments)
        inner, options, precision = self._inner(), self._options, self._precision
        for wrapper in inner:
            for name, value in {**wrapper._options, **wrapper._precision}.items():
                if value != (outermost := {**options, **precision}.get(name)):
                    raise ConfigError(
                        f"The wrapper of a {type(wrapper.module).__name__} has {name}={value!r} and the outermost "
                        f"has {outermost!r}. A model has one value: pass the same to every FullyShardedDataParallel."
                    )
        half = precision.get("compute_dtype")
        config = zeroshard.Config(
            stage=3,
            precision=half,
            reduce_dtype=None if precision.get("fp32_reduce_scatter") else half,
            reshard_after_forward=options["reshard_after_forward"],
            memory={
                "parameter_offloading": options["move_params_to_cpu"],
                "optimizer_offloading": options["move_grads_to_cpu"],
            },
        )
        ours = {
            "config": config,
            "units": [wrapper.module for wrapper in inner],
            "keep_fp32": [wrapper.module for wrapper in inner if half and not wrapper._precision],
            "device": self._compute_device,
            "process_group": options["process_group"],
            "optimizer_scope": "element",  # FairScale cuts through tensors too
        }
        for wrapper in (self, *inner):
            for guard in wrapper._guards:
                guard.remove()
        with torch.inference_mode(False):
            zeroshard.shard(self.module, optimizer, **{**ours, **arguments})
        for wrapper in (self, *inner):
            wrapper._sharded, wrapper._guards = True, []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._sharded:
            self.shard()
        result = self.module(*args, **kwargs)
        if self._clear_autocast_cache:
            torch.clear_autocast_cache()
        return result

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients are still reduced inside, so that accumulating them takes no more memory."""
        if not self._sharded:
            self.shard()
        with (self._outer[0] if self._outer else self).module.no_sync():  # type: ignore[operator]
            yield

    @contextmanager
    def summon_full_params(self, recurse: bool = True, volatile: bool = False) -> Iterator[None]:
        """`zeroshard.gathered`: inner wrappers' parameters are whole too, and edits are always kept."""
        with zeroshard.gathered(self.module):
            yield

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Whole tensors under the keys of the unwrapped model, on the CPU unless `state_dict_device` is given."""
        if self._outer:
            return self.module.state_dict(*args, **kwargs)
        if self._state_dict_on_rank_0_only and self.rank:
            return {}
        state = self.module.state_dict(*args, **kwargs)
        if (device := self._state_dict_device) is not None:
            state.update({key: value.to(device) for key, value in state.items() if isinstance(value, Tensor)})
        return state

    def gather_full_optim_state_dict(self, optim: Optimizer, **ignored: Any) -> dict[str, Any] | None:
        """The state dict of an unsharded optimizer on rank 0, and None on the others."""
        return None if self.rank else optim.state_dict()

    def get_shard_from_optim_state_dict(self, full_optim_state_dict: dict[str, Any]) -> dict[str, Any]:
        """The argument, since `optimizer.load_state_dict` takes the whole state and keeps this rank's part."""
        return full_optim_state_dict

    def local_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "local_state_dict(), load_local_state_dict() and local_metadata_dict() use FairScale's own layout of "
            "shards. Use zeroshard.save(path, model, optimizer) and zeroshard.load(), which also keep to shards."
        )

    load_local_state_dict = local_metadata_dict = local_state_dict

    def _inner(self) -> "list[FullyShardedDataParallel]":
        return [module for module in self.module.modules() if isinstance(module, FullyShardedDataParallel)]


def _add_prefix(wrapper: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Put back the level that `state_dict` leaves out."""
    own = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({f"{prefix}module.{key.removeprefix(prefix)}": value for key, value in own.items()})


def _refuse_bypass(gradient: Tensor) -> NoReturn:
    raise UnsupportedError(
        "The model ran without going through FullyShardedDataParallel's forward, so it is not sharded and its "
        "gradients would not be averaged. Call `model.shard()` on the outermost wrapper first."
    )
