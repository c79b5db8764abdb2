"""What we rely on in PyTorch's private interfaces. A new release that changes one fails here first."""

import ast
import contextlib
import inspect
import re
import weakref
from collections import OrderedDict
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from zeroshard import _torch_private as private

SOURCE = Path(private.__file__).parent


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_callback_runs_once_after_the_outermost_backward(depth):
    first, weight, events = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    first.register_hook(lambda _: events.append("first"))
    weight.register_hook(lambda _: private.after_backward(lambda: events.append("end")))

    def layer(x, depth):
        return checkpoint(layer, x, depth - 1, use_reentrant=True) if depth else x * weight

    layer(first * 2, depth).backward()
    assert events == ["first", "end"]


def test_a_pass_knows_which_parameters_it_will_reach():
    used, unused = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    nodes, seen = [torch.autograd.graph.get_gradient_edge(p).node for p in (used, unused)], []
    loss = used * 2
    loss.register_hook(
        lambda _: seen.extend([private.in_backward(), *(private.will_reach(n, if_returned=False) for n in nodes)])
    )
    loss.backward()
    assert seen == [True, True, False]
    assert not private.in_backward()


def test_states_that_a_later_run_cannot_enter_again_are_noticed():
    seen = [private.in_passing_state()]
    for context in (torch.autograd.forward_ad.dual_level(), nn.utils.parametrize.cached()):
        with context:
            seen.append(private.in_passing_state())
    torch.vmap(lambda x: seen.append(private.in_passing_state()) or x)(torch.ones(1))
    assert [*seen, private.in_passing_state()] == [False, True, True, True, False]


def test_zeros_without_memory_are_told_from_others():
    assert private.is_virtual_zero(torch._efficientzerotensor(2)) and not private.is_virtual_zero(torch.zeros(2))


def test_function_modes_can_be_made_active_again():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        modes = private.function_modes()
    with private.in_function_modes(modes), private.in_function_modes(modes):
        assert private.function_modes() == modes and modes[-1] is mode
    assert mode not in private.function_modes()


def test_a_modules_tables_hold_its_parameters_children_and_forward_hooks():
    module = nn.MultiheadAttention(2, 1)
    module.register_forward_hook(print)
    module.register_forward_pre_hook(repr)
    held = {id(value) for table in private.call_tables(module) for value in table.values()}
    assert held >= set(map(id, (module.in_proj_weight, module.out_proj, print, repr)))


def test_swapping_keeps_identity_weak_references_and_hooks():
    parameter, seen = nn.Parameter(torch.zeros(2)), []
    reference = weakref.ref(parameter)
    parameter.register_hook(seen.append)
    private.swap_contents(parameter, nn.Parameter(torch.ones(3)))
    parameter.sum().backward()
    assert reference() is parameter
    assert parameter.tolist() == seen[0].tolist() == [1, 1, 1]


def test_checkpointing_shows_as_saved_tensor_hooks():
    seen = [bool(private.saved_tensor_hooks())]
    checkpoint(lambda x: seen.append(bool(private.saved_tensor_hooks())) or x, torch.ones(1), use_reentrant=False)
    assert seen == [False, True]


def test_the_schema_names_what_is_written():
    a, b = torch.ones(1), torch.ones(1)
    aten = torch.ops.aten
    assert [id(t) for t in private.written_arguments(aten.add.out, (a, a), {"out": b})] == [id(b)]
    assert [id(t) for t in private.written_arguments(aten._foreach_mul_.List, ([a], [b]), {})] == [id(a)]
    assert not list(private.written_arguments(aten.t.default, (a,), {}))


def test_step_hooks_can_be_muted():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    with private.step_hooks_muted(optimizer):
        optimizer.step()
    private.with_step_hooks(lambda _: calls.append("step"), optimizer)(optimizer)
    assert calls == ["hook", "step"]


def _watched_collectives():
    seen = []

    def around(group, on_device, peer):
        seen.append((group.size(), on_device, peer))
        return contextlib.nullcontext()

    watch, tensor = private.watch_collectives(around), torch.ones(1)
    dist.all_reduce(tensor)
    dist.recv(tensor, 0) if dist.get_rank() else dist.send(tensor, 1)
    del watch
    dist.all_reduce(tensor)
    return seen, tensor.item()


