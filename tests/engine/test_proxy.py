"""The stand-in tensor on its own, over a store that plays one rank of three in one process."""

import contextlib
import copy
import pickle
import random
from types import SimpleNamespace

import pytest
import torch

from zeroshard import UnsupportedError
from zeroshard._engine.device import HOST, Tier
from zeroshard._engine.proxy import Source, StandIn, turn_into
from zeroshard._engine.state import GRADIENT, PARAMETER, Residence, Tiers, Unit
from zeroshard._plan.kinds import Kind
from zeroshard._plan.layout import Entry, cut_equally

RANKS, SHAPE = 3, (5, 6)
KIND = Kind(torch.float32, torch.float32, torch.float32, trainable=True, scope="element")


class FakeStore:
    """`mirrors` are ordinary tensors. They play the other ranks' ranges, so a test repeats its writes on them."""

    names, shard_group = list(range(RANKS)), tuple(range(RANKS))

    def __init__(self, rank=1):
        entries = [Entry((name,), SHAPE) for name in ("first", "second")]
        layout, self.tier = cut_equally("unit", KIND, entries, RANKS), Tier(HOST)
        self.units = [unit := Unit(0, layout, rank, HOST, Tiers(self.tier, self.tier), Residence.SHARDED, None)]
        unit.fill(values := torch.randn(unit.size, generator=torch.Generator().manual_seed(0)))
        self.mirrors = [member.in_whole(values).clone() for member in unit.members]
        self.calls, self.note_of_rank_0 = [], None

    def stand_in(self, index=0, field=PARAMETER, **options):
        member = self.units[0].members[index]
        return StandIn.make(Source(self, member, field, torch.float32, HOST, lambda: self, **options))

    def assert_in_step(self):
        for member, mirror in zip(self.units[0].members, self.mirrors, strict=True):
            torch.testing.assert_close(member.in_shard(self.units[0].shard), member.part_of(mirror))

    def make_readable(self, member, field, *, finalize=True):
        pass

    def refuse_inside_backward(self, member):
        pass

    def await_updates(self):
        pass

    def first_with(self, unit):
        return 0

    def read(self, member, field):
        self.calls.append("read")
        unit = self.units[0]
        flat = torch.full((unit.size,), torch.nan)
        member.in_whole(flat).copy_(self.mirrors[member.index])
        flat[unit.start : unit.stop] = unit.shard
        return member.in_whole(flat)

    def norms(self, members, field, order):
        self.calls.append("norms")
        return torch.stack([torch.linalg.vector_norm(self.mirrors[member.index], order) for member in members])

    @contextlib.contextmanager
    def writing(self, call, units, note=None, *, brief=False):
        self.calls.append("meeting")
        yield SimpleNamespace(notes=[self.note_of_rank_0 or note, note], results=[])

    def parts(self, members, field):
        return [member.in_shard(self.units[0].shard) for member in members], self.tier

    def editing(self, parts, field, tier):
        return contextlib.nullcontext(parts)


def test_shapes_and_views_ask_nothing_of_the_store():
    stand_in = (store := FakeStore()).stand_in()
    views = [stand_in.T, stand_in[1:, ::2], stand_in.view(-1), stand_in.data, stand_in.detach(), *stand_in.chunk(2)]
    assert all(isinstance(view, StandIn) for view in views)
    assert (views[1].shape, views[1].stride(), views[1].storage_offset()) == ((4, 3), (6, 2), 6)
    assert type(torch.zeros_like(stand_in)) is torch.Tensor
    assert not store.calls


def test_a_result_is_an_ordinary_tensor_and_gradients_reach_the_stand_in():
    stand_in = (store := FakeStore()).stand_in().requires_grad_()
    (result := stand_in[1].square().sum()).backward()
    assert type(result) is torch.Tensor
    torch.testing.assert_close(stand_in.grad[1], 2 * store.mirrors[0][1])


def test_norms_gather_nothing():
    store = FakeStore()
    norms = torch._foreach_norm([store.stand_in(0), store.stand_in(1)], 3)
    torch.testing.assert_close(norms, torch._foreach_norm(store.mirrors, 3))
    assert store.calls == ["norms"]


@pytest.mark.parametrize(
    ("write", "calls"),
    [
        (lambda t: t.mul_(2), ["meeting"]),
        (lambda t: t.add_(torch.arange(6.0)), ["meeting"]),
        (lambda t: t.addcmul_(t, t), ["meeting"]),
        (lambda t: t.cumsum_(1), ["read", "meeting"]),
        (lambda t: t[3].zero_(), ["read", "meeting"]),
    ],
)
def test_a_write_is_one_meeting_and_gathers_only_if_it_must(write, calls):
    store = FakeStore(rank=0)
    write(store.stand_in())
    write(store.mirrors[0])
    assert store.calls == calls
    store.assert_in_step()


def test_a_number_that_differs_among_the_ranks_is_rank_0s():
    store = FakeStore()
    store.note_of_rank_0 = [3.0]
    store.stand_in().mul_(5.0)
    store.mirrors[0].mul_(3.0)
    store.assert_in_step()


