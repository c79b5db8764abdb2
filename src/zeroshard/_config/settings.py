"""The settings, their checks, and what the offload switches add up to."""

import contextlib
import enum
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_serializer,
    model_validator,
)

from zeroshard._config.loading import ConfigSource, Explanation, Schema, judge, load
from zeroshard._config.messages import MAX_FAULTS, plain, show, unknown_key
from zeroshard._config.translation import Form, merged, to
from zeroshard._errors import ConfigError


class ZeroStage(enum.IntEnum):
    """What is split across ranks. `1`, `2`, `3` and names such as `"Stage2"` are accepted for it."""

    STAGE1 = 1
    """The optimizer's state."""
    STAGE2 = 2
    """The optimizer's state and the gradients."""
    STAGE3 = 3
    """The optimizer's state, the gradients and the parameters."""

    @classmethod
    def _missing_(cls, value: object) -> "ZeroStage":
        if isinstance(value, str) and (match := re.fullmatch(r"(?:stage[ _]?)?([123])", value.strip().lower())):
            return cls(int(match[1]))
        raise ConfigError(f"stage: should be 1, 2 or 3; got {show(value)}.")


def _not_bool(value: object) -> object:
    # Python counts True as 1, which would let a switch pass for a number.
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_DTYPE_NAMES = {
    "float64": "fp64",
    "double": "fp64",
    "float32": "fp32",
    "float": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
}


def _dtype_name(value: object) -> object:
    """Our short name for a torch dtype or for torch's name of one. Anything else is left to be refused."""
    if not isinstance(value, str) and type(value).__module__ != "torch":
        return value
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


def _named(value: Any) -> Any:
    """A mapping as a dict that can be passed as keywords, so that a key such as `1` is refused as any unknown one."""
    return {str(name): item for name, item in value.items()} if isinstance(value, Mapping) else value


def _switch_or_share(value: object, convert: ValidatorFunctionWrapHandler) -> object:
    with contextlib.suppress(ValidationError):
        if 0 <= (share := convert(value)) <= 1:
            return bool(share) if share in (0, 1) else share
    raise ValueError("should be true, false, or a share between 0 and 1")


def _budget(value: object) -> object:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            text = value.strip() if isinstance(value, str) else str(int(value))
            # Pydantic would read the start of "20,5GB" or "20GB each", and take "20G" for decimal.
            valid = re.fullmatch(r"\d+|\d*\.?\d+ ?([kmgt]i?)?b", text, re.IGNORECASE)
            if valid and (nbytes := int(TypeAdapter(ByteSize).validate_python(text))) >= 1:
                return nbytes
    raise ValueError('should be a number of bytes, a size such as "20GiB" or "500MB", or "auto"')


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Share = Annotated[bool | float, WrapValidator(_switch_or_share)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]


class Settings(BaseModel):
    """A frozen record whose every way of being built reports its faults as one `ConfigError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    _prefix: ClassVar[str] = ""
    """What stands before a field's name in a message: the section, and a dot."""

    def __init__(self, /, **fields: Any) -> None:
        known = type(self).model_fields
        # A null is the same as an absent key. Under an unknown key it stays, to be refused.
        given = {name: _named(value) for name, value in fields.items() if value is not None or name not in known}
        with self._reporting():
            super().__init__(**given)

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        with cls._reporting():
            return super().model_validate(_named(obj), **options)

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        with cls._reporting():
            return super().model_validate_json(json_data, **options)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some fields changed, and checked. A section given as a dict merges into that section."""
        return self.model_validate(merged(self.model_dump(exclude_unset=True), update or {}))

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle of an earlier release lacks the fields that have been added since."""
        fields = type(self).model_fields
        defaults = {name: field.get_default(call_default_factory=True) for name, field in fields.items()}
        super().__setstate__({**state, "__dict__": defaults | state["__dict__"]})

    @classmethod
    @contextlib.contextmanager
    def _reporting(cls) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            raise ConfigError("\n".join(cls._describe(fault) for fault in error.errors()[:MAX_FAULTS])) from None

    @classmethod
    def _describe(cls, fault: Mapping[str, Any]) -> str:
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, ConfigError):
            return str(cause)
        key = (cls._prefix + ".".join(map(str, fault["loc"]))).rstrip(".") or "config"
        if fault["type"] == "extra_forbidden":
            return f"{plain(key[:200])}: {unknown_key(key, setting_names())}"
        reason = fault["msg"].removeprefix("Input ").removeprefix("Value error, ")
        return f"{key}: {reason}; got {show(fault['input'])}."


