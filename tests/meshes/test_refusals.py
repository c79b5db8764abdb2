import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial

import zeroshard
from tests.meshes.layouts import Model, Pair, batch, mesh_of, split_experts, split_tensors
from tests.reference import full


def refused(error, message, model, *args, **kwargs):
    with pytest.raises(error, match=message):
        zeroshard.shard(model, *args, **kwargs)


def misfits():
    mesh, model, experts = mesh_of(dp=2, tp=2), Model(), Model(experts=4)
    split_tensors(model, mesh["tp"])
    before = model(batch(0, 0))
    both = r"blocks\.0\.up\.weight is a DTensor on DeviceMesh\(.*tp=2.*does not fit "
    refused(zeroshard.ConfigError, both + r"DeviceMesh\(.*dp=2, tp=2.*both tensor-parallel and data", model, mesh=mesh)
    refused(zeroshard.ConfigError, both + r"DeviceMesh\(.*tp=2", model, mesh=mesh["tp"])
    refused(zeroshard.ConfigError, both + r"the data-parallel group.*Pass mesh=", model)
    matrices = [p for p in model.parameters() if p.ndim == 2]
    refused(
        zeroshard.UnsupportedError, "up.weight .* Muon must see", model, torch.optim.Muon(matrices), mesh=mesh["dp"]
    )
    refused(zeroshard.ConfigError, "Pass a DeviceMesh as mesh=", model, process_group=mesh["dp"])
    refused(zeroshard.ConfigError, "mesh= takes a DeviceMesh, not ProcessGroup", model, mesh=dist.group.WORLD)
    refused(zeroshard.ConfigError, "not both", model, mesh=mesh["dp"], process_group=dist.group.WORLD)
    refused(zeroshard.ConfigError, "shard_size=4 contradicts", Model(), mesh=mesh, shard_size=4)
    refused(zeroshard.ConfigError, "has 3 dimensions", Model(), mesh=mesh_of(a=1, b=2, c=2))

    split_experts(experts, mesh_of(all=4))
    refused(zeroshard.ConfigError, r"experts\.up is a .* partly among those", experts, mesh=mesh["dp"])
    refused(zeroshard.ConfigError, "each shard group of 2 ranks must hold all the experts", experts, mesh=mesh)
    partial = nn.ParameterList([nn.Parameter(DTensor.from_local(torch.ones(2), mesh["tp"], [Partial()]))])
    refused(zeroshard.UnsupportedError, "0 is a DTensor with Partial", partial, mesh=mesh["dp"])

    zeroshard.shard(model, mesh=mesh["dp"], stage=3)  # nothing was lost
    torch.testing.assert_close(model(batch(0, 0)), before)
    for parameter in matrices:
        parameter.grad = torch.ones_like(parameter)
    with pytest.raises(zeroshard.UnsupportedError, match="Muon must see whole tensors"):
        torch.optim.Muon(matrices).step()


def test_what_does_not_fit_is_refused_by_name(ranks):
    ranks(4).run(misfits)


def one_group_reads(settings):
    pair = Pair("tensor", settings)
    pair.train(1)
    if dist.get_rank() < 2:
        pair.check()
        with torch.no_grad():
            pair.same(pair.model(batch(5, 0)), pair.plain(batch(5, 0)))
    dist.barrier()
    pair.train(1)
    pair.check()


@pytest.mark.parametrize("stage", [full(2), 3])
def test_a_tensor_parallel_group_may_read_alone(ranks, stage):
    ranks(4).run(one_group_reads, {"stage": stage, "transport": "network"})


def one_rank_reads():
    pair = Pair("tensor", {"stage": 2, "overlap": {"sync_timeout_secs": 30}})
    pair.backward(0)
    with pytest.raises(zeroshard.RankError) as caught:
        pair.model.state_dict() if dist.get_rank() % 2 == 0 else pair.model.blocks[0].up.weight.grad.norm()
    return str(caught.value)


def test_a_rank_that_reads_without_its_group_is_named(ranks):
    for report in ranks(4).run(one_rank_reads)[:2]:
        assert "rank 0" in report.lower() and "a read of blocks.0.up.weight" in report and "together" in report
