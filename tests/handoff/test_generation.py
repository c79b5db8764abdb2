"""`generate` at stage 3: each unit is gathered once where there is room, and let go where there is none."""

import contextlib
import copy
import io
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from tests import devices, emulator
from tests.models import Block
from tests.reference import SETUPS, compare, full, run, sampled
from zeroshard._engine import sharded_of
from zeroshard._engine.device import room
from zeroshard._handoff import keeper

WIDTH, VOCABULARY = 64, 40
GATHERING = [each for each in SETUPS if each.values[0]["stage"] == 3 and each.values[0]["transport"] == "network"]
CPU = {"ranks": 2, "stage": 3, "transport": "network"}
EMU = {**CPU, "device": "emu"}


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block(WIDTH) for _ in range(8)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)) / 8)

    @torch.no_grad()
    def generate(self, token, count, each_token=lambda number: None):
        """Samples."""
        tokens = [token]
        for number in range(count):
            each_token(number)
            tokens.append(torch.multinomial(self(tokens[-1])[:, 0].softmax(-1), 1))
        return torch.cat(tokens, 1)


class Streamer(Writer):
    @torch.inference_mode()
    def generate(self, token, count):
        for _ in range(count):
            token = self(token).argmax(-1)
            yield token.item()


def prompt(job, rows=2):
    return torch.randint(VOCABULARY, (rows, 1)).to(job.device)


def step(job, model, optimizer, tokens):
    job.backward(loss := model(tokens).square().mean())
    optimizer.step()
    model.zero_grad()
    return loss.detach()


def sent(model):
    dist.barrier()  # a rank counts what it serves to others too
    count = zeroshard.stats(model).bytes_sent
    dist.barrier()
    return count


def traffic(model, action):
    """In whole models."""
    before = sent(model)
    action()
    return (sent(model) - before) / sum(p.nbytes for p in model.parameters()) * dist.get_world_size()


def reinforcing(job):
    model, optimizer = job.prepare(Writer())
    results = []
    for _ in range(3):
        tokens = model.generate(prompt(job), 2 + 3 * job.rank)
        results += [tokens, step(job, model, optimizer, tokens)]
    return results, model


@sampled(GATHERING)
def test_generating_between_steps_matches_the_reference(ranks, setup):
    compare(ranks, reinforcing, setup)


def models_sent(job, readers):
    model, _ = job.prepare(Writer())
    return [traffic(model, lambda n=n: job.rank in readers and model.generate(prompt(job), n)) for n in (2, 9, 2, 9)]


@pytest.mark.parametrize("setup", [CPU, EMU], ids=["cpu", "emu"])
@pytest.mark.parametrize("readers", [(0, 1), (1,)], ids=["all_ranks", "one_alone"])
def test_traffic_does_not_grow_with_the_tokens(ranks, setup, readers):
    assert run(ranks, models_sent, setup, readers)[0] == pytest.approx([1] * 4, abs=0.02)


def test_a_setting_turns_it_off(ranks):
    few, many, *_ = run(ranks, models_sent, CPU, (0, 1), gather_for_generation=False)[0]
    assert few >= 2 and many >= 9


def compiled(job):
    torch.compiler.reset()
    model, graphs = Writer(), []
    for block in model.blocks:
        block.up.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    model.blocks[0].forward = torch.compile(model.blocks[0].forward, backend=lambda g, _: graphs.append(g) or g)
    model, _ = job.prepare(model)
    tokens, count = model.generate(prompt(job), 4), len(graphs)
    assert not job.sharded or traffic(model, lambda: model.generate(tokens[:, :1].clone(), 6)) < 1.02
    assert count == len(graphs) > 0
    return tokens


@pytest.mark.full
def test_compiled_code_is_compiled_once_and_gathers_once(ranks):
    compare(ranks, compiled, CPU)


def changed_midway(job):
    model, optimizer = job.prepare(Writer())

    def change(number):
        if number == 2:
            model.blocks[3].up.weight.mul_(3)
        if number == 4:
            with torch.enable_grad():
                step(job, model, optimizer, prompt(job))

    return model.generate(prompt(job, 16), 7, change), model


@sampled(GATHERING, count=1)
def test_a_write_or_a_step_inside_generate_shows_in_the_next_token(ranks, setup):
    compare(ranks, changed_midway, setup)


