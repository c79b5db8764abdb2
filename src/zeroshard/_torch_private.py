"""Every private interface of PyTorch's that zeroshard uses, each with its reason.

`tests/test_torch_private.py` checks that each has a test, and that no other file uses one.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch._functorch.pyfunctorch
import torch.distributed as dist
import torch.utils._foreach_utils
import torch.utils._python_dispatch
import torch.utils._pytree
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.nn.modules.batchnorm import _NormBase

_Function = TypeVar("_Function", bound=Callable[..., Any])

# --- Tensors and their storage ----------------------------------------------------------------------------------------


def tree_map_only(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Walking nested arguments has no public form that knows the containers which libraries register."""
    if type(tree) is Tensor:  # a walk takes far longer than most functions do, and leaves a cycle behind
        return function(tree) if isinstance(tree, kind) else tree
    return torch.utils._pytree.tree_map_only(kind, function, tree)


# Assigned to `__torch_function__`, it keeps a tensor subclass from spreading to the results of its operations.
no_torch_function: Any = torch._C._disabled_torch_function_impl

# Makes an instance of a subclass that has a shape, strides and a dtype, but no storage: the documented recipe.
hollow_tensor: Any = Tensor._make_wrapper_subclass

# Trades what two tensor objects are, keeping the identity and attributes of each. `torch.utils.swap_tensors` does the
# same, but refuses a tensor with a weak reference (nn.LSTM keeps one to each weight) or in a live graph.
swap_values: Any = torch._C._swap_tensor_impl


def swap_contents(first: Tensor, second: Tensor) -> None:
    """`swap_values`, with their classes, for good."""
    swap_values(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    # The object lists the user's hooks, but it is the contents that call them. Assigning connects the two.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(first, name)) is not None:
            setattr(first, name, hooks)


# The attribute that `count_as_parameter` sets. `isinstance` takes much longer than looking for it.
PARAMETER_MARK: str = "_is_param"


def count_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true of a subclass, as `nn.Parameter(tensor)` does for a new object."""
    tensor._is_param = True


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


# The count of in-place writes, by which autograd knows that a saved tensor was overwritten.
version_of: Callable[[Tensor], int] = attrgetter("_version")


def set_version(tensor: Tensor, version: int) -> None:
    """The public `increment_version` cannot go back."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def version_counter_of(tensor: Tensor) -> Tensor:
    """A tensor without memory whose version follows that of `tensor`, and of all its views."""
    with torch.inference_mode(False):
        counter = tensor.new_empty(0) if tensor.is_inference() else tensor.detach()
        counter.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return counter


# How many handles autograd and Python have on it.
use_count: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor lies over its storage. The storage's Python object counts as a user too."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def storage_number(tensor: Tensor) -> int | None:
    """Equal for tensors over one storage, while that lives. `untyped_storage()` makes an object, and may raise."""
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


# Whether it is one of the zeros that forward-mode autograd makes, which have a storage but no memory.
is_virtual_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor


def move_to_own_memory(storage: torch.UntypedStorage) -> bool:
    """Give all tensors over the storage a copy of its bytes, and leave the memory that it had to others.

    PyTorch 2.11 cannot, so the result is false there if there are any such tensors.
    """
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(storage.clone())
        return True
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


# The norms of many tensors in one call. The public `get_total_norm` gives only the norm of them all.
foreach_norm: Any = torch._foreach_norm

# One kernel for many tensors, as the optimizers use. They have no public names.
foreach_copy: Any = torch._foreach_copy_

foreach_div: Any = torch._foreach_div_

foreach_zero: Any = torch._foreach_zero_


def allow_foreach(cls: type[Tensor]) -> None:
    """Let clipping pass all gradients of this class in one call, so that their norms take one exchange."""
    torch.utils._foreach_utils._foreach_supported_types.append(cls)


# --- Modes, the profiler and the compiler -----------------------------------------------------------------------------

# The documented base class of dispatch modes.
DispatchMode: Any = torch.utils._python_dispatch.TorchDispatchMode


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The tensors that an operator writes to. Only its schema tells."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [value]


class NoGrad:
    """As `torch.no_grad()`, at a fifth of its cost."""

    __slots__ = ("_before",)

    def __enter__(self) -> None:
        self._before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *exception: object) -> None:
        torch._C._set_grad_enabled(self._before)