def test_autograd_sees_a_write_unless_it_goes_through_data():
    stand_in = (store := FakeStore()).stand_in()
    counter = store.units[0].members[0].counter
    stand_in.data[0].zero_()
    assert counter._version == 0
    stand_in.detach()[0].zero_()
    assert counter._version == 1


def test_old_data_keeps_its_values_and_the_owner_hears_of_new_data():
    store, heard = FakeStore(), []
    stand_in, before = store.stand_in(assigned=heard.append), store.mirrors[0].clone()
    old, row = stand_in.data, stand_in.data[4]
    stand_in.data = new = torch.ones(SHAPE)
    store.mirrors[0].fill_(1)
    store.assert_in_step()
    assert type(old) is type(row) is torch.Tensor
    torch.testing.assert_close([old, row, heard], [before, before[4], [new]])


def test_an_ordinary_tensor_can_turn_into_a_view():
    store, tensor = FakeStore(), torch.zeros(6)
    tensor.tag = "kept"
    turn_into(tensor, store.stand_in().detach()[4])
    tensor.add_(1)
    store.mirrors[0][4].add_(1)
    store.assert_in_step()
    assert tensor.tag == "kept"


def test_copies_are_ordinary_and_carry_nothing_of_ours():
    stand_in = (store := FakeStore()).stand_in()
    pickled = pickle.dumps(stand_in)
    assert b"zeroshard" not in pickled
    for each in (pickle.loads(pickled), copy.deepcopy(stand_in), stand_in.clone()):
        assert type(each) is torch.Tensor
        assert each.equal(store.mirrors[0])
    assert not stand_in.numpy().flags.writeable


@pytest.mark.parametrize(
    "misuse",
    [
        lambda t: t.data_ptr(),
        lambda t: t.t_(),
        lambda t: t.resize_(2, 2),
        lambda t: setattr(t, "data", torch.ones(2)),
        lambda t: setattr(t, "data", torch.ones(SHAPE).double()),
        lambda t: setattr(t[0], "data", torch.ones(6)),
    ],
)
def test_what_cannot_be_done_is_refused_by_name_and_changes_nothing(misuse):
    store = FakeStore()
    with pytest.raises(UnsupportedError, match="first is sharded"):
        misuse(store.stand_in())
    store.assert_in_step()


def test_a_stand_in_that_was_replaced_is_refused_with_its_views():
    stale = FakeStore().stand_in(field=GRADIENT, is_current=lambda stand_in: False)
    for each in (stale, stale[0]):
        with pytest.raises(UnsupportedError, match=r"first\.grad .* set to None"):
            each.sum()


def _view(generator, like):
    """One that suits a tensor like this."""
    dim = generator.randrange(like.dim())
    start = generator.randrange(like.shape[dim])
    views = [
        lambda t: t.data,
        lambda t: t.detach(),
        lambda t: t.transpose(0, dim),
        lambda t: t.narrow(dim, start, t.shape[dim] - start),
        lambda t: t[::2],
        lambda t: t.unsqueeze(dim),
        lambda t: t.split(2, dim)[-1],
        lambda t: t.as_strided(t.shape, t.stride(), t.storage_offset()),
    ]
    views += [lambda t: t.select(dim, start), lambda t: t.diagonal()] * (like.dim() > 1)
    return generator.choice(views + [lambda t: t.view(-1)] * like.is_contiguous())


def _write(generator, shape):
    """A function of the target, and of the same view of the other tensor."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(generator.getrandbits(32)))
    return generator.choice(
        [
            lambda t, u: t.mul_(-0.5),
            lambda t, u: t.fill_(0.25),
            lambda t, u: t.copy_(values),
            lambda t, u: t.copy_(u),
            lambda t, u: t.add_(values[0], alpha=2),
            lambda t, u: t.lerp_(u, 0.25),
            lambda t, u: t.clamp_(min=values),
            lambda t, u: t.masked_fill_(values > 0, 1),
            lambda t, u: t.__setitem__(values > 0, 2),
            lambda t, u: t.index_add_(0, torch.tensor([0]), values[:1]),
            lambda t, u: t.cumsum_(0),
            lambda t, u: torch.add(u, values, out=t),
            lambda t, u: torch._foreach_mul_([t, u], [0.5, -1.0]),
            lambda t, u: torch._foreach_add_([t, u], [u, t]),
        ]
    )


@pytest.mark.parametrize("seed", range(2 * RANKS))
def test_any_write_through_any_views_does_what_it_does_to_a_tensor(seed):
    generator, store = random.Random(seed), FakeStore(rank=seed % RANKS)
    pool = [([store.stand_in(0), store.stand_in(1)], store.mirrors)]  # the views stay, and must see later writes
    for _ in range(100):
        ours, plain = generator.choice(pool[:1] * 3 + pool[-6:])
        if generator.random() < 0.4:
            view = _view(generator, plain[0])
            pool.append(([view(each) for each in ours], [view(each) for each in plain]))
        else:
            write, order = _write(generator, plain[0].shape), generator.choice([1, -1])
            write(*ours[::order])
            write(*plain[::order])
            store.assert_in_step()
        ours, plain = generator.choice(pool)
        torch.testing.assert_close([each.clone() for each in ours], plain)
