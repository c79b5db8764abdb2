"""Copies of weights do not pass for the weights: in a `state_dict()`, on their way to another rank, or in a child."""

import io
import os
import pickle
import signal
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from tests import devices
from tests.loops.outcomes import each_case, right_or_refused
from tests.loops.setups import at_each_stage
from tests.models import WIDTH, Net, TiedNet, loss_of, train
from tests.reference import compare, run
from zeroshard import UnsupportedError


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder of `torch.distributed.checkpoint`'s."""
    folder = tmp_path_factory.mktemp("dcp")
    with warnings.catch_warnings(action="ignore"):
        dcp.save(Net(depth=2).state_dict(), checkpoint_id=folder, no_dist=True)
    return folder


def load_in_place(state, folder):
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=folder, no_dist=True)


WRITES = {
    "dcp.load": load_in_place,
    "copy_": lambda state, _: state["head.weight"].copy_(torch.full((3, WIDTH), 0.25)),
    "an index": lambda state, _: state["head.weight"].__setitem__(1, 0.5),
    "a view": lambda state, _: state["head.weight"].view(-1)[:9].zero_(),
    "data": lambda state, _: state["head.weight"].data.mul_(2),
    "foreach": lambda state, _: torch._foreach_mul_(list(state.values()), 0.5),
}


def writes_to_a_state_dict(job, case, folder, loads_it):
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=1)
    WRITES[case](state := model.state_dict(), folder)
    if loads_it:
        model.load_state_dict(state)
    del state
    return train(job, model, optimizer, steps=2), model


@each_case(WRITES)
def test_a_write_to_a_state_dict_reaches_the_model_or_is_refused(ranks, case, setup, stored):
    naming = "sharded_state_dict" if case == "dcp.load" else r"\w\.(weight|bias)"
    right_or_refused(ranks, writes_to_a_state_dict, setup, case, stored, False, naming=naming)


def writes_to_a_kept_state_dict(job, case):
    model, optimizer = job.prepare(Net(depth=2))
    state = model.state_dict()
    for _ in range(3):
        train(job, model, optimizer, steps=1)
        WRITES[case](state, None)
    return train(job, model, optimizer), model


@each_case(["data"])
def test_so_does_a_write_to_one_that_is_kept_over_steps(ranks, case, setup):
    right_or_refused(ranks, writes_to_a_kept_state_dict, setup, case, naming=r"head\.weight")


@each_case(["dcp.load", "an index", "data"])
def test_a_state_dict_may_be_filled_or_edited_and_then_loaded(ranks, case, setup, stored):
    compare(ranks, writes_to_a_state_dict, setup, case, stored, True)


def stores_a_state_dict(job):
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=1)
    state = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.save(state, file := io.BytesIO())
    assert b"zeroshard" not in file.getvalue()
    file.seek(0)
    arrays = [torch.tensor(value.numpy()) for value in state.values()]
    return torch.load(file, weights_only=True), safetensors.torch.load(safetensors.torch.save(state)), arrays


@at_each_stage
def test_a_state_dict_holds_whole_real_tensors(ranks, setup):
    compare(ranks, stores_a_state_dict, setup)


def assign_data(model, grown):
    """As `resize_token_embeddings` does."""
    model.embedding.weight.data = grown


def assign_a_parameter(model, grown):
    model.embedding.weight = model.head.weight = nn.Parameter(grown)


def assign_a_module(model, grown):
    model.embedding = nn.Embedding.from_pretrained(grown, freeze=False)


def resize_in_place(model, grown):
    model.embedding.weight.requires_grad_(False).resize_(grown.shape).copy_(grown).requires_grad_(True)


RESIZINGS = {way.__name__: way for way in (assign_data, assign_a_parameter, assign_a_module, resize_in_place)}


def grows_the_vocabulary(job, case):
    model, optimizer = job.prepare(TiedNet())
    old = model.embedding.weight.detach().clone()
    RESIZINGS[case](model, torch.cat([old, old[:2] / 2]))
    for _ in range(2):
        job.backward(model(torch.tensor([job.rank, model.VOCABULARY + 1], device=job.device)).square().mean())
        optimizer.step()
        model.zero_grad()
    return model


@each_case(RESIZINGS)
def test_an_embedding_that_grows_after_shard_trains_or_is_refused(ranks, case, setup):
    right_or_refused(ranks, grows_the_vocabulary, setup, case, naming=r"(embedding|head)\.weight")


def shrinks_the_head(job, case):
    model, optimizer = job.prepare(Net(depth=2))
    for parameter in model.head.parameters():
        parameter.data = parameter.data[:2]
    return train(job, model, optimizer), model