def streaming(job):
    model, optimizer = job.prepare(Streamer())
    first, tokens = prompt(job, 1), []
    if job.sharded:
        assert traffic(model, lambda: list(model.generate(first, 9))) < 1.02 * (job.size - 1)
    unfinished = model.generate(first, 6)
    tokens += [next(unfinished), next(unfinished)]
    loss = model(prompt(job)).square().mean()
    assert not job.sharded or not sharded_of(model).engine.unsharder.retained
    job.backward(loss * 50)
    optimizer.step()
    return [*tokens, *unfinished], model


@sampled(GATHERING, count=1)
def test_a_generate_that_yields_keeps_the_weights_until_the_model_has_another_use(ranks, setup):
    compare(ranks, streaming, setup, tolerance=2e-4)


def with_a_guide(job):
    (model, _), (guide, _) = job.prepare(Writer()), job.shard(Writer())
    calls = {"forward": lambda _: guide(prompt(job)), "generate": lambda _: guide.generate(prompt(job), 2)}
    return [traffic(guide, lambda call=call: model.generate(prompt(job), 5, call)) for call in calls.values()]


def test_another_model_that_runs_inside_generate_is_gathered_once_too(ranks):
    assert run(ranks, with_a_guide, CPU)[0] == pytest.approx([1, 1], abs=0.02)


def copied(job):
    model, _ = job.prepare(Writer())
    torch.save(model, file := io.BytesIO())
    assert b"zeroshard" not in file.getvalue() and "generate" not in vars(copy.deepcopy(model))
    assert model.generate.__doc__ == "Samples." and model.generate.__self__ is model
    with mock.patch.object(Writer, "generate", lambda self: "replaced"):
        assert model.generate() == "replaced"


def test_the_wrapper_looks_like_the_method_and_stays_out_of_copies(ranks):
    run(ranks, copied, CPU)


def in_use():
    return torch.accelerator.memory_allocated()


def peak_of(action):
    torch.accelerator.reset_peak_memory_stats()
    before, result = in_use(), action()
    return torch.accelerator.max_memory_allocated() - before, result


def left_behind(job):
    model, _ = job.prepare(Writer())
    first, before = prompt(job), in_use()
    model.generate(first, 3)
    assert in_use() == before
    with pytest.raises(ZeroDivisionError):
        model.generate(first, 3, lambda number: 1 / (2 - number))
    assert in_use() == before


def test_nothing_stays_gathered_after_the_call_even_if_it_fails(ranks):
    run(ranks, left_behind, EMU)


def freed_by_generating(job, clears_first):
    model, optimizer = job.prepare(Writer())
    job.backward(model(prompt(job)).sum())
    optimizer.step()
    before = zeroshard.stats(model).grad_bytes
    if clears_first:
        model.zero_grad()
    model.generate(prompt(job), 3)
    after_generating = zeroshard.stats(model).grad_bytes
    model.zero_grad()
    model(prompt(job))
    return after_generating / before, zeroshard.stats(model).grad_bytes


@pytest.mark.parametrize("clears_first", [True, full(False)])
def test_cleared_gradients_make_room(ranks, clears_first):
    assert run(ranks, freed_by_generating, EMU, clears_first) == [[not clears_first, 0]] * 2


def pressed(job, seed, spare):
    """A program with a cache that grows and with sudden needs, under the least memory that it fits without keeping."""
    generator, weights = random.Random(seed), sum(p.nbytes for p in Writer().parameters())
    growth = [int(weights * generator.choice([0, 0.02, 0.1, 0.3])) for _ in range(8)]
    spikes = [int(weights * generator.choice([0, 0, 0.5, 3])) for _ in range(8)]

    def program(model):
        cache = []

        def take_memory(number):
            cache.append(torch.empty(growth[number], dtype=torch.uint8, device=job.device))
            torch.empty(spikes[number], dtype=torch.uint8, device=job.device)

        torch.manual_seed(job.rank)
        return model.generate(prompt(job, 8), 8, take_memory).cpu()

    plain, keeping = (
        job.shard(copy.deepcopy(model), gather_for_generation=on)[0] for model in [Writer()] for on in (0, 1)
    )
    need, expected = peak_of(lambda: program(plain))
    with emulator.memory_limit(in_use() + need + int(spare * weights)):
        assert torch.equal(program(keeping), expected)


