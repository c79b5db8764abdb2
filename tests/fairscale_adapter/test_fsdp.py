"""FairScale's own FullyShardedDataParallel needs CUDA, so values are compared with the unsharded reference."""

import copy
import functools
import inspect

import pytest
import torch
from torch import nn

import zeroshard
import zeroshard.fairscale as ours
from tests.models import WIDTH, Block, Net, loss_of, train
from tests.reference import compare, run
from zeroshard.fairscale import FullyShardedDataParallel as FSDP
from zeroshard.fairscale import auto_wrap, checkpoint_wrapper, default_auto_wrap_policy, enable_wrap, wrap

TWO = {"ranks": 2}


def build(job, style="nested", **options):
    if style == "lazy" and job.sharded:
        with zeroshard.lazy_init():
            return build(job, **options)
    net = Net()
    if not job.sharded:
        return job.shard(net)[0]
    with enable_wrap(wrapper_cls=FSDP, **options):
        if style == "auto":
            net = auto_wrap(net, functools.partial(default_auto_wrap_policy, min_num_params=150))
        elif style != "flat":
            recompute = checkpoint_wrapper if style == "recomputed" else lambda block: block
            net.blocks = nn.ModuleList(wrap(recompute(block)) for block in net.blocks)
        return wrap(net)


