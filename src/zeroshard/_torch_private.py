"""Every use of a private PyTorch interface, each with its reason. `tests/test_torch_private.py` pins what they do."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch._functorch.pyfunctorch
import torch.distributed as dist
import torch.utils._foreach_utils
import torch.utils._pytree
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Walking nested arguments has no public form that knows the containers which libraries register.
tree_map_only: Any = torch.utils._pytree.tree_map_only

# Assigned to `__torch_function__`, it keeps a tensor subclass from spreading to the results of its operations.
no_torch_function: Any = torch._C._disabled_torch_function_impl

# The norms of many tensors in one call. The public `get_total_norm` gives only the norm of them all.
foreach_norm: Any = torch._foreach_norm


def label(phase: str, subject: str) -> AbstractContextManager[Any]:
    """A named range for `torch.profiler`. `record_function` takes two operator calls even when nobody is profiling."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"zeroshard::{phase}({subject})")
    return nullcontext()


# Inside `vmap` or `torch.func.grad` each new tensor is wrapped for the transform. Gathered weights must not be.
outside_transforms: Any = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack


def never_compiled(function: _Function) -> _Function:
    """For hooks that autograd calls for each tensor: `torch.compiler.disable` without the cost of its wrapper."""
    from torch._dynamo.eval_frame import FrameAction, FrameExecStrategy, set_code_exec_strategy  # type: ignore[attr-defined]

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def hollow_tensor(cls: type[Any], like: Tensor, device: torch.device) -> Any:
    """An instance of `cls` with the shape, strides and dtype of `like` and no storage: the documented recipe."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Trade what two tensor objects are, keeping the identity and attributes of each.

    `torch.utils.swap_tensors` does the same, but refuses a tensor with a weak reference (nn.LSTM keeps one to each
    weight) or in a live graph.
    """
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    # The object lists the user's hooks, but it is the contents that call them. Assigning connects the two.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(first, name)) is not None:
            setattr(first, name, hooks)