def test_collectives_are_seen_before_their_launch_while_the_watch_lives(fresh_ranks):
    expected = [([(2, False, None), (2, False, peer)], 4) for peer in (1, 0)]
    assert fresh_ranks(2).run(_watched_collectives) == expected


def test_a_child_that_is_held_twice_has_both_names():
    assert list(private.own_children(nn.Sequential(*[nn.Tanh()] * 2))) == ["0", "1"]


def test_norms_that_can_keep_running_statistics_are_known():
    layers = [nn.BatchNorm1d(2), nn.SyncBatchNorm(2), nn.InstanceNorm2d(2), nn.LayerNorm(2)]
    assert list(map(private.is_batch_or_instance_norm, layers)) == [True, True, True, False]


def test_a_scaler_that_has_seen_no_loss_can_be_given_its_scale():
    scaler, parameter = torch.amp.GradScaler("cpu", init_scale=4.0), nn.Parameter(torch.ones(1))
    parameter.grad = torch.full((1,), 8.0)
    private.ensure_scale(scaler)
    scaler.unscale_(torch.optim.SGD([parameter]))
    assert parameter.grad.tolist() == [2]


def test_a_pass_knows_what_it_will_do_with_a_gradient():
    weight, other, seen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    node, loss = torch.autograd.graph.get_gradient_edge(weight).node, weight * other
    loss.register_hook(lambda _: seen.append(tuple(private.will_reach(node, if_returned=r) for r in (False, True))))
    torch.autograd.grad(loss, weight, retain_graph=True)
    torch.autograd.grad(loss, other, retain_graph=True)
    loss.backward()
    assert seen == [(False, True), (False, False), (True, True)]


def test_only_a_hook_after_accumulation_counts_as_one():
    tensors = [torch.ones(1, requires_grad=True) for _ in range(3)]
    tensors[1].register_hook(print)
    tensors[2].register_post_accumulate_grad_hook(print)
    assert [bool(private.accumulation_hooks(tensor)) for tensor in tensors] == [False, False, True]


def test_every_mode_and_transform_can_be_seen_and_left():
    def look():
        with private.out_of_all_modes():
            left = not (private.in_any_mode() or torch.is_grad_enabled())
        return left, private.in_any_mode()

    seen = [look()]
    for context in (torch.inference_mode(), torch.device("meta"), FlopCounterMode(display=False)):
        with context:
            seen.append(look())
    torch.vmap(lambda x: seen.append(look()) or x)(torch.ones(1))
    assert seen == [(True, False)] + [(True, True)] * 4


def test_a_storage_can_leave_the_memory_that_it_borrowed():
    buffer = torch.ones(4)
    borrowed = torch.empty(0).set_(buffer.untyped_storage()[0:8])
    moved = private.move_to_own_memory(borrowed.untyped_storage())
    buffer.zero_()
    assert borrowed.tolist() == [moved] * 2
    assert moved or torch.__version__ < "2.13"
    assert private.move_to_own_memory(buffer.untyped_storage()[0:8])


def test_views_share_a_storages_number_a_version_counter_and_count_as_aliases():
    tensor = torch.ones(4)
    counter = private.version_counter_of(tensor)
    assert not private.is_aliased(tensor)
    view = tensor[1:].zero_()
    assert private.is_aliased(tensor) and private.version_of(counter) == 1
    assert private.storage_number(view) == private.storage_number(tensor) != private.storage_number(tensor + 1)
    assert private.storage_number(tensor.to_sparse()) is None


def test_tensors_are_found_in_nested_containers():
    nested = OrderedDict(a=[torch.ones(1), "text"], b=(torch.zeros(1),))
    assert private.tree_map_only(torch.Tensor, float, nested) == OrderedDict(a=[1.0, "text"], b=(0.0,))


def test_many_tensors_are_copied_divided_measured_and_zeroed_in_one_call():
    tensors = [torch.empty(2, dtype=torch.bfloat16), torch.empty(1, dtype=torch.bfloat16)]
    private.foreach_copy(tensors, [torch.tensor([3.0, 4.0]), torch.tensor([2.0])])
    private.foreach_div(tensors, 2)
    norms = torch.stack(private.foreach_norm(tensors, 2, torch.float32))
    private.foreach_zero(tensors)
    assert (norms.tolist(), norms.dtype, torch.cat(tensors).tolist()) == ([2.5, 1], torch.float32, [0] * 3)