class OverlapConfig(Settings):
    """How communication runs alongside computation."""

    _prefix = "overlap."

    enabled: bool = Field(
        default=True, description="Reduce during backward and gather ahead of use. False: every transfer is waited for."
    )
    max_pending_syncs: Count = Field(default=4, description="Most reductions in flight; backward waits beyond it.")
    sync_timeout_secs: Annotated[Number, Field(gt=0, le=10**7)] = Field(
        default=600.0, description="Longest wait for a live rank. A dead one is noticed in seconds."
    )
    detect_unused_parameters: bool = Field(
        default=True,
        description="False makes it an error if ranks use different parameters, or use them in different orders, or if "
        "one rank reads them alone. It saves no messages.",
    )


class MemoryOptimizationConfig(Settings):
    """Where state rests, and how memory is spared."""

    _prefix = "memory."

    cpu_offloading: bool | None = Field(
        default=None,
        description="The default for parameter_offloading and optimizer_offloading, where the stage allows.",
    )
    parameter_offloading: Share | None = Field(
        default=None, description="Parameter shards rest off the device: all, or this share of them. Needs stage 3."
    )
    optimizer_offloading: Share | None = Field(
        default=None,
        description="Optimizer state, master weights and gradient shards rest off the device: all, or this share.",
    )
    step_on_device: bool | None = Field(
        default=None, description="Offloaded optimizer state visits the device for each step. Unset: the host steps it."
    )
    activation_offloading: Share | None = Field(
        default=None,
        description="What the blocks save for backward waits in host memory: of all blocks, or of this share of them.",
    )
    gradient_compression: bool | None = Field(default=None, description="Gradients cross the network quantised.")
    memory_defragmentation: bool | None = Field(
        default=None,
        description="Long-lived state is packed, transfer buffers are reused and freed memory goes back. Unset: on. "
        "True also sets glibc's malloc thresholds for the whole process.",
    )
    lazy_parameter_init: bool | None = Field(
        default=None,
        description="Parameters come to life one unit at a time, straight into shards. Unset: on for a lazily built "
        "model.",
    )
    offload_dir: Path | None = Field(
        default=None,
        description="Offload to files here, not to host memory. Alone, it offloads all that the stage allows.",
    )
    compression_bits: int = Field(default=8, description="Bits per element under gradient_compression: 8 or 16.")

    @field_validator("compression_bits")
    @classmethod
    def _width(cls, value: int) -> int:
        if value not in (8, 16):
            raise ValueError("should be 8 or 16")
        return value

    @field_validator("offload_dir", mode="before")
    @classmethod
    def _directory(cls, value: object) -> object:
        path = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(path, str) or not path.strip() or "\0" in path:
            raise ValueError("should be the path of a directory")
        return os.path.expanduser(path)

    def _offloads(self, switch: float | None) -> float:
        """The share that one of the two offload switches stands for, before the stage has its say."""
        if switch is not None:
            return switch
        if self.cpu_offloading is not None:
            return self.cpu_offloading
        return self.offload_dir is not None and not (self.parameter_offloading or self.optimizer_offloading)

    @model_validator(mode="after")
    def _directory_is_used(self) -> Self:
        used = self._offloads(self.parameter_offloading) or self._offloads(self.optimizer_offloading)
        if self.offload_dir is not None and not used:
            raise ConfigError(
                "memory.offload_dir: is set, but offloading is switched off. Remove it, or switch on "
                "memory.optimizer_offloading or memory.parameter_offloading."
            )
        return self


