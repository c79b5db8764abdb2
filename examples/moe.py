"""Train a small mixture of experts on text, in a layout that flags choose. Every layout prints the same losses.

    torchrun --standalone --nproc-per-node 4 examples/moe.py --expert-parallel 2
    torchrun --standalone --nproc-per-node 4 examples/moe.py --tensor-parallel 2 --replicas 2 --stage 2

The meshes, the DTensors and the all-to-all are plain PyTorch. Only the call of `shard` is zeroshard's.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

import zeroshard

WIDTH, HEADS, EXPERTS, CONTEXT = 64, 4, 4, 32
BATCH_SIZE = 16  # of all ranks together


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.project = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):  # Under tensor parallelism a rank has only some of the heads.
        q, k, v = (f(x).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for f in (self.query, self.key, self.value))
        return self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / WIDTH)

    def forward(self, x, counts):
        """`x` is sorted by expert, and `counts` says how many rows each expert gets."""
        if not isinstance(self.up, DTensor):
            return run_experts(x, counts, self.up, self.down)
        group = self.up.device_mesh.get_group()
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
        sent, received = (each.view(group.size(), -1).sum(1).tolist() for each in (counts, arriving))
        x = differentiable.all_to_all_single(x.new_empty(sum(received), WIDTH), x, received, sent, group)
        x = run_experts(x, arriving, self.up.to_local(), self.down.to_local())
        return differentiable.all_to_all_single(x.new_empty(sum(sent), WIDTH), x, sent, received, group)


def run_experts(x, counts, up, down):
    """The runs of rows go to the experts in turn, once round for each rank that sent them."""
    runs = enumerate(x.split(counts.tolist()))
    return torch.cat([F.gelu(rows @ up[index % len(up)]) @ down[index % len(up)] for index, rows in runs])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.experts_norm, self.router, self.experts = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, EXPERTS), Experts()

    def forward(self, x):  # (batch, time, width)
        x = x + self.attention(self.attention_norm(x))
        rows = self.experts_norm(x).flatten(0, 1)
        weight, chosen = self.router(rows).softmax(-1).max(-1)
        order = chosen.argsort(stable=True)
        answers = self.experts(rows[order], F.one_hot(chosen, EXPERTS).sum(0))[order.argsort()]
        return x + (weight[:, None] * answers).view_as(x)


class Mixture(nn.Module):
    """Predicts the next byte."""

    def __init__(self, depth=2):
        super().__init__()
        self.embedding, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.position(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


def parse_arguments(ranks):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tensor-parallel", type=int, choices=(1, 2, 4), default=1, help="ranks that split the heads")
    parser.add_argument("--expert-parallel", type=int, choices=(1, 2, 4), default=1, help="ranks that split experts")
    parser.add_argument("--replicas", type=int, choices=(1, 2, 4, 8), default=1, help="copies of each shard")
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--device", default="cpu", help="such as cuda, with one device for each rank")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if ranks % (needed := args.tensor_parallel * args.expert_parallel * args.replicas):
        parser.error(f"this layout needs a multiple of {needed} ranks, and there are {ranks}")
    if BATCH_SIZE % (data_parallel := ranks // args.tensor_parallel):
        parser.error(f"a batch of {BATCH_SIZE} cannot be split among {data_parallel} data-parallel ranks")
    return args


def lay_out(model, args, ranks):
    """Returns the data-parallel ranks. The experts lie over some of those, and the heads over others."""
    tp, ep = args.tensor_parallel, args.expert_parallel
    dense = (args.replicas, ranks // tp // args.replicas, tp)
    mesh = init_device_mesh(args.device, dense, mesh_dim_names=("replicate", "shard", "tp"))
    experts = init_device_mesh(args.device, (ranks // tp // ep, ep, tp), mesh_dim_names=("rest", "ep", "tp"))["ep"]
    for block in model.blocks:
        if tp > 1:
            plan = {name: ColwiseParallel() for name in ("query", "key", "value")} | {"project": RowwiseParallel()}
            parallelize_module(block.attention, mesh["tp"], plan)
        if ep > 1:
            for name, whole in list(block.experts.named_parameters()):
                setattr(block.experts, name, nn.Parameter(distribute_tensor(whole.data, experts, [Shard(0)])))
    return mesh["replicate", "shard"]


def main():
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    args = parse_arguments(ranks)
    torch.manual_seed(0)
    model = Mixture()
    mesh = lay_out(model, args, ranks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer = zeroshard.shard(model, optimizer, stage=args.stage, mesh=mesh)  # the one line

    text = " ".join(" ".join(topics.values()).split())
    windows = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    generator, share = torch.Generator().manual_seed(0), dist.get_rank() // args.tensor_parallel
    for step in range(1, args.steps + 1):
        # All ranks draw the whole batch. Those of one tensor-parallel group take the same share of it.
        starts = torch.randint(len(windows), (BATCH_SIZE,), generator=generator).chunk(mesh.size())[share]
        batch = windows[starts].to(args.device, torch.long)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        if step % 10 == 0 or step == args.steps:
            dist.all_reduce(mean := loss.detach() / ranks)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean.item():.4f}, gradient norm {norm.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