def test_a_subclass_can_have_no_storage_count_as_a_parameter_and_be_clipped_in_one_call():
    seen = []

    class Hollow(torch.Tensor):
        __torch_function__ = private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return [torch.ones(()) for _ in args[0]]

    hollow = private.hollow_tensor(Hollow, (1 << 40,))
    private.count_as_parameter(hollow)
    private.allow_foreach(Hollow)
    assert hasattr(hollow, private.PARAMETER_MARK) and isinstance(hollow, nn.Parameter) and len(hollow) == 1 << 40
    assert type(torch.nn.utils.get_total_norm([hollow] * 4)) is torch.Tensor and seen == ["_foreach_norm"]


def test_a_dispatch_mode_sees_the_operators_of_backward():
    seen = []

    class Watch(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    loss = torch.ones((), requires_grad=True).sin()
    with Watch():
        loss.backward()
    assert torch.ops.aten.cos.default in seen


def test_values_can_be_swapped_under_a_live_graph():
    first, second = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(2))
    loss = first.square().sum()
    private.swap_values(first, second)
    loss.backward()
    assert (first.tolist(), first.grad, second.grad.tolist()) == ([0, 0], None, [2])


def test_a_label_shows_only_while_profiling():
    assert isinstance(private.label("gather", "idle"), contextlib.nullcontext)
    with torch.profiler.profile() as profile, private.label("gather", "block"):
        pass
    assert "zeroshard::gather(block)" in [event.name for event in profile.events()]


def test_autograd_and_transforms_can_be_left_for_a_while():
    seen = []

    def function(x):
        with private.outside_transforms(), private.NoGrad():
            seen.extend([private.in_any_mode(), torch.is_grad_enabled()])
        seen.extend([private.in_any_mode(), torch.is_grad_enabled(), private.saved_tensor_hooks_allowed()])
        return x

    torch.func.grad(function)(torch.ones(()))
    assert seen == [False, False, True, True, False] and private.saved_tensor_hooks_allowed()


def test_a_function_can_be_kept_from_the_compiler():
    def compiling():
        return torch.ones(1) * torch.compiler.is_compiling()

    assert torch.compile(compiling, backend="eager")() == 1
    torch.compiler.reset()
    assert torch.compile(private.never_compiled(compiling), backend="eager")() == 0


def test_a_version_can_go_back():
    saved = torch.ones(1, requires_grad=True) * 1
    loss = saved.square()
    saved.detach().mul_(1)
    private.set_version(saved, 0)
    loss.backward()
    assert private.version_of(saved) == 0


def test_a_node_can_be_made_to_run_first():
    order, branches = [], [torch.ones(1, requires_grad=True) * 2 for _ in range(2)]
    for place, branch in enumerate(branches):
        branch.grad_fn.register_hook(lambda *_, place=place: order.append(place))
    (branches[0] + branches[1]).backward(retain_graph=True)
    private.run_when_ready(branches[0].grad_fn)
    (branches[0] + branches[1]).backward()
    assert order == [1, 0, 0, 1]


def test_a_saved_tensor_has_one_more_user():
    tensor = torch.ones(1)
    before = private.use_count(tensor)
    loss = tensor * torch.ones(1, requires_grad=True)
    assert private.use_count(tensor) == before + 1 and loss.requires_grad


def test_a_modules_tables_are_the_ones_that_it_reads():
    layer, calls = nn.BatchNorm1d(2), []
    private.own_parameters(layer)["weight"], private.own_buffers(layer)["running_var"] = weight, variance = 1, 2
    assert (layer.weight, layer.running_var) == (weight, variance)
    module = nn.Identity()
    module.register_forward_pre_hook(lambda *_: calls.append("before"), with_kwargs=True)
    module.register_forward_hook(lambda *_: calls.append("after"), always_call=True)
    assert [len(table) for table in private.hook_tables(module).values()] == [1] * 4
    vars(module).update({name: {} for name in private.hook_tables(module)})
    assert module(3) == 3 and not calls