class GradScalerConfig(Settings):
    """Loss scaling for fp16. An unset field has the default of `torch.amp.GradScaler`."""

    _prefix = "grad_scaler."

    init_scale: Annotated[Number, Field(gt=0)] | None = Field(
        default=None, description="The first loss scale. Unset: 65536."
    )
    growth_factor: Annotated[Number, Field(gt=1)] | None = Field(
        default=None, description="Multiplies the scale after growth_interval steps with no overflow. Unset: 2."
    )
    backoff_factor: Annotated[Number, Field(gt=0, lt=1)] | None = Field(
        default=None, description="Multiplies the scale after an overflow. Unset: 0.5."
    )
    growth_interval: Count | None = Field(
        default=None, description="Steps with no overflow before the scale grows. Unset: 2000."
    )
    enabled: bool | None = Field(default=None, description="False: the scaler scales nothing. Unset: true.")


class Config(Settings):
    """Every setting of `shard`. A section may be given as a dict."""

    memory_budget: Annotated[int | Literal["auto"], BeforeValidator(_budget)] | None = Field(
        default=None,
        description='The device memory of each rank: bytes, a size such as "20GiB", or "auto" for what is free. The '
        "settings that trade memory for speed are then chosen to fit, unless they are given.",
    )
    stage: ZeroStage = Field(
        default=ZeroStage.STAGE2,
        description="What is split across ranks: optimizer state (1), gradients too (2), parameters too (3).",
    )
    precision: Annotated[Literal["bf16", "fp16"] | None, BeforeValidator(_dtype_name)] = Field(
        default=None, description="Compute in this dtype, with fp32 master weights. Unset leaves dtypes alone."
    )
    reduce_dtype: Annotated[Literal["fp32", "fp64", "bf16", "fp16"] | None, BeforeValidator(_dtype_name)] = Field(
        default=None, description="The dtype in which gradients are summed. Unset: fp32, or the parameter's if wider."
    )
    reshard_after_forward: bool = Field(
        default=True, description="False: stage 3 keeps a unit gathered from forward to backward."
    )
    kept_units: CountOrZero | None = Field(
        default=None, description="So many units stay gathered at stage 3, counted from the model's end. Unset: none."
    )
    prefetch_units: CountOrZero | None = Field(
        default=None, description="Stage 3 gathers so many units ahead of their use. Unset: 1."
    )
    gather_for_generation: bool = Field(
        default=True, description="Stage 3 keeps the weights gathered during generate(), where they fit."
    )
    transport: Literal["auto", "shared_memory", "network"] = Field(
        default="auto",
        description="How shards travel: shared_memory (CPU ranks of one host) or network (torch.distributed).",
    )
    shard_size: Count | None = Field(
        default=None, description="Shard within groups of this many ranks, replicate across groups. Unset: all ranks."
    )
    activation_checkpointing: bool | int = Field(
        default=False, description="Recompute the activations of every unit (true), or of every n-th, in backward."
    )
    recomputed_blocks: CountOrZero | None = Field(
        default=None, description="Recompute the activations of the first n blocks, in place of every n-th."
    )
    overlap: OverlapConfig = Field(default_factory=OverlapConfig, description="Communication beside computation.")
    memory: MemoryOptimizationConfig = Field(
        default_factory=MemoryOptimizationConfig, description="Offload, compression and lazy initialisation."
    )
    grad_scaler: GradScalerConfig = Field(default_factory=GradScalerConfig, description="Loss scaling for fp16.")

    if TYPE_CHECKING:
        # Fields take more than they hold, such as `stage=3` or a dict for a section.
        def __init__(self, /, **fields: Any) -> None: ...

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Config":
        """Read a JSON, YAML or TOML file of these settings, or in DeepSpeed's, Accelerate's or FairScale's form."""
        return resolve(path, {})

    @field_validator("stage", mode="before")
    @classmethod
    def _stage(cls, value: Any) -> ZeroStage:
        return ZeroStage(_not_bool(value))  # type: ignore[arg-type]

    @field_validator("activation_checkpointing", mode="wrap")
    @classmethod
    def _switch_or_interval(cls, value: object, convert: ValidatorFunctionWrapHandler) -> object:
        with contextlib.suppress(ValidationError):
            if (result := convert(value)) is False or result >= 1:
                return result
        raise ValueError("should be true, false, or n >= 1 to recompute every n-th unit")

    @model_serializer(mode="wrap")
    def _without_what_the_budget_chooses(self, dump: SerializerFunctionWrapHandler) -> Any:
        """A default that was written out would be read back as the user's choice, which a budget must keep."""
        fields = dump(self)
        if self.memory_budget is not None:
            for name in ("stage", "reshard_after_forward", "activation_checkpointing"):
                if name not in self.model_fields_set:
                    fields.pop(name, None)
            if "max_pending_syncs" not in self.overlap.model_fields_set:
                fields.get("overlap", {}).pop("max_pending_syncs", None)
        return fields

    @model_validator(mode="after")
    def _says_each_thing_once(self) -> Self:
        if self.activation_checkpointing and self.recomputed_blocks is not None:
            raise ConfigError("recomputed_blocks: is set beside activation_checkpointing. Remove one of them.")
        if not self.reshard_after_forward and self.kept_units is not None:
            raise ConfigError("kept_units: is set, but reshard_after_forward=False keeps all. Remove one of them.")
        return self

    @model_validator(mode="after")
    def _fits_the_stage(self) -> Self:
        if self.memory_budget is not None and "stage" not in self.model_fields_set:
            return self  # the budget will choose one that fits
        if self.memory.parameter_offloading and self.stage < ZeroStage.STAGE3:
            raise ConfigError(
                f"memory.parameter_offloading: needs stage=3, as stage {self.stage} keeps parameters whole on the "
                "device. Raise the stage, or use memory.optimizer_offloading."
            )
        if self.memory.offload_dir is not None and not (offloads_parameters(self) or offloads_optimizer(self)):
            raise ConfigError(
                f"memory.offload_dir: is set, but stage {self.stage} can offload only the optimizer, and that is "
                "switched off. Remove it, or switch on memory.optimizer_offloading."
            )
        return self


