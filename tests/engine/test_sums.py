"""The mean that CPU ranks take of their parts, with the ranks as threads of one process."""

import queue
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard._engine.comm import Peers
from zeroshard._engine.comm.direct import DirectTransport
from zeroshard._engine.device import HOST, Device

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float64])


def transports(size):
    boxes = {(giver, taker): queue.SimpleQueue() for giver in range(size) for taker in range(size)}

    def wire(rank):
        def move(tag, sends, receives):
            for peer, tensor in sends:
                boxes[rank, peer].put(tensor.clone())
            for peer, tensor in receives:
                tensor.copy_(boxes[peer, rank].get(timeout=10))

        return SimpleNamespace(move=move)

    (device := Device(HOST, None, None)).elements_at_once = 4
    peers = [Peers(tuple(range(size)), rank, True) for rank in range(size)]
    return [DirectTransport(each, wire(each.rank), device, retain=True) for each in peers]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 11), min_size=2, max_size=4), DTYPES, DTYPES, st.sampled_from(["set", "add", "inside"]))
def test_each_rank_gets_its_range_of_the_mean_wherever_the_target_lies(lengths, sent, kept, way):
    size, cuts, generator = len(lengths), [0, *accumulate(lengths)], torch.Generator().manual_seed(0)
    buffers = [torch.randint(-9, 9, (cuts[-1],), generator=generator).to(sent) for _ in lengths]
    means = (sum(buffer.double() for buffer in buffers) / size + (way == "add")).split(lengths)
    targets = [torch.full((length,), 1.0 if way == "add" else torch.nan, dtype=kept) for length in lengths]
    if way == "inside":
        targets = [buffer.split(lengths)[rank] for rank, buffer in enumerate(buffers)]
    with ThreadPoolExecutor(size) as pool:
        calls = zip(transports(size), buffers, targets, strict=True)
        for call in [pool.submit(each.reduce, cuts, *tensors, add=way == "add") for each, *tensors in calls]:
            call.result()
    for target, mean in zip(targets, means, strict=True):
        torch.testing.assert_close(target.double(), mean, atol=1e-6, rtol=1e-2 if target.itemsize == 2 else 1e-6)