def test_an_optimizer_can_step_without_its_hooks():
    optimizer, calls = torch.optim.SGD([parameter := nn.Parameter(torch.ones(1))], lr=1), []
    parameter.grad = torch.ones(1)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    private.class_step(optimizer)(optimizer)
    vars(copy := object.__new__(torch.optim.SGD)).update(private.without_step_hooks(optimizer))
    copy.step()
    assert (parameter.item(), calls) == (-1, [])


def test_a_running_step_can_be_diverted_once():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with optimizer.register_step_pre_hook(lambda *_: private.divert_step(optimizer, lambda *_: "diverted")):
        assert optimizer.step() == "diverted"
    assert optimizer.step() is None


def test_a_schedulers_wrapper_is_not_the_users_own_step():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert "step" in vars(optimizer) and not private.has_own_step(optimizer)
    optimizer.step = print
    assert private.has_own_step(optimizer)


def test_a_parameter_that_steps_in_backward_is_known():
    from torch.distributed.optim import _apply_optimizer_in_backward

    parameters = [nn.Parameter(torch.ones(1)) for _ in range(2)]
    _apply_optimizer_in_backward(torch.optim.SGD, parameters[:1], {"lr": 1})
    assert list(map(private.steps_in_backward, parameters)) == [True, False]


