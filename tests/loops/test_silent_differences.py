"""Loops that lean on aliasing or on the order of writes. Each gives the unsharded result or is refused."""

import contextlib
import copy
import time

import pytest
import torch
from torch import nn

from tests.loops.outcomes import each_case, right_or_refused
from tests.loops.setups import at_stage_3
from tests.models import WIDTH, Block, Net, loss_of, train
from tests.reference import compare, run
from zeroshard import UnsupportedError

HEAD = r"head\.weight"


def below_stage_3(setup):
    return setup["stage"] < 3


def draws(weight, rank):
    torch.manual_seed(rank)
    nn.init.normal_(weight)


UNEQUAL_EDITS = {
    "random values": draws,
    "a number": lambda weight, rank: weight.data.mul_(2 + rank),
    "a tensor": lambda weight, rank: weight.data.add_(torch.full((WIDTH,), 1.0 + rank, device=weight.device)),
    "an index": lambda weight, rank: weight.data[2 * rank].zero_(),
    "new data": lambda weight, rank: setattr(weight, "data", torch.full_like(weight, rank / 2)),
}


def edits_unequally(job, case):
    """One process makes one edit. It is rank 0's, as in `shard` and `gathered`; a patchwork of all is nobody's."""
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=1)
    UNEQUAL_EDITS[case](model.head.weight, job.rank if job.sharded else 0)
    torch.manual_seed(job.rank)
    model.zero_grad()
    train(job, model, optimizer, steps=2)
    return model


@each_case(UNEQUAL_EDITS)
def test_edits_that_differ_among_ranks_give_rank_0s_or_are_refused(ranks, case, setup):
    right_or_refused(ranks, edits_unequally, setup, case, naming=HEAD)


ALIASES = {
    "data": lambda p: p.data,
    "a row": lambda p: p.detach()[1],
    "written to": lambda p: p.detach(),
    "in a loss": lambda p: p.T[1:],
}


def keeps_an_early_alias(job, case):
    torch.manual_seed(0)
    model = Net(depth=2).to(job.device)
    alias = ALIASES[case](model.head.weight)
    model, optimizer = job.prepare(model)
    train(job, model, optimizer, steps=1)
    if case == "written to":
        alias.mul_(0.5)
    elif case == "in a loss":
        job.backward(alias.square().sum() + loss_of(model, job))
    train(job, model, optimizer, steps=1)
    return model, alias.clone()


@each_case(ALIASES)
def test_a_view_taken_before_shard_follows_the_parameter(ranks, case, setup):
    compare(ranks, keeps_an_early_alias, setup, case)


def shares_memory_otherwise(job, case):
    torch.manual_seed(0)
    model, flat = Net(depth=2).to(job.device), torch.ones(30, device=job.device)
    if case == "a buffer":
        model.register_buffer("row", model.head.weight.data[0])
    elif case == "another model":
        (other := nn.Linear(WIDTH, 3)).weight = nn.Parameter(model.head.weight.data)
    else:
        model.head.weight.data = flat[: 3 * WIDTH].view(3, WIDTH)
    model, optimizer = job.prepare(model)
    flat.mul_(0.5)
    return train(job, model, optimizer), model, other if case == "another model" else None


@each_case(["a buffer", "another model", "a flat tensor"])
def test_other_ways_to_share_a_parameters_memory_work_or_are_refused(ranks, case, setup):
    right_or_refused(ranks, shares_memory_otherwise, setup, case, naming=HEAD)


def ties_by_data(job, case):
    model, optimizer = job.prepare(Net(depth=2))
    other = model if case == "in one model" else copy.deepcopy(model)
    other.blocks[1].up.weight.data = model.blocks[0].up.weight.data
    return train(job, model, optimizer), other


@each_case(["in one model", "with a plain model"])
def test_weights_that_are_tied_through_data_stay_tied_or_are_refused(ranks, case, setup):
    right_or_refused(ranks, ties_by_data, setup, case, naming=r"\d\.up\.weight")


def assign_data(model, values):
    model.head.weight.data = values


def assign_a_vector(model, values):
    nn.utils.vector_to_parameters(values.view(-1), [model.head.weight])


ASSIGNMENTS = {"data": assign_data, "vector_to_parameters": assign_a_vector}


def writes_to_what_it_assigned(job, case, writes):
    model, optimizer = job.prepare(Net(depth=2))
    values = torch.full((3, WIDTH), 0.25, device=job.device)
    ASSIGNMENTS[case](model, values)
    if writes == "later":
        train(job, model, optimizer, steps=1)
    if writes:
        values.mul_(2)
    return train(job, model, optimizer, steps=2), model


