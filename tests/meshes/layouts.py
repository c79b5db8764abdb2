"""A small model in several layouts, and the one unsharded process that each must agree with."""

import copy
import functools

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import zeroshard
from tests import devices

WIDTH, HIDDEN, VOCABULARY, LENGTH = 8, 12, 11, 4


@functools.cache
def mesh_of(**sizes):
    """Made once for each pool of ranks, since its groups stay."""
    return init_device_mesh(devices.current().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Experts(nn.Module):
    """Each token goes to the expert that its number names."""

    def __init__(self, count):
        super().__init__()
        self.count = count
        self.up = nn.Parameter(torch.randn(count, WIDTH, HIDDEN) / 3)
        self.down = nn.Parameter(torch.randn(count, HIDDEN, WIDTH) / 3)

    def forward(self, x, tokens):
        x, chosen = x.flatten(0, 1), tokens.flatten() % self.count
        if not isinstance(self.up, DTensor):
            return self._run(x, chosen, self.up, self.down).view(*tokens.shape, -1)
        group = self.up.device_mesh.get_group(-1)
        each, order = -(-self.count // group.size()), chosen.argsort(stable=True)
        sent = torch.bincount(chosen.cpu() // each, minlength=group.size()).to(x.device)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        sent, received = sent.tolist(), received.tolist()
        dist.all_to_all_single(theirs := chosen.new_empty(sum(received)), chosen[order], received, sent, group)
        x = differentiable.all_to_all_single(x.new_empty(sum(received), WIDTH), x[order], received, sent, group)
        x = self._run(x, theirs % each, self.up.to_local(), self.down.to_local())
        x = differentiable.all_to_all_single(x.new_empty(sum(sent), WIDTH), x, sent, received, group)
        return x[order.argsort()].view(*tokens.shape, -1)

    def _run(self, x, chosen, up, down):
        return (torch.tanh(x[:, None] @ up[chosen]) @ down[chosen])[:, 0]


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.experts = Experts(experts) if experts else None

    def forward(self, x, tokens):
        x = x + self.down(torch.tanh(self.up(self.norm(x))))
        return x if self.experts is None else x + self.experts(x, tokens)


class Model(nn.Module):
    def __init__(self, experts=0, depth=2):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block(experts) for _ in range(depth))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, tokens)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens.roll(1, 1).flatten())


def split_tensors(model, mesh, *, sequence=False):
    """Without `sequence`, the norms, the embedding and the head stay plain."""
    between = Shard(1) if sequence else Replicate()
    plan = {"up": ColwiseParallel(input_layouts=between), "down": RowwiseParallel(output_layouts=between)}
    for block in model.blocks:
        parallelize_module(block, mesh, plan | ({"norm": SequenceParallel()} if sequence else {}))
    if sequence:
        ends = {
            "embedding": ColwiseParallel(output_layouts=between),
            "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),  # 11 rows: uneven
        }
        parallelize_module(model, mesh, ends)


def split_experts(model, mesh):
    for block in model.blocks:
        for name, parameter in list(block.experts.named_parameters()):
            placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
            setattr(block.experts, name, nn.Parameter(distribute_tensor(parameter.data, mesh, placements)))


def lay_out(layout, depth=2):
    """The model in a layout, a plain copy, and the mesh of the data-parallel ranks."""
    torch.manual_seed(0)
    model = Model({"experts": 4, "uneven-experts": 3, "wide-experts": 4}.get(layout.split("+")[0], 0), depth)
    plain, ranks = copy.deepcopy(model.to(devices.current())), dist.get_world_size()
    if layout in ("tensor", "sequence"):
        mesh = mesh_of(dp=ranks // 2, tp=2)
        split_tensors(model, mesh["tp"], sequence=layout == "sequence")
        return model, plain, mesh["dp"]
    if layout == "replicas":
        return model, plain, mesh_of(dp=ranks // 2, tp=2)
    if layout == "tensor+replicas":
        mesh = mesh_of(replicate=2, shard=ranks // 4, tp=2)
        split_tensors(model, mesh["tp"])
        return model, plain, mesh["replicate", "shard"]
    if layout == "experts+tensor":
        mesh = mesh_of(replicate=2, shard=ranks // 4, tp=2)
        split_tensors(model, mesh["tp"])
        split_experts(model, mesh["shard"])
        return model, plain, mesh["replicate", "shard"]._flatten()
    mesh = mesh_of(dp=ranks // 2, tp=2)
    split_experts(model, mesh_of(all=ranks) if layout == "wide-experts" else mesh["tp"])
    return model, plain, mesh if layout == "experts+replicas" else mesh_of(all=ranks)


def batch(step, rank):
    """In the second step all tokens go to the first expert."""
    tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(step * 100 + rank))
    return (tokens * (step != 1)).to(devices.current())


def rank_in(mesh):
    return mesh.mesh.flatten().tolist().index(dist.get_rank())


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)


class Pair:
    """A sharded model and its reference, trained side by side."""

    def __init__(self, layout, settings, optimizer=adamw, depth=2, block=lambda block: block):
        self.model, self.plain, self.mesh = lay_out(layout, depth)
        self.model.blocks = nn.ModuleList(map(block, self.model.blocks))
        self.optimizer, self.plain_optimizer = optimizer(self.model.parameters()), optimizer(self.plain.parameters())
        zeroshard.shard(self.model, self.optimizer, mesh=self.mesh, **settings)
        self.tolerance = {"rtol": 0.1, "atol": 0.03} if settings.get("precision") else {"rtol": 2e-4, "atol": 2e-5}

    def backward(self, step, scale=lambda loss: loss):
        scale(self.model(batch(step, rank_in(self.mesh)))).backward()
        sum(self.plain(batch(step, rank)) for rank in range(self.mesh.size())).div(self.mesh.size()).backward()

    def step(self):
        for optimizer in (self.optimizer, self.plain_optimizer):
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps=3, **clipping):
        for step in range(steps):
            self.backward(step)
            norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.5, **clipping) for m in (self.model, self.plain)]
            self.same(*norms)
            self.step()

    def same(self, actual, expected):
        torch.testing.assert_close(actual, expected, check_device=False, check_dtype=False, **self.tolerance)

    def check(self):
        state = {name.replace("._orig_mod", ""): value for name, value in self.model.state_dict().items()}
        assert {type(value) for value in state.values()} == {torch.Tensor}
        self.same(state, dict(self.plain.state_dict()))
        self.same(self.optimizer.state_dict()["state"], self.plain_optimizer.state_dict()["state"])


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()