def _groups():
    """It changes the process for good."""
    world, tensor, seen = dist.group.WORLD, torch.ones(1), {}
    backend = private.backend_of(world, torch.device("cpu"))
    seen["backends"] = backend.name(), private.backend_of(world, torch.device("meta")), private.serves_cpu(world)

    store = dist.PrefixStore("own", private.store_of(world))
    own = private.gloo_group(store, dist.get_rank(), 2, timedelta(seconds=60), list(backend.options._devices))
    own.allreduce([tensor]).wait()
    seen["own group"] = tensor.item()

    class Watch(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen["group of a collective"] = private.group_in(args).size()
            return op(*args, **(kwargs or {}))

    with Watch():
        dist.all_reduce(tensor)

    with dist.distributed_c10d._coalescing_manager():
        dist.all_reduce(put_off := torch.ones(1))
        with private.outside_batches():
            dist.all_reduce(at_once := torch.ones(1))
        seen["in a batch"] = put_off.item(), at_once.item()

    private.watch_batches(lambda group, opening: seen.setdefault("batches", []).append(opening))
    for method in (world._start_coalescing, world._end_coalescing):
        with contextlib.suppress(RuntimeError):  # gloo has no batches
            method(torch.device("cpu"))

    leaf, other = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    private.map_autograd_inputs(lambda given: leaf)
    seen["gradient"] = torch.autograd.grad(leaf * 3, other)[0].item()

    private.watch_new_groups(lambda: seen.update({"new group": True}))
    extra = dist.new_group()
    dist.destroy_process_group(extra)
    seen["destroyed"] = private.is_destroyed(world), private.is_destroyed(extra)
    dist.barrier()
    private.abort_groups()
    return seen


def test_groups_can_be_looked_into_made_and_ended_and_calls_diverted(fresh_ranks):
    expected = {
        "backends": ("gloo", None, True),
        "own group": 2,
        "group of a collective": 2,
        "in a batch": (1, 2),
        "batches": [True, False],
        "gradient": 3,
        "new group": True,
        "destroyed": (False, True),
    }
    assert fresh_ranks(2).run(_groups) == [expected] * 2


def test_saving_loading_and_conversion_can_be_taken_over():
    inner, calls = nn.Linear(1, 1), []
    ours = [lambda *_, name=name: calls.append(name) for name in ("save", "load", "convert")]
    save, _, convert = private.take_over_state(inner, vars(inner).__setitem__, *ours)
    (outer := nn.Sequential(inner)).load_state_dict(outer.state_dict())
    outer.double()
    assert calls == ["save", "load", "convert"] and inner.weight.dtype == torch.float32
    convert(torch.Tensor.half)
    save(state := {}, "", False)
    assert state["weight"].dtype == torch.float16


def test_a_module_can_be_given_other_parameters():
    layer, weight = nn.Linear(1, 1), nn.Parameter(torch.ones(3))
    vars(layer).update(private.with_parameters(layer, {"weight": weight}))
    assert layer.weight is weight and len(list(layer.parameters())) == 2


def test_a_compiled_module_and_its_names_can_be_seen_through():
    compiled = torch.compile(layer := nn.Linear(1, 1), backend="eager")
    assert private.uncompiled(compiled) is private.uncompiled(layer) is layer
    names = list(nn.Sequential(compiled).state_dict())
    assert names != list(map(private.uncompiled_name, names)) == ["0.weight", "0.bias"]


def test_an_optimizers_tables_of_hooks_are_known_and_global_ones_can_be_muted():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    assert set(map(private.hooked_by, vars(optimizer))) == {"step", "state_dict", "load_state_dict", None}
    with (
        register_optimizer_step_pre_hook(lambda *_: calls.append("before")),
        register_optimizer_step_post_hook(lambda *_: calls.append("after")),
    ):
        with private.global_step_hooks_muted():
            optimizer.step()
        optimizer.step()
    assert calls == ["before", "after"]


def _names_that_ddp_ignores():
    setattr(model := nn.Linear(1, 1), private.DDP_IGNORED, iter(["bias"]))
    return nn.parallel.DistributedDataParallel(model).parameters_to_ignore


def test_ddp_lists_an_attribute_of_the_model(ranks):
    assert ranks(2).run(_names_that_ddp_ignores) == [{"bias"}] * 2


def test_a_module_that_is_compiled_as_one_graph_is_known():
    for whole in (False, True):
        (layer := nn.Linear(1, 1)).compile(backend="eager", fullgraph=whole)
        for module in (layer, torch.compile(nn.Linear(1, 1), backend="eager", fullgraph=whole)):
            entry = private.fullgraph_entry(module)
            assert bool(entry) == whole
            vars(module)[entry or "other"] = lambda _: "entered"
            assert not whole or module(None) == "entered"
    assert private.fullgraph_entry(nn.Linear(1, 1)) is None


def test_what_a_scaler_has_found_can_be_amended(monkeypatch):
    for name in ("_unscale_grads_", "unscale_", "step"):
        monkeypatch.setattr(torch.amp.GradScaler, name, getattr(torch.amp.GradScaler, name))  # to undo it
    optimizer = torch.optim.SGD([parameter := nn.Parameter(torch.ones(1))], lr=1)
    private.watch_overflow_checks(lambda _: True, lambda _, flags: [flag.fill_(1) for flag in flags.values()])
    parameter.grad, scaler = torch.ones(1), torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.step(optimizer)
    scaler.update()
    assert (parameter.item(), scaler.get_scale()) == (1, 2)


def _pipeline():
    stage = pipelining.PipelineStage(nn.Linear(1, 1), dist.get_rank(), 2, torch.device("cpu"))
    schedule = pipelining.ScheduleLoopedBFS([stage], 2)
    before = private.has_custom_actions(schedule)
    schedule.register_custom_function(pipelining.schedules.FORWARD, print)
    return isinstance(stage, private.pipeline_stage_class()), before, private.has_custom_actions(schedule)


def test_a_pipelines_stages_and_custom_actions_are_known(ranks):
    assert ranks(2).run(_pipeline) == [(True, False, True)] * 2


def test_a_view_knows_its_base():
    tensor = torch.ones(4)
    assert private.base_of(tensor[1:].view(3, 1)) is private.base_of(tensor) is tensor


def test_running_out_of_memory_in_backward_is_seen(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)  # to undo it
    private.watch_backward_errors((seen := []).append)
    for error in (torch.OutOfMemoryError(), ValueError()):
        (loss := torch.ones((), requires_grad=True) * 2).register_hook(mock.Mock(side_effect=error))
        with pytest.raises(type(error)):
            loss.backward()
    assert list(map(type, seen)) == [torch.OutOfMemoryError]


def _dtensors():
    grid, local = init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b")), torch.full((1,), float(dist.get_rank()))
    assert private.flattened_group(grid).size() == 2
    assert private.root_of(grid["b"]) is private.root_of(grid) is grid

    spec = private.dtensor_spec(mesh := grid["b"], (Shard(0),), (2,), torch.float32)
    first, second = private.dtensor_around(DTensor, local, spec), DTensor.from_local(torch.ones(3), mesh)
    assert private.spec_of(first) is spec and spec == private.spec_of(DTensor.from_local(local, mesh, [Shard(0)]))
    assert private.local_of(first) is private.local_of(local) is local

    private.set_local(first, local + 5)
    private.swap_dtensors(first, second)
    assert (first.shape, first.placements, first.to_local().tolist()) == ((3,), (Replicate(),), [1] * 3)
    coming = second.redistribute(placements=[Replicate()], async_op=True).to_local()
    whole = private.arrived(coming)
    assert type(coming) is not type(whole) is torch.Tensor

    private.swap_contents(first, torch.zeros(1).as_subclass(private.NoDTensor))
    assert type(first + 1) is torch.Tensor
    return whole.tolist(), first.tolist()


def test_dtensors_can_be_made_looked_into_and_swapped(ranks):
    assert ranks(2).run(_dtensors) == [([5, 6], [0])] * 2


def _seen_by_a_subclass():
    seen = []

    class Own(private.DispatchingDTensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op)
            return [torch.zeros(())] * 2

    spec = private.dtensor_spec(init_device_mesh("cpu", (2,)), (Shard(0),), (2,), torch.float32)
    own = private.dtensor_around(Own, torch.ones(1), spec)
    torch._foreach_norm([torch.ones(1), own])
    return own.shape, [str(op) for op in seen]


def test_a_subclass_of_dtensor_gets_its_operators(ranks):
    assert ranks(2).run(_seen_by_a_subclass) == [((2,), ["aten._foreach_norm.Scalar"])] * 2


def private_names_of_pytorch():
    """Operators and the names inside checkpoint files are left out: they are no Python interface."""
    objects = [torch.Tensor, torch.UntypedStorage, torch.autograd, dist.ProcessGroup, dist.distributed_c10d]
    objects += [nn.Module(), torch.optim.SGD([torch.ones(1)]), torch.amp.GradScaler("cpu"), torch.ops.aten.add.Tensor]
    objects += [
        torch.ones(1, requires_grad=True).sin().grad_fn,
        DTensor,
        DeviceMesh,
        inspect.getmodule(torch.optim.Optimizer),
    ]
    objects += [private.pipeline_stage_class()]
    texts = [
        node.value for node in ast.walk(ast.parse(Path(private.__file__).read_text())) if isinstance(node, ast.Constant)
    ]
    known = {name for each in objects for name in dir(each)} | {text for text in texts if isinstance(text, str)}
    return {name for name in known if re.fullmatch(r"_[^_]\w*", name)}


def private_uses(path, names):
    """Private parts of PyTorch's dotted names, and those of `names` that are used but are not the file's own."""
    nodes, found = list(ast.walk(ast.parse(path.read_text()))), set()
    modules = {"torch", "nn", "dist", "F", "Tensor"}
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    own = {node.attr for node in stored if ast.unparse(node.value) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (parts := f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split("."))[0] == "torch":
                    found.update(parts)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            *owner, _ = ast.unparse(node).split(".")
            if "aten" not in owner and (owner[0] in modules or node.attr in names - own):
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and node.value in names and not hasattr(torch.ops.aten, node.value):
            found.add(node.value)
    return {name for name in found if re.fullmatch(r"_[^_]\w*", name)}


def test_no_other_file_uses_a_private_name_of_pytorch():
    names = private_names_of_pytorch()
    uses = {path.relative_to(SOURCE).as_posix(): private_uses(path, names) for path in SOURCE.rglob("*.py")}
    assert {"_C", "_base", "_foreach_norm", "_NormBase"} <= uses.pop("_torch_private.py")
    assert {path: used for path, used in uses.items() if used} == {}


def test_every_private_interface_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.rglob("*.py"))
    statements = ast.parse(Path(private.__file__).read_text()).body
    defined = {each.name for each in statements if isinstance(each, ast.FunctionDef | ast.ClassDef)}
    defined |= {each.target.id for each in statements if isinstance(each, ast.AnnAssign)}
    assert {name for name in defined if name[0] != "_"} - set(re.findall(r"private\.(\w+)", tests)) == set()