def count_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true of a subclass, as `nn.Parameter(tensor)` does for a new object."""
    tensor._is_param = True


def has_accumulation_hooks(parameter: Tensor) -> bool:
    """Whether the user registered a hook that expects a whole gradient in `.grad` in the middle of backward."""
    return bool(parameter._post_accumulate_grad_hooks)


def gradient_is_watched(parameter: Tensor) -> bool:
    """Whether the user has asked, by a hook, to see the parameter's gradient during backward."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def in_plain_autograd() -> bool:
    """Whether CPU operators are being recorded for an ordinary backward pass: not cast, transformed or traced."""
    return torch.is_grad_enabled() and not (
        torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def version_of(tensor: Tensor) -> int:
    """The count of in-place writes, by which autograd knows that a saved tensor was overwritten."""
    return tensor._version


def allow_foreach(cls: type[Tensor]) -> None:
    """Let clipping pass all gradients of this class in one call, so that their norms take one exchange."""
    torch.utils._foreach_utils._foreach_supported_types.append(cls)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The tensors that an operator writes to. Only its schema tells."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [value]


def in_backward() -> bool:
    """Whether this thread is inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def will_run(node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward pass reaches `node`; without it an unused parameter would hold up its unit."""
    return bool(torch._C._will_engine_execute_node(node))


def will_reach(node: torch.autograd.graph.Node, *, if_returned: bool) -> bool:
    """As `will_run`, which raises for a parameter whose gradient `autograd.grad` is to return."""
    try:
        return will_run(node)
    except RuntimeError:
        return if_returned


def run_when_ready(node: Any) -> None:
    """Make autograd run `node` as soon as it can, as it does an accumulator. It otherwise goes by order of creation."""
    node._set_sequence_nr(2**63)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the outermost running backward pass has ended, as DDP and FSDP do for the innermost."""

    def queue(*_: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(ended)

    def ended() -> None:
        # Re-entrant checkpointing runs a pass inside a node of another. That node is then still the current one.
        outer = torch._C._current_autograd_node()
        if outer is None:
            callback()
        else:
            _after_node(outer, callback)

    queue()


def _after_node(node: torch.autograd.graph.Node, callback: Callable[[], None]) -> None:
    def once(*_: object) -> None:
        handle.remove()
        after_backward(callback)

    handle = node.register_hook(once)


def saved_tensors_are_hooked(own_pack: object = None) -> bool:
    """Whether saved-tensor hooks are taken (they do not nest, so ours would hide checkpointing's) or forbidden."""
    autograd: Any = torch._C._autograd
    hooks = autograd._top_saved_tensors_default_hooks(True)
    return (hooks is not None and hooks[0] is not own_pack) or not autograd._saved_tensors_hooks_is_enabled()


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has issued, by "group/backend". Safe from any thread."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    counts = {}
    for group in groups:
        for device in group._device_types:
            with suppress(RuntimeError):  # some backends, such as MPI, keep no count
                backend = group._get_backend(device)
                counts[f"{group.group_name}/{backend.name()}"] = backend._get_sequence_number_for_group()
    return counts


def abort_groups() -> None:
    """End the collectives of all groups, for which destroying them would wait. No public call lists the groups."""
    groups = list(dist.distributed_c10d._world.pg_map)
    backends: list[Any] = [group._get_backend(device) for group in groups for device in group._device_types]
    with ExitStack() as stack:
        for nccl in [backend for backend in backends if backend.name() == "nccl"][:1]:
            nccl._group_start()  # or one communicator's abort could wait for another's
            stack.callback(nccl._group_end)
        for group in reversed(groups):
            group.abort()


def is_destroyed(group: dist.ProcessGroup) -> bool:
    """Whether `destroy_process_group` has shut the group down. There is no public test."""
    return group not in dist.distributed_c10d._world.pg_map


def serves_cpu(group: dist.ProcessGroup) -> bool:
    """Whether the group has a backend for CPU tensors. One of NCCL alone has not."""
    return torch.device("cpu") in group._device_types


def gloo_beside(group: dist.ProcessGroup, store: Any, timeout: timedelta) -> Any:
    """An unlisted gloo group of the same ranks. It shares the polling thread of `group`'s, which wakes every 10 ms."""
    gloo: Any = dist.ProcessGroupGloo
    backend: Any = group._get_backend(torch.device("cpu")) if serves_cpu(group) else None
    if not isinstance(backend, gloo):
        return gloo(store, group.rank(), group.size(), timeout)
    options = gloo._Options()
    options._timeout, options._devices = timeout, backend.options._devices
    return gloo(store, group.rank(), group.size(), options)


def store_of(group: dist.ProcessGroup) -> Any:
    """The key-value store through which the group met, so that ours needs no second address or port."""
    return dist.distributed_c10d._get_process_group_store(group)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dict behind a module's parameters. `setattr` takes only leaves, and holding the dict lets the module die."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The dict behind a module's buffers, which can be swapped without running registration hooks."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The dict behind a module's children. `named_children` leaves out the second name of one that is held twice."""
    children: dict[str, Any] = vars(module)["_modules"]
    return children


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    """The layers that can keep running statistics, lazy and synchronised ones too, share no public base class."""
    return isinstance(module, _NormBase)


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """The attributes in which a module files its forward hooks, so that a copy of it can leave ours out."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
    return {name: getattr(module, name) for name in names}


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, running the optimizer's step hooks, and telling a scheduler made earlier or later that it was called."""
    hooked = torch.optim.Optimizer.profile_hook_step(step)

    def tracked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return hooked(optimizer, *args, **kwargs)

    tracked._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return tracked


@contextmanager
def step_hooks_muted(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Keep the user's step hooks from running again for each unit that is stepped."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = type(before)(), type(after)()
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after


def ensure_scale(scaler: torch.amp.GradScaler) -> None:
    """Make a scaler's scale, as its first loss would. Nothing public tells whether it has one, or on which device."""
    if scaler.is_enabled() and scaler._scale is None:
        scaler.scale(torch.zeros((), device=scaler._device))