@each_case(["by a slice"])
def test_a_layer_that_shrinks_after_shard_trains_or_is_refused(ranks, case, setup):
    right_or_refused(ranks, shrinks_the_head, setup, case, naming=r"head\.(weight|bias)")


def resizes_token_embeddings(job):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=11, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model, optimizer = job.prepare(GPT2LMHeadModel(config).eval())
    torch.manual_seed(0)
    model.resize_token_embeddings(13, mean_resizing=False)
    job.backward(model(torch.tensor([[job.rank, 12]], device=job.device)).logits.square().mean())
    optimizer.step()
    return model


@pytest.mark.full
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_resize_token_embeddings_after_shard_works_or_is_refused(ranks, stage):
    pytest.importorskip("transformers")
    right_or_refused(ranks, resizes_token_embeddings, {"ranks": 2, "stage": stage}, naming=r"(wte|lm_head)\.weight")


SOURCES = {
    "data": lambda parameter: parameter.data,
    "detached": lambda parameter: parameter.detach(),
    "gradient": lambda parameter: parameter.grad,
    "asynchronous": lambda parameter: parameter.data,
}


def feeds_a_server(job, case):
    """Ranks 0 and 1 train, and rank 0 sends to rank 2. That one trains a plain model, and so knows what must come."""
    trainers, link = dist.new_group([0, 1]), dist.new_group([0, 2])
    torch.manual_seed(0)
    model = Net(depth=2).to(job.device)
    optimizer = job.optimizer(model.parameters())
    if job.rank < 2:
        job.shard(model, optimizer, process_group=trainers)
    for _ in range(2):
        train(job, model, optimizer, steps=1)
        loss_of(model, job).backward()
        for parameter in model.parameters() if job.rank != 1 else ():
            own = SOURCES[case](parameter)
            tensor = own if job.rank == 0 else torch.empty_like(own)
            if work := dist.broadcast(tensor, 0, group=link, async_op=case == "asynchronous"):
                work.wait()
            if job.rank == 2:
                torch.testing.assert_close(tensor, own, rtol=2e-4, atol=2e-5)
    dist.barrier(devices.host_group())


@each_case(SOURCES)
def test_one_trainer_alone_may_broadcast_weights_to_a_rank_that_does_not_train(ranks, case, setup):
    run(ranks, feeds_a_server, setup | {"ranks": 3}, case)


def overwrite(model):
    model.head.weight.data.fill_(7)
    return model.head.weight.detach().clone()


def gradient_of_the_input(model):
    model(x := torch.ones(2, WIDTH, requires_grad=True)).sum().backward()
    return x.grad


IN_A_CHILD = {
    "runs backward": gradient_of_the_input,
    "reads": lambda model: model.head.weight.detach().clone(),
    "runs forward": lambda model: model(torch.ones(2, WIDTH)).detach(),
    "takes a state_dict": lambda model: model.state_dict()["head.weight"].clone(),
    "writes": overwrite,
}


def forks(job, case):
    """The child acts once its parent has made another step."""
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=1)
    expected = torch.full((3, WIDTH), 7.0) if case == "writes" else IN_A_CHILD[case](model)
    model.zero_grad()
    (wait, go), (answers, answer) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            os.read(wait, 1)
            try:
                found = IN_A_CHILD[case](model).tolist()
            except Exception as error:
                found = error
            os.write(answer, pickle.dumps(found))
        finally:
            os._exit(0)
    os.close(answer)
    train(job, model, optimizer, steps=1)
    os.write(go, b"!")
    os.waitpid(child, 0)
    found = pickle.loads(os.read(answers, 1 << 16) or pickle.dumps("The child hung or crashed"))
    for end in (wait, go, answers):
        os.close(end)
    refused = isinstance(found, UnsupportedError) and (".weight" in str(found) or ".bias" in str(found))
    assert refused or found == expected.tolist(), found
    return train(job, model, optimizer, steps=1), model


@each_case(IN_A_CHILD, where=lambda setup: "device" not in setup)
def test_a_forked_child_has_the_weights_of_the_forks_moment_or_is_refused(ranks, case, setup):
    compare(ranks, forks, setup, case)


@pytest.mark.parametrize("case", ["reads", "writes", "runs backward"])
def test_so_has_one_whose_parent_keeps_its_weights_in_a_file(ranks, case, tmp_path):
    compare(ranks, forks, {"ranks": 1, "stage": 3}, case, memory={"offload_dir": str(tmp_path)})