def in_any_mode() -> bool:
    """Whether inference mode, a dispatch or function mode, or a transform of `torch.func` is active."""
    return bool(
        torch.is_inference_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
    )


# Inside `vmap` or `torch.func.grad` each new tensor is wrapped for the transform. Gathered weights must not be.
outside_transforms: Any = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack


@contextmanager
def out_of_all_modes() -> Iterator[None]:
    """And out of autograd. A buffer that was made in inference mode could never be used for training."""
    functions = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        normal = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
        with normal, NoGrad(), torch.utils._python_dispatch._disable_current_modes(), outside_transforms():
            yield
    finally:
        for mode in reversed(functions):
            torch._C._push_on_torch_function_stack(mode)


def in_passing_state() -> bool:
    """Whether a transform of `torch.func`, forward-mode autograd or `parametrize.cached()` is active.

    What they hold is gone when they end, so code that runs inside cannot be run again later.
    """
    duals, cached = torch.autograd.forward_ad._current_level >= 0, nn.utils.parametrize._cache_enabled
    return bool(duals or cached or torch._C._are_functorch_transforms_active())


# The active `TorchFunctionMode`s, the outermost first.
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack


@contextmanager
def in_function_modes(modes: list[Any]) -> Iterator[None]:
    """Make those active that are not, without their `__enter__`, which may do more."""
    absent = [mode for mode in modes if not any(mode is active for active in function_modes())]
    for mode in absent:
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in absent:
            torch._C._pop_torch_function_stack()


def label(phase: str, subject: str) -> AbstractContextManager[Any]:
    """A named range for `torch.profiler`. `record_function` takes two operator calls even when nobody is profiling."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"zeroshard::{phase}({subject})")
    return nullcontext()


def never_compiled(function: _Function) -> _Function:
    """For hooks that autograd calls for each tensor: `torch.compiler.disable` without the cost of its wrapper."""
    from torch._dynamo.eval_frame import FrameAction, FrameExecStrategy, set_code_exec_strategy  # type: ignore[attr-defined]

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or else the module itself."""
    inner: nn.Module = own_children(module).get("_orig_mod", module)
    return inner


def uncompiled_name(name: str) -> str:
    """A key of a state dict, without the wrappers that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def fullgraph_entry(module: nn.Module) -> str | None:
    """The attribute through which calls enter a module that was compiled with `fullgraph=True`. Else None."""
    if uncompiled(module) is not module:
        return "forward" if getattr(vars(module).get("dynamo_ctx"), "fullgraph", False) else None
    compiled = vars(module).get("_compiled_call_impl")  # what `module.compile()` sets: a closure over the settings
    cells = dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True)) if compiled else {}
    settings = cells["self"].cell_contents if "self" in cells else None
    return "_compiled_call_impl" if getattr(settings, "fullgraph", False) else None


# --- Autograd ---------------------------------------------------------------------------------------------------------


def in_backward() -> bool:
    """Whether this thread is inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def will_reach(node: torch.autograd.graph.Node, *, if_returned: bool) -> bool:
    """Whether the running backward pass reaches `node`. `if_returned` is for one that `autograd.grad` stops at."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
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


# The user's hooks that expect a whole gradient in `.grad` in the middle of backward, if any.
accumulation_hooks: Callable[[Tensor], object] = attrgetter("_post_accumulate_grad_hooks")


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The pair in force, to which ours pass tensors on: only the innermost hooks run."""
    hooks: tuple[Any, Any] | None = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


def saved_tensor_hooks_allowed() -> bool:
    """They are not inside `torch.func.grad`."""
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


