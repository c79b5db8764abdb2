import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.models import Block, Net, TiedNet
from zeroshard import Config, ConfigError
from zeroshard._plan import make_plan

shapes = st.lists(st.integers(0, 9), max_size=3)
layers = st.lists(st.tuples(shapes, st.sampled_from([torch.float32, torch.float64]), st.booleans()), max_size=4)


class Holder(nn.Module):
    def __init__(self, specs):
        super().__init__()
        for index, (shape, dtype, trainable) in enumerate(specs):
            setattr(self, f"p{index}", nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), trainable))

    def forward(self):
        raise NotImplementedError


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(layers, min_size=1, max_size=6), st.integers(1, 17), st.sampled_from(["element", "tensor"]))
def test_every_element_has_exactly_one_owner(specs, ranks, scope):
    model = nn.Sequential(*map(Holder, specs))
    plan = make_plan(model, ranks, Config(), scopes={id(p): scope for p in model.parameters()})

    entries = [(layout, entry) for layout in plan.layouts for entry in layout.entries]
    assert sorted(entry.name for _, entry in entries) == sorted(dict(model.named_parameters()))
    for layout, entry in entries:
        parts = [range(*layout.owned(entry, rank)) for rank in range(ranks)]
        assert [element for part in parts for element in part] == list(range(entry.numel))
        assert layout.kind.compute == model.get_parameter(entry.name).dtype
        if scope == "tensor":
            assert sum(map(bool, parts)) <= 1
    for layout in plan.layouts:
        places = [element for e in layout.entries for element in range(e.offset, e.offset + e.numel)]
        assert len(set(places)) == len(places)
        assert all(place < layout.size for place in places)
        if scope == "element":
            assert len({layout.cuts[rank + 1] - layout.cuts[rank] for rank in range(ranks)}) == 1


def units_of(model, **arguments):
    return [[entry.name for entry in layout.entries] for layout in make_plan(model, 2, Config(), **arguments).layouts]


def test_each_block_is_a_unit():
    model = Net(depth=8)
    for index, block in enumerate(model.blocks):
        assert [f"blocks.{index}.{name}" for name, _ in block.named_parameters()] in units_of(model)


def test_a_tied_weight_is_laid_out_once_and_fills_both_slots():
    plan = make_plan(TiedNet(), 3, Config())
    tied = [entry.names for layout in plan.layouts for entry in layout.entries if len(entry.names) > 1]
    assert tied == [("embedding.weight", "head.weight")]
    assert {"embedding.weight", "head.weight"} <= {slot.name for site in plan.sites for slot in site.slots}


def test_small_neighbours_are_merged():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(500)))
    assert 8 <= len(units_of(model)) <= 20


def test_a_model_without_lists_is_still_split():
    model = nn.Module()
    for index in range(10):
        setattr(model, f"layer{index}", nn.Linear(32, 32))
    assert len(units_of(model)) == 10


def test_named_units_are_neither_split_nor_merged():
    model = Net(depth=1)
    assert [f"blocks.0.{name}" for name, _ in Block().named_parameters()] not in units_of(model)
    assert [f"blocks.0.{name}" for name, _ in Block().named_parameters()] in units_of(model, units=[Block])
    model = Net(depth=40)
    assert ["blocks.3.up.weight", "blocks.3.up.bias"] in units_of(model, units=[model.blocks[3].up])


@pytest.mark.parametrize("units", [[nn.Conv2d], [nn.Linear(1, 1)], ["Block"]])
def test_units_that_name_nothing_are_refused(units):
    with pytest.raises(ConfigError, match="units="):
        units_of(Net(), units=units)


def test_whole_tensors_are_dealt_evenly():
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Embedding(5000, 64), *(nn.TransformerEncoderLayer(64, 4, 256) for _ in range(12)), nn.Linear(64, 5000)
        )
    plan = make_plan(model, 4, Config(), scopes={id(p): "tensor" for p in model.parameters()})
    blocks = [(layout, e) for layout in plan.layouts for e in layout.entries if not e.name.startswith(("0.", "13."))]
    loads = [sum(len(range(*layout.owned(entry, rank))) for layout, entry in blocks) for rank in range(4)]
    assert max(loads) <= 1.02 * sum(loads) / 4