SECTIONS: dict[str, type[Settings]] = {
    "overlap": OverlapConfig,
    "memory": MemoryOptimizationConfig,
    "grad_scaler": GradScalerConfig,
}


def setting_names() -> list[str]:
    """The dotted name of every field and section."""
    nested = [f"{section}.{name}" for section, model in SECTIONS.items() for name in model.model_fields]
    return [*nested, *Config.model_fields]


def _check(name: str, value: Any) -> Any:
    section, _, leaf = name.rpartition(".")
    return SECTIONS.get(section, Config)(**{leaf: value}).model_dump(mode="json")[leaf]


OWN_FORM = Form("zeroshard", {name: to(name) for name in setting_names() if name not in SECTIONS})
_SCHEMA = Schema(OWN_FORM, _check, Config.model_validate)


def resolve(config: Config | ConfigSource | None, settings: Mapping[str, Any]) -> Config:
    """`config` with `settings` laid over its fields. A section given as a dict merges into that section."""
    if config is None or isinstance(config, Config):
        return (config or Config()).model_copy(update=settings)
    return load(_SCHEMA, config, settings)


def explain(source: ConfigSource) -> Explanation[Config]:
    """A verdict for each key. A file that cannot be parsed, or whose settings contradict, is a `ConfigError`."""
    return judge(_SCHEMA, source)


def parameter_share(config: Config) -> float:
    """The share of the parameter shards that rests off the device."""
    return float(config.stage == ZeroStage.STAGE3 and config.memory._offloads(config.memory.parameter_offloading))


def optimizer_share(config: Config) -> float:
    """The share of optimizer state, master weights and gradient shards that rests off the device."""
    return float(config.memory._offloads(config.memory.optimizer_offloading))


def offloads_parameters(config: Config) -> bool:
    """Whether any parameter shards rest off the device."""
    return parameter_share(config) > 0


def offloads_optimizer(config: Config) -> bool:
    """Whether any optimizer state, master weights and gradient shards rest off the device."""
    return optimizer_share(config) > 0