@each_case(ASSIGNMENTS)
def test_a_write_to_a_tensor_that_became_a_parameters_data_reaches_it_or_is_refused(ranks, case, setup):
    compare(ranks, writes_to_what_it_assigned, setup, case, False)
    for writes in ("at once", "later"):
        right_or_refused(ranks, writes_to_what_it_assigned, setup, case, writes, naming=HEAD)


def swaps_weights(job, case):
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=1)
    old = [p.detach() if case == "detached" else p.data for p in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data / 2
    if case == "around an evaluation":
        with torch.no_grad():
            between = loss_of(model, job)
    else:
        between = train(job, model, optimizer, steps=2)
    seen = [values.clone() for values in old]
    for parameter, values in zip(model.parameters(), old, strict=True):
        parameter.data = values
    return between, seen, train(job, model, optimizer, steps=1), model


@each_case(["around an evaluation", "around steps", "detached"])
def test_old_data_keeps_its_values_when_new_data_is_assigned_or_is_refused(ranks, case, setup):
    right_or_refused(ranks, swaps_weights, setup, case, naming=r"\w\.(weight|bias)")


def scale(weight):
    with torch.no_grad():
        weight.mul_(2)


# Autograd raises for the first three. It does not see the next two, and has not saved what the last one writes to.
EARLY_WRITES = {
    "in place": lambda model, optimizer: scale(model.head.weight),
    "load_state_dict": lambda model, optimizer: model.load_state_dict(
        {k: 2 * v for k, v in model.state_dict().items()}
    ),
    "a step": lambda model, optimizer: optimizer.step(),
    "through data": lambda model, optimizer: model.head.weight.data.mul_(2),
    "new data": lambda model, optimizer: assign_data(model, model.head.weight.data * 2),
    "a bias": lambda model, optimizer: scale(model.head.bias),
}


def writes_before_backward(job, case):
    model, optimizer = job.prepare(Net(depth=2))
    if not job.sharded:  # unlike CUDA's, the emulator's operators on lists do not count as writes
        optimizer.param_groups[0]["foreach"] = False
    job.backward(loss_of(model, job))
    loss = loss_of(model, job)
    EARLY_WRITES[case](model, optimizer)
    try:
        job.backward(loss)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return None
    return [parameter.grad.clone() for parameter in model.parameters()]


@each_case([name for name in EARLY_WRITES if name != "a bias"])
def test_a_write_between_forward_and_backward_does_what_autograd_does_or_is_refused(ranks, case, setup):
    right_or_refused(ranks, writes_before_backward, setup, case, naming=r"\w\.(weight|bias)")


@each_case(["a bias"])
def test_a_write_to_what_backward_does_not_need_is_no_error(ranks, case, setup):
    assert None not in compare(ranks, writes_before_backward, setup, case)


def renormalises_rows(job, case, alike):
    """One process would rescale the rows that any rank looks up."""
    kind = {"Embedding": nn.Embedding, "EmbeddingBag": nn.EmbeddingBag}[case]
    model, optimizer = job.prepare(nn.Sequential(kind(8, WIDTH, max_norm=0.5), Block()))
    for step in range(3):
        everyones = torch.tensor([[step, 7 - step], [step, 7 - step] if alike else [step + 1, 4]], device=job.device)
        if not job.sharded:
            model(everyones)
        job.backward(model(everyones[job.rank, None]).square().mean())
        optimizer.step()
        model.zero_grad()
    return model


@each_case(["Embedding", "EmbeddingBag"], where=below_stage_3)
def test_max_norm_rescales_the_rows_that_any_rank_looks_up_or_is_refused(ranks, case, setup):
    right_or_refused(ranks, renormalises_rows, setup, case, False, naming=r"0\.weight")


@each_case(["Embedding"], where=below_stage_3)
def test_max_norm_works_when_all_ranks_look_up_the_same_rows(ranks, case, setup):
    compare(ranks, renormalises_rows, setup, case, True)


def fails_after_an_edit(job, case):
    model, optimizer = job.prepare(Net(depth=2))
    error = KeyboardInterrupt if case == "an interrupt" else KeyError
    outer = job.gathered(model) if case == "nested" else contextlib.nullcontext()
    with pytest.raises(error), outer, job.gathered(model.head):
        model.head.weight.data[1] = 0.5
        time.sleep(0.1 * job.rank)  # rank 0 goes on before the others have left
        raise error
    return train(job, model, optimizer, steps=2), model


@each_case(["an error", "an interrupt", "nested"])
def test_edits_inside_gathered_outlast_an_exception_or_are_refused(ranks, case, setup):
    right_or_refused(ranks, fails_after_an_edit, setup, case, naming=HEAD)


def assigns_a_state_dict(job, case):
    model, optimizer = job.prepare(Net(depth=2))
    dtype = torch.float64 if case == "another dtype" else torch.float32
    state = {name: (value / 2).to(job.device, dtype) for name, value in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    if case != "the old optimizer":  # which holds the old parameters, and so no longer trains the model
        optimizer = job.optimizer(model.parameters())
    job.backward(model(job.data(4, WIDTH).to(model.stem.weight.dtype)).square().mean())
    optimizer.step()
    return model


@each_case(["the old optimizer", "another dtype"])
def test_load_state_dict_with_assign_does_what_it_does_unsharded_or_is_refused(ranks, case, setup):
    right_or_refused(ranks, assigns_a_state_dict, setup, case, naming=r"\w\.(weight|bias)")


def assigns_before_it_has_an_optimizer(job, case):
    model, _ = job.shard(Net(depth=2))
    model.load_state_dict({name: value.to(job.device) / 2 for name, value in model.state_dict().items()}, assign=True)
    return train(job, model, job.optimizer(model.parameters())), model


@each_case(["a new optimizer"])
def test_load_state_dict_with_assign_works_where_a_copy_will_do(ranks, case, setup):
    compare(ranks, assigns_before_it_has_an_optimizer, setup, case)


def averages_slowly(job, case):
    """Each update is too small for bf16."""
    average = nn.Sequential(nn.Linear(3, 3, bias=False)).requires_grad_(False)
    nn.init.ones_(weight := average[0].weight)
    job.shard(average)
    for _ in range(20):
        if case == "lerp_":
            weight.lerp_(torch.full_like(weight, 2), 0.002)
        else:
            weight.data.mul_(0.998).add_(0.004)
    return average.state_dict()["0.weight"].float()


@each_case(["lerp_", "mul_ and add_"])
def test_a_frozen_moving_average_under_precision_moves_or_is_refused(ranks, case, setup):
    right_or_refused(ranks, averages_slowly, setup, case, naming=r"0\.weight", precision="bf16", tolerance=1e-3)


def follows_the_remedies(job, case):
    target, _ = job.shard(nn.Sequential(nn.Linear(3, 3)).requires_grad_(False))
    for value in range(20):
        target.load_state_dict({"0.weight": torch.full((3, 3), float(value)), "0.bias": torch.zeros(3)})
        assert target(torch.ones(3, device=job.device)).tolist() == [3 * value] * 3
    for _ in range(20):
        target[0].weight.data.mul_(0.999)
    with pytest.raises(UnsupportedError, match=r"0\.weight.*load_state_dict"):
        target(torch.ones(3, device=job.device))


@each_case(["load_state_dict"], where=below_stage_3)
def test_a_frozen_model_under_precision_may_be_loaded_any_number_of_times(ranks, case, setup):
    run(ranks, follows_the_remedies, setup, case, precision="bf16")


class Shifted(nn.Module):
    """The gradient of the sum is one tensor, which autograd hands to both terms."""

    def __init__(self, hook):
        super().__init__()
        self.inner, self.shift, self.hook = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(4, WIDTH)), hook

    def forward(self, x):
        x = self.inner(x)
        x.register_hook(self.hook)
        return x + self.shift


HOOKS = {"in place": lambda gradient: gradient.mul_(3), "through data": lambda gradient: gradient.data.mul_(3)}


def edits_a_gradient_in_a_hook(job, case):
    model, optimizer = job.prepare(nn.Sequential(Shifted(HOOKS[case])), units=[Shifted])
    train(job, model, optimizer, steps=2)
    return model


@each_case(HOOKS)
def test_a_hook_that_edits_an_activations_gradient_leaves_the_parameters_alone_or_is_refused(ranks, case, setup):
    right_or_refused(ranks, edits_a_gradient_in_a_hook, setup, case, naming=r"0\.shift")


def swaps_a_frozen_weight(job, back):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    model, _ = job.prepare(model)
    loss, weight = model(job.data(2, 4)).square().sum(), model[1].weight
    old = weight.data
    weight.data = torch.ones(4, 4, device=job.device)
    if back:
        weight.data = old
    elif job.sharded:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            job.backward(loss)
        return None
    job.backward(loss)
    return model[0].weight.grad


@at_stage_3
def test_new_data_for_a_frozen_weight_fails_in_backward_unless_the_old_is_put_back(ranks, setup):
    compare(ranks, swaps_a_frozen_weight, setup, True)
    run(ranks, swaps_a_frozen_weight, setup, False)