@pytest.mark.parametrize("seed", [0, 1, *map(full, range(2, 10))])
@pytest.mark.parametrize("settings", [{}, full({"precision": "bf16", "memory": {"cpu_offloading": True}})], ids=str)
def test_a_program_that_fits_without_keeping_fits_with_it_and_draws_the_same_tokens(ranks, seed, settings):
    run(ranks, pressed, EMU, seed, [0, 0, 0.3][seed % 3], **settings)


def too_large(job):
    model, _ = job.prepare(Writer())
    with emulator.memory_limit(in_use() + (1 << 22)), pytest.raises(torch.OutOfMemoryError):
        model.generate(prompt(job), 3, lambda number: torch.empty(number << 22, device=job.device))
    return model.generate(prompt(job), 2).shape


def test_what_cannot_fit_still_runs_out_of_memory(ranks):
    assert run(ranks, too_large, EMU) == [[2, 3]] * 2


def partly(job, shares, first_need=0.0):
    """With room for these shares of the model, by rank. Returns the models sent for a late token: in all, and aside."""
    model, _ = job.prepare(Writer())
    weights, counts = sum(p.nbytes for p in model.parameters()), []

    def each_token(number):
        dist.barrier(devices.host_group())  # or a rank that needs no other might end before that has begun
        counts.append(torch.tensor([zeroshard.stats(model).bytes_sent, sharded_of(model).engine.side.bytes_sent]))

    def prompts_activations(module, args):
        torch.empty(int(first_need * weights) * (len(counts) == 1), dtype=torch.uint8, device=job.device)

    model.head.register_forward_pre_hook(prompts_activations)
    with emulator.memory_limit(in_use() + int(shares[job.rank] * weights)):
        model.generate(prompt(job), 16, each_token)
    dist.barrier(devices.host_group())
    return ((counts[13] - counts[10]) / 3 / weights * 2).tolist()


def test_where_a_part_fits_only_the_rest_is_gathered_again(ranks):
    (alike, _), _ = run(ranks, partly, EMU, (0.9, 0.9))
    assert 0.1 < alike < 0.7
    for roomier in (1.0, 3):  # the ranks come to lack the same units, and share each gather on the device
        (unlike, aside), _ = run(ranks, partly, EMU, (roomier, 0.9))
        assert unlike == pytest.approx(alike, abs=0.05)
        assert aside == 0


def test_units_that_made_room_for_the_prompt_come_back(ranks):
    assert run(ranks, partly, EMU, (1.5, 1.5), 1.0)[0][0] == 0


def under_a_ceiling(job):
    model, _ = job.prepare(Writer())
    weights, cache = sum(p.nbytes for p in model.parameters()), []
    sharded_of(model).engine.unsharder.ceiling = in_use() + (allowed := int(1.8 * weights))
    grow = lambda _: cache.append(torch.empty(weights // 16, dtype=torch.uint8, device=job.device))  # noqa: E731
    before = sent(model)
    peak, _ = peak_of(lambda: model.generate(prompt(job), 20, grow))
    assert peak <= allowed, (peak, allowed)
    assert (models := (sent(model) - before) / weights * 2) < 14, models


def test_it_stays_within_a_budget_that_no_allocator_enforces(ranks):
    run(ranks, under_a_ceiling, EMU)


def on_a_full_host(job):
    model, _ = job.prepare(Writer())
    with mock.patch.object(keeper, "free_bytes", lambda device: 0):
        return traffic(model, lambda: model.generate(prompt(job), 4))


def test_cpu_ranks_keep_nothing_on_a_full_host(ranks):
    assert run(ranks, on_a_full_host, CPU)[0] > 3.5


@pytest.mark.parametrize("files", room._CGROUP_FILES, ids=["version2", "version1"])
def test_a_containers_limit_counts_but_not_its_cache(tmp_path, monkeypatch, files):
    monkeypatch.setattr(room, "_own_cgroups", lambda: [tmp_path / "unlimited", tmp_path])
    for folder, limit in ((tmp_path, "5000"), (tmp_path / "unlimited", "max")):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
        for name, text in ((files[0], limit), (files[1], "3000"), ("memory.stat", f"anon 1\n{files[2]} 400")):
            (folder / name).write_text(text + "\n")
    assert room.free_bytes(torch.device("cpu")) == 2400