def map_autograd_inputs(replace: Callable[[Any], Any]) -> None:
    """For good, pass each of the `inputs` of `autograd.grad` and `backward` through `replace`. No hook sees them."""
    stock = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run(outputs: Any, gradients: Any, retain: bool, create: bool, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(outputs, gradients, retain, create, tuple(map(replace, inputs)), *args, **kwargs)

    torch.autograd._engine_run_backward = run  # type: ignore[attr-defined, assignment]


def watch_backward_errors(notify: Callable[[BaseException], None]) -> None:
    """For good, call `notify` with each out-of-memory error that ends a backward pass. No hook sees them."""
    stock = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            notify(error)
            raise

    torch.autograd._engine_run_backward = run  # type: ignore[attr-defined]


# --- Modules ----------------------------------------------------------------------------------------------------------


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dict behind a module's parameters. `setattr` takes only leaves, and holding the dict lets the module die."""
    return module._parameters


def with_parameters(module: nn.Module, others: dict[str, Any]) -> dict[str, Any]:
    """The attributes that give a module these parameters in place of its own."""
    return {"_parameters": {**module._parameters, **others}}


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The dict behind a module's buffers, which can be swapped without running registration hooks."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The dict behind a module's children. `named_children` leaves out the second name of one that is held twice."""
    children: dict[str, Any] = vars(module)["_modules"]
    return children


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """The attributes in which a module files its forward hooks, so that a copy of it can leave ours out."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called")
    return {name: getattr(module, name) for name in names}


def call_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts that decide what a call of the module computes, but for its buffers."""
    flags = module._forward_hooks_with_kwargs
    return [module._parameters, own_children(module), flags, *hook_tables(module).values()]


def take_over_state(module: nn.Module, put: Callable[[str, Any], None], save: Any, load: Any, convert: Any) -> Any:
    """`put` these in place of what `state_dict`, `load_state_dict` and `to` call for one module, and return those.

    Hooks can only add to the first two, and the third has none.
    """
    ours = {"_save_to_state_dict": save, "_load_from_state_dict": load, "_apply": convert}
    theirs = [getattr(module, name) for name in ours]
    for name, method in ours.items():
        put(name, method)
    return theirs


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    """The layers that can keep running statistics, lazy and synchronised ones too, share no public base class."""
    return isinstance(module, _NormBase)


# DistributedDataParallel's first act is to list this attribute of a model. No hook tells that it is being wrapped.
DDP_IGNORED: str = "_ddp_params_and_buffers_to_ignore"

# --- Optimizers and loss scaling --------------------------------------------------------------------------------------


def with_step_hooks(step: Callable[..., Any], optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """`step`, running the optimizer's step hooks, and telling a scheduler made earlier or later that it was called."""
    hooked = torch.optim.Optimizer.profile_hook_step(step) if _has_step_hooks(optimizer) else step

    def tracked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return hooked(optimizer, *args, **kwargs)

    tracked._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return tracked


