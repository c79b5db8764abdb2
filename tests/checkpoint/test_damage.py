import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import zeroshard
from tests.checkpoint.runs import Model, Run, make_optimizers, rank, same, trained_and_saved
from tests.checkpoint.test_resume import VERSION_1, version_1
from tests.reference import full
from zeroshard import CheckpointError
from zeroshard._checkpoint import describe
from zeroshard._checkpoint.manifest import LARGEST_MANIFEST, MANIFEST, _checksum


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    ranks(2).run(trained_and_saved, path := tmp_path_factory.mktemp("original"), stage=3)
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def refused(path):
    run = Run(4, stage=2).train(1)
    before, random_state = run.state(), torch.get_rng_state()
    with pytest.raises(CheckpointError) as error:
        run.load(path if not isinstance(path, list) else path[rank()])
    assert same(before, run.state()) and torch.equal(random_state, torch.get_rng_state())
    run.train(1)
    return str(error.value)


def error_of(ranks, path):
    (error,) = set(ranks(3).run(refused, path))
    return error


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def replace_with_pipe(file):
    file.unlink()
    os.mkfifo(file)


DAMAGE = {
    "a byte of data": lambda file: flip(file, -file.stat().st_size // 8),
    "a byte of the header": lambda file: flip(file, 40),
    "short": lambda file: os.truncate(file, file.stat().st_size - 1),
    "missing": os.unlink,
    "a pipe": replace_with_pipe,
}


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        (pattern, damage) if (row + column) % 2 else full(pattern, damage)
        for row, pattern in enumerate(["*model-00001*", "*optimizer-00000*", "*rank-00001*", "*.json"])
        for column, damage in enumerate(DAMAGE)
    ],
)
def test_a_damaged_file_is_named_on_all_ranks_before_anything_changes(ranks, path, pattern, damage):
    (file,) = path.glob(pattern)
    DAMAGE[damage](file)
    assert file.name in error_of(ranks, path)
    with pytest.raises(CheckpointError, match=file.name):
        describe(path)


def test_a_damaged_file_changes_nothing_on_a_device(ranks, path):
    (file,) = path.glob("*optimizer-00001*")
    DAMAGE["a byte of data"](file)
    assert all(file.name in error for error in ranks(2, "emu").run(refused, path))


def rewrite(path, change):
    """Change the manifest, and give it a checksum that fits."""
    body = json.loads((path / MANIFEST).read_text())
    del body["xxh3_128"]
    change(body)
    (path / MANIFEST).write_text(json.dumps({**body, "xxh3_128": _checksum(body)}))


FILE = {"size": 1, "xxh3_128": "0"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body.update(version=3, novel=1), "format version 3, newer"),
        (lambda body: body["files"].update({"../other.safetensors": FILE}), "'../other.safetensors' is not"),
        (lambda body: body["files"].update({"/other.safetensors": FILE}), "inside its folder"),
        (lambda body: body.update(token="../other"), "'token'"),
        (lambda body: body["files"].popitem(), "does not list zeroshard-"),
        (lambda body: body.update(ranks=1 << 60), "does not list"),
        (lambda body: body["weights"][0].update(shape=[1 << 40]), "pieces of gain"),
        (lambda body: body["weights"][-1].update(stored_as="float64"), "blocks|unused"),
        (lambda body: body["weights"][0].update(names=["\x1b[2J"]), r"\\x1b"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(ranks, path, change, message):
    rewrite(path, change)
    error = error_of(ranks, path)
    with pytest.raises(CheckpointError, match=message):
        zeroshard.load(path, Model())
    assert str(path) in error and error.isprintable()


def test_an_oversized_or_deeply_nested_manifest_is_refused(path):
    os.truncate(path / MANIFEST, 100 * LARGEST_MANIFEST)
    with pytest.raises(CheckpointError, match="larger than a manifest may be"):
        describe(path)
    (path / MANIFEST).write_text("[" * 1_000_000)
    with pytest.raises(CheckpointError, match="is damaged"):
        describe(path)


def test_ranks_that_load_different_checkpoints_are_refused(ranks, path):
    assert "Rank 2 is not loading what rank 0 is" in error_of(ranks, [path, path, VERSION_1])


def altered(change):
    model = Model()
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Model(24), r"embedding.weight has shape \[23, 7\] in it, and \[24, 7\]"),
        (lambda: altered(lambda model: model.add_module("more", nn.Linear(1, 1))), "checkpoint lacks more.bias"),
        (lambda: altered(lambda model: delattr(model, "unused")), "model lacks unused.bias, unused.weight"),
        (lambda: altered(lambda m: setattr(m.blocks[1].up, "bias", m.blocks[0].up.bias)), "blocks.1.up.bias are tied"),
        (lambda: altered(lambda model: setattr(model, "mean", model.mean.long())), "mean is float32"),
    ],
)
def test_another_model_is_refused_by_the_name_of_a_tensor(original, make, message):
    model = make()
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    with pytest.raises(CheckpointError, match=message):
        zeroshard.load(original, model)
    assert all(torch.equal(parameter, before[name]) for name, parameter in model.named_parameters())


def test_another_optimizer_or_a_model_without_values_is_refused(original, tmp_path):
    model = Model()
    groups = [{"params": model.unused.parameters()}, {"params": model.blocks.parameters()}]
    for optimizer, message in [
        (make_optimizers("sgd", model), "saved with AdamW, not SGD"),
        (torch.optim.AdamW(model.parameters()), "1 parameter groups, but 2"),
        (torch.optim.AdamW(groups), "group 0 .* lacks unused.bias"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            zeroshard.load(original, model, optimizer)
    zeroshard.save(tmp_path, model)
    with pytest.raises(CheckpointError, match="saved with no optimizer"):
        zeroshard.load(tmp_path, model, make_optimizers("sgd", model))
    with pytest.raises(CheckpointError, match="meta device"):
        zeroshard.load(original, model.to("meta"))


def test_no_changed_byte_of_the_manifest_goes_unnoticed(tmp_path):
    manifest = shutil.copytree(VERSION_1, tmp_path / "copy") / MANIFEST
    for position in range(manifest.stat().st_size):
        flip(manifest, position)
        with pytest.raises(CheckpointError, match=MANIFEST):
            describe(manifest.parent)
        flip(manifest, position)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 20) | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=5,
)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def test_a_fuzzed_manifest_is_refused_or_gives_the_saved_weights(tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "copy")
    expected = version_1(path)[0].state_dict()

    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.data(), JSON, st.booleans())
    def check(data, value, deletes):
        def change(body):
            node, key = (found := list(places(body)))[data.draw(st.integers(0, len(found) - 1))]
            node.pop(key) if deletes else node.__setitem__(key, value)

        shutil.copy(VERSION_1 / MANIFEST, path)
        rewrite(path, change)
        try:
            describe(path)
            model, _, _ = version_1(path)
        except CheckpointError as error:
            assert str(error).isprintable() and "failed with" not in str(error)
        else:
            assert same(model.state_dict(), expected)

    check()


def test_describe_tells_what_a_checkpoint_holds(original):
    seen = []
    found = describe(original, progress=lambda *counts: seen.append(counts))
    assert (found.ranks, found.steps, found.optimizers, found.verified) == (2, 3, ["AdamW"], True)
    assert found.parameters == sum(parameter.numel() for parameter in Model().parameters())
    assert found.trainable_parameters == sum(p.numel() for p in Model().parameters() if p.requires_grad)
    assert seen[-1] == (found.size, sum(file.stat().st_size for file in original.glob("*.safetensors")))
