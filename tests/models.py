"""Tiny models whose sizes divide evenly by no rank count."""

import torch
from torch import nn

WIDTH = 7


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width - 1)
        self.down = nn.Linear(2 * width - 1, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, depth=5, width=WIDTH):
        super().__init__()
        self.stem = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class TiedNet(nn.Module):
    VOCABULARY = 23

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(self.VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, self.VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def loss_of(model, job, rows=4):
    return model(job.data(rows, WIDTH)).square().mean()


def train(job, model, optimizer, steps=3):
    """Ordinary steps. Returns the losses."""
    losses = []
    for _ in range(steps):
        job.backward(loss := loss_of(model, job))
        optimizer.step()
        model.zero_grad()
        losses.append(loss.detach())
    return losses