def _has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Many wrappers never call `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


@contextmanager
def step_hooks_muted(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Keep the user's step hooks from running again inside our `step`."""
    if not _has_step_hooks(optimizer):
        yield
        return
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = type(before)(), type(after)()
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after


@contextmanager
def global_step_hooks_muted() -> Iterator[None]:
    """The tables are replaced and not emptied, since the caller may be one of these hooks."""
    module = inspect.getmodule(torch.optim.Optimizer)
    with ExitStack() as stack:
        for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, {})
        yield


def without_step_hooks(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Its attributes, for a copy that steps in its place after the user's hooks have run."""
    return {**vars(optimizer), "_optimizer_step_pre_hooks": {}, "_optimizer_step_post_hooks": {}}


def hooked_by(attribute: str) -> str | None:
    """If an optimizer's attribute is a table of hooks: the method that runs them, such as "step"."""
    match = re.fullmatch(r"_optimizer_(\w+)_(?:pre|post)_hooks", attribute)
    return match and match[1]


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether something other than a scheduler has replaced `step` on the object."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    return not hasattr(step, "_wrapped_by_lr_sched") or getattr(step, "__wrapped__", None) is not type(optimizer).step


# The code of the wrapper that PyTorch puts round each class's `step`, to run the step hooks.
_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__


def class_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """The `step` of its class, without the wrapper that runs the hooks."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "__code__", None) is _HOOKED_STEP else step  # type: ignore[no-any-return]


def divert_step(optimizer: torch.optim.Optimizer, through: Callable[..., Any]) -> None:
    """From a step pre-hook: make the running call go on with `through(step, *args)` in place of `step(*args)`.

    A hook can neither skip the step nor learn that it raised. So the wrapper's closure is changed, for this one call.
    """
    wrapper: Any = type(optimizer).step
    while wrapper is not None and getattr(wrapper, "__code__", None) is not _HOOKED_STEP:
        wrapper = getattr(wrapper, "__wrapped__", None)

    def once(*args: Any, **kwargs: Any) -> Any:
        cell.cell_contents = wrapper.__wrapped__
        return through(wrapper.__wrapped__, *args, **kwargs)

    if wrapper is not None:
        cell = wrapper.__closure__[_HOOKED_STEP.co_freevars.index("func")]
        cell.cell_contents = once


def steps_in_backward(parameter: Tensor) -> bool:
    """Whether `_apply_optimizer_in_backward` has given it an optimizer."""
    return hasattr(parameter, "_in_backward_optimizers")


def ensure_scale(scaler: torch.amp.GradScaler) -> None:
    """Make a scaler's scale, as its first loss would. Nothing public tells whether it has one, or on which device."""
    if scaler.is_enabled() and scaler._scale is None:
        scaler.scale(torch.zeros((), device=scaler._device))


def watch_overflow_checks(applies: Callable[[Any], bool], amend: Callable[[Any, dict[Any, Tensor]], None]) -> None:
    """For good, let `amend` change the flags that any scaler has found for an optimizer that `applies`.

    A scaler has no hook. For such an optimizer it also gets its scale without having scaled a loss.
    """
    scaler: Any = torch.amp.GradScaler
    check = scaler._unscale_grads_

    def checked(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        flags = check(self, optimizer, *args, **kwargs)
        if applies(optimizer):
            amend(optimizer, flags)
        return flags

    def with_scale(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if self.is_enabled() and self._scale is None and applies(optimizer):
                ensure_scale(self)
            return method(self, optimizer, *args, **kwargs)

        return call

    scaler._unscale_grads_, scaler.unscale_, scaler.step = checked, with_scale(scaler.unscale_), with_scale(scaler.step)


# --- Process groups ---------------------------------------------------------------------------------------------------


def watch_collectives(around: Callable[[dist.ProcessGroup, bool, int | None], AbstractContextManager[None]]) -> object:
    """Put a context around the launch of every collective, from Python or C++, for as long as the result lives.

    `around` gets the group, whether the tensors are on a device, and the peer of a send or receive (-1 for any).
    Process groups have no hook that runs before a launch, but each launch passes the dispatcher.
    """
    select, keys = torch._C.DispatchKey.BackendSelect, torch._C.DispatchKey
    library, below = torch.library.Library("c10d", "IMPL"), torch._C._dispatch_keyset_full_after(select)

    def kernel_of(op: Any, names: list[str]) -> Callable[..., Any]:
        group = names.index("process_group")
        peer = next((names.index(name) for name in ("dst", "src") if name in names), None)
        anyone = -1 if "any_source" in op.__name__ else None

        @never_compiled
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            context: AbstractContextManager[None] = nullcontext()
            if not keyset.has(keys.Meta):
                other = anyone if peer is None else args[peer]
                context = around(dist.ProcessGroup.unbox(args[group]), not keyset.has(keys.CPU), other)
            with context:
                return op.redispatch(keyset & below, *args, **kwargs)

        return kernel

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            if "process_group" in (names := [argument.name for argument in op._schema.arguments]):
                library.impl(name, kernel_of(op, names), "BackendSelect", with_keyset=True)
    return library


def group_in(arguments: tuple[Any, ...]) -> dist.ProcessGroup:
    """The process group among the arguments that a collective's operator gets."""
    boxed = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
    return dist.ProcessGroup.unbox(boxed)


def watch_batches(notify: Callable[[dist.ProcessGroup, bool], None]) -> None:
    """Call `notify` just before `batch_isend_irecv` and its like open (True) and close a batch. No operator tells."""

    def watch(name: str, opening: bool) -> None:
        method = getattr(dist.ProcessGroup, name)

        def watched(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            notify(group, opening)
            return method(group, *args, **kwargs)

        setattr(dist.ProcessGroup, name, watched)

    watch("_start_coalescing", True)
    watch("_end_coalescing", False)


def watch_new_groups(notify: Callable[[], None]) -> None:
    """Call `notify` before a process group is made, which may wait for the other ranks. No operator tells."""
    stock = dist.distributed_c10d._new_process_group_helper

    def make(*args: Any, **kwargs: Any) -> Any:
        notify()
        return stock(*args, **kwargs)

    dist.distributed_c10d._new_process_group_helper = make


@contextmanager
def outside_batches() -> Iterator[None]:
    """Keep an open `_coalescing_manager` from putting off the collectives that are called meanwhile."""
    batches = dist.distributed_c10d._world.pg_coalesce_state
    hidden = {group: batches.pop(group) for group in list(batches)}
    try:
        yield
    finally:
        batches.update(hidden)


def abort_groups() -> None:
    """End the collectives of all groups, for which destroying them would wait. No public call lists the groups."""
    groups = list(dist.distributed_c10d._world.pg_map)
    backends: list[Any] = [group._get_backend(device) for group in groups for device in group._device_types]
    with ExitStack() as stack:
        for nccl in [backend for backend in backends if hasattr(backend, "_group_start")][:1]:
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


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """What carries out the group's collectives on that device, or None."""
    return group._get_backend(device) if torch.device(device.type) in group._device_types else None


def gloo_group(store: Any, rank: int, size: int, timeout: timedelta, devices: list[Any]) -> Any:
    """A gloo group that is in no list, on given network devices."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices, options._threads = timeout, devices, 1
    return gloo(store, rank, size, options)


def store_of(group: dist.ProcessGroup | None = None) -> Any:
    """The key-value store through which the group, or else the job, met: ours then needs no second address or port."""
    c10d = dist.distributed_c10d
    return c10d._get_process_group_store(group or c10d._get_default_group())


# --- Meshes, DTensors and pipelines -----------------------------------------------------------------------------------


def flattened_group(mesh: DeviceMesh) -> dist.ProcessGroup:
    """Of all the ranks of a mesh of several dimensions. The first call is for all ranks of the job."""
    return mesh._flatten(None if mesh.mesh_dim_names else "flattened").get_group()


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from, or itself. Its other dimensions lead to the rest of the model."""
    return mesh._get_root_mesh()


def local_of(tensor: Tensor) -> Tensor:
    """A DTensor's local tensor itself, where `to_local` may give a view of it. Any other tensor is its own."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def set_local(tensor: Any, local: Tensor) -> None:
    """Give a DTensor another local tensor, of the same outline."""
    tensor._local_tensor = local


def dtensor_spec(mesh: DeviceMesh, placements: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """What describes a contiguous DTensor."""
    outline = torch.empty(shape, device="meta")
    return DTensorSpec(mesh, placements, TensorMeta(outline.shape, outline.stride(), dtype))


def spec_of(tensor: DTensor) -> Any:
    """The mesh, placements and outline of a DTensor, as `dtensor_around` takes them."""
    return tensor._spec


def dtensor_around(cls: Any, local: Tensor, spec: Any) -> DTensor:
    """`from_local` would take a view of `local`, and makes no subclass."""
    tensor: DTensor = cls(local, spec, requires_grad=False)
    return tensor


def swap_dtensors(first: Any, second: Any) -> None:
    """`swap_contents` for DTensors, which keep their local tensors in slots."""
    swap_contents(first, second)
    first._local_tensor, second._local_tensor = second._local_tensor, first._local_tensor
    first._spec, second._spec = second._spec, first._spec


class _ToSubclass(DispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        own: Any = next((leaf for leaf in leaves if isinstance(leaf, DispatchingDTensor)), None)
        return op(*args, **kwargs or {}) if own is None else type(own).__torch_dispatch__(op, types, args, kwargs)


class DispatchingDTensor(DTensor):
    """A base for subclasses with their own `__torch_dispatch__`. PyTorch 2.11 passes over that, but not over a mode."""

    if torch.__version__ < "2.13":

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with _ToSubclass():
                return no_torch_function(func, types, args, kwargs or {})


class NoDTensor(Tensor):
    """A plain class that a DTensor object can take, since it has the same slots."""

    __slots__ = DTensor.__slots__
    __torch_function__ = no_torch_function


def arrived(tensor: Tensor) -> Tensor:
    """DTensor's collectives may return a wrapper that waits at its first use."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def pipeline_stage_class() -> Any:
    """The base of `PipelineStage` and of what `build_stage` makes. It has the methods that schedules call."""
    from torch.distributed.pipelining.stage import _PipelineStageBase

    return _PipelineStageBase


def has_custom_actions(schedule: object) -> bool:
    """Whether `register_custom_function` has put code of the user's into a pipeline's schedule."""
    return bool(getattr(schedule, "_comp_type_to_function_map", None))