def accumulate_and_clip(job, style, options):
    model = build(job, style, **options)
    optimizer = job.optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    norms = []
    for _ in range(3):
        with job.no_sync(model):
            job.backward(loss_of(model, job))
        job.backward(loss_of(model, job))
        norms.append(model.clip_grad_norm_(0.3) if job.sharded else nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if job.sharded:
        assert zeroshard.stats(model).total_param_elements < 0.6 * sum(p.numel() for p in model.parameters())
    return norms, model, optimizer


@pytest.mark.parametrize(
    ("style", "options", "setup"),
    [
        ("flat", {}, TWO),
        ("nested", {"reshard_after_forward": False, "flatten_parameters": False}, {"ranks": 3, "optimizer": "adamw"}),
        ("recomputed", {}, TWO),
        ("lazy", {}, TWO),
        ("auto", {"cpu_offload": True}, {"ranks": 2, "optimizer": "adamw"}),
    ],
)
def test_training_gives_the_unsharded_weights_under_the_unwrapped_names(ranks, style, options, setup):
    compare(ranks, accumulate_and_clip, setup, style, options)


class OwnSgd(torch.optim.SGD):
    pass


def own_optimizer(job):
    model = build(job)
    train(job, model, OwnSgd(model.parameters(), lr=0.05, momentum=0.9))
    return model


def test_an_optimizer_from_outside_torch_steps_on_flat_shards_as_in_fairscale(ranks):
    compare(ranks, own_optimizer, TWO)


def summon_and_resume(job):
    model = build(job)
    optimizer = job.optimizer(model.parameters())
    train(job, model, optimizer, 2)
    with model.summon_full_params() if job.sharded else job.gathered(model):
        assert type(model.blocks[1].up.weight) is nn.Parameter
        model.blocks[1].up.weight.data.mul_(0.5)
    weights = copy.deepcopy(model.state_dict())
    state = [model.gather_full_optim_state_dict(optimizer) if job.sharded else optimizer.state_dict()]
    assert (state[0] is None) == (job.sharded and job.rank > 0)
    torch.distributed.broadcast_object_list(state, 0)

    model = build(job)
    optimizer = job.optimizer(model.parameters())
    model.load_state_dict(weights)
    optimizer.load_state_dict(model.get_shard_from_optim_state_dict(state[0]) if job.sharded else state[0])
    train(job, model, optimizer, 2)
    model.load_state_dict({key: value * 2 for key, value in model.state_dict().items()})
    return copy.deepcopy(model), model(torch.ones(WIDTH))


def test_summoned_edits_and_whole_state_dicts_carry_over(ranks):
    compare(ranks, summon_and_resume, {"ranks": 2, "optimizer": "adamw"})


def resume_from_shards(job, path):
    model = build(job)
    optimizer = job.optimizer(model.parameters())
    train(job, model, optimizer, 2)
    if job.sharded:
        zeroshard.save(path, model, optimizer)
        with torch.random.fork_rng():
            model = build(job)
        model.shard(optimizer := job.optimizer(model.parameters()))
        zeroshard.load(path, model, optimizer)
    train(job, model, optimizer, 2)
    return model


def test_save_and_load_take_the_wrapper(ranks, tmp_path):
    compare(ranks, resume_from_shards, TWO, tmp_path / "checkpoint")


def mixed(job, dtype):
    net, seen = Net(depth=2), {}
    for index, block in enumerate(net.blocks):
        block.up.register_forward_hook(lambda module, args, out, index=index: seen.update({index: out.dtype}))
    options = {"mixed_precision": True, "compute_dtype": dtype}
    net.blocks = nn.ModuleList([FSDP(net.blocks[0], **options), FSDP(net.blocks[1])])
    model = FSDP(net, state_dict_on_rank_0_only=True, **options)
    with torch.inference_mode():
        loss_of(model, job)
    train(job, model, job.optimizer(model.parameters()), 1)
    return seen, {value.dtype for value in model.state_dict().values()}


@pytest.mark.parametrize(("dtype", "expected"), [(None, torch.float16), (torch.bfloat16, torch.bfloat16)])
def test_mixed_precision_spares_an_inner_wrapper_without_it(ranks, dtype, expected):
    dtypes = {0: expected, 1: torch.float32}
    assert run(ranks, mixed, TWO, dtype) == [[dtypes, {torch.float32}], [dtypes, set()]]


@pytest.mark.parametrize(
    "option",
    [
        {"no_broadcast_optim_state": True},
        {"force_input_to_fp32": True},
        {"buffer_dtype": torch.float16},
        {"compute_dtype": torch.float16},
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(option):
    with pytest.raises(zeroshard.ConfigError, match=next(iter(option))):
        FSDP(nn.BatchNorm1d(3), **option)


def test_wrappers_that_disagree_are_refused_by_name():
    with pytest.raises(zeroshard.ConfigError, match="Block has reshard_after_forward=False"):
        FSDP(nn.Sequential(FSDP(Block(), reshard_after_forward=False)))(torch.ones(WIDTH))


def test_going_round_the_wrapper_does_not_train_unsharded():
    with pytest.raises(zeroshard.UnsupportedError, match=r"model\.shard\(\)"):
        FSDP(Net()).module(torch.ones(WIDTH)).sum().backward()


def test_local_state_dicts_are_refused_with_the_remedy():
    with pytest.raises(zeroshard.UnsupportedError, match=r"zeroshard\.save"):
        FSDP(Net()).local_state_dict()


class Marked(nn.Module):
    def __init__(self, module, **options):
        super().__init__()
        self.module, self.options = module, options


@pytest.mark.parametrize("least", [1, 60, 150, 600, 10**8])
@pytest.mark.parametrize("root", [False, True])
def test_auto_wrap_picks_what_fairscale_picks(least, root):
    import fairscale.nn

    def wrapped(library):
        net = nn.Sequential(Net(), nn.MultiheadAttention(8, 2))
        net[0].stem.wrapper_config = {"a": 2, "b": 2}
        assert library.auto_wrap(net) is library.wrap(net) is net
        policy = functools.partial(
            library.default_auto_wrap_policy, min_num_params=least, skip_params_check_for_root=root
        )
        with library.enable_wrap(policy, wrapper_cls=Marked, a=1, b=1, c=1):
            net = library.auto_wrap(net, b=3)
        return {name: module.options for name, module in net.named_modules() if isinstance(module, Marked)}

    assert wrapped(ours) == wrapped(fairscale.nn)


@pytest.mark.parametrize("name", ours.__all__)
def test_arguments_have_fairscales_names_and_order(name):
    import fairscale.nn
    import fairscale.optim.grad_scaler

    home = next(at for at in (fairscale.nn, fairscale.optim, fairscale.optim.grad_scaler) if hasattr(at, name))
    theirs, mine = (list(inspect.signature(getattr(library, name)).parameters) for library in (home, ours))
    assert mine == theirs
