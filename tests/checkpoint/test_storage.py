"""Other jobs at work in the folder, file systems that lack a call, and manifests that are too much."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from torch import nn

import zeroshard
from tests.checkpoint.runs import Run, rank, same, trained_and_saved
from tests.reference import full
from zeroshard import CheckpointError
from zeroshard._checkpoint import describe
from zeroshard._checkpoint.manifest import MANIFEST


@pytest.fixture(scope="module")
def two_saves(ranks, tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("old", "new")]
    return {path: ranks(3).run(trained_and_saved, path, 2, seed, stage=3)[0] for seed, path in enumerate(folders)}


def save_over(path, new):
    """What another job's save does to the folder, in its order."""
    old = list(path.glob("*.safetensors"))
    for file in new.glob("*.safetensors"):
        shutil.copy(file, path)
    os.replace(shutil.copy(new / MANIFEST, path / "draft"), path / MANIFEST)
    for file in old:
        file.unlink()


def loads_while_another_job_saves(path, new, moment):
    """The save comes before the last rank's open or read of this number. Also returns how many of those there were."""
    run, calls = Run(4, stage=2).train(1), []
    before = run.state()

    def counted(function):
        def call(*arguments):
            calls.append(function)
            if rank() == 1 and len(calls) == moment:
                save_over(path, new)
            return function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", counted(os.preadv))
        patch.setattr("zeroshard._checkpoint.files._open", counted(zeroshard._checkpoint.files._open))
        try:
            run.load(path)
        except CheckpointError as error:
            patch.undo()
            assert same(run.state(), before) and "ry again" in str(error)
            return None, len(calls)
    return run.state(), len(calls)


@pytest.mark.parametrize("moments", [8, full(1000)])
def test_a_load_beside_another_jobs_save_is_all_or_nothing(ranks, two_saves, tmp_path, moments):
    (old, expected), (new, _) = two_saves.items()
    calls = ranks(2).run(loads_while_another_job_saves, old, new, 0)[1][1]
    outcomes = set()
    for moment in range(1, calls + 1, max(calls // moments, 1)):
        path = shutil.copytree(old, tmp_path / str(moment))
        (first, _), (second, _) = ranks(2).run(loads_while_another_job_saves, path, new, moment)
        assert (first is None and second is None) or same(first, expected)
        assert describe(path).saved_at == describe(new).saved_at
        outcomes.add(first is None)
    assert outcomes == {True, False}


def like_a_bucket(patch, lacks):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def open_once(path, mode="r", *arguments, original=Path.open, **options):
        return refuse() if "+" in mode else original(path, mode, *arguments, **options)

    def rename_to_new_names(source, target, original=os.replace):
        return refuse() if os.path.exists(target) else original(source, target)

    patch.setattr(
        *{
            "reopen": (Path, "open", open_once),
            "rename": (os, "replace", refuse),
            "replace": (os, "replace", rename_to_new_names),
        }[lacks]
    )
    patch.setattr(os, "fsync", lambda descriptor: os.path.isdir(descriptor) or pytest.fail("Data was written."))


def saves_to_a_bucket(path, lacks, blocking):
    run = Run(stage=3).train(1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError) as error:
        like_a_bucket(patch, lacks)
        run.save(path, blocking=blocking)
    return str(error.value)


@pytest.mark.parametrize(("lacks", "blocking"), [("reopen", True), ("rename", False), ("replace", True)])
def test_a_save_to_a_mounted_bucket_says_so_before_it_writes(ranks, two_saves, tmp_path, lacks, blocking):
    path = shutil.copytree(next(iter(two_saves)), tmp_path / "checkpoint")
    before = sorted(os.listdir(path))
    (error,) = set(ranks(2).run(saves_to_a_bucket, path, lacks, blocking))
    assert f"Cannot {lacks.replace('replace', 'rename')} a file" in error and "mounted bucket" in error
    assert sorted(os.listdir(path)) == before and describe(path).verified


def test_an_export_to_a_mounted_bucket_says_so_before_it_writes(tmp_path, monkeypatch):
    like_a_bucket(monkeypatch, "rename")
    with pytest.raises(CheckpointError, match="mounted bucket"):
        zeroshard.export(nn.Linear(2, 2), tmp_path)
    assert not os.listdir(tmp_path)


def keys(count):
    return dict.fromkeys(map("{:x}".format, range(count)), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        full(lambda body: body.update(keys(2_000_000)), "more than 100 fields"),
        (lambda body: body.update(keys(101)), "more than 100 fields"),
        (lambda body: body["weights"][0].update(keys(100_000)), "'0' is not one of its 8 fields"),
        (lambda body: body["files"].update(keys(100_000)), "valid dictionary"),
        full(lambda body: body["files"].update(keys(300_000)), "more than 262144 files"),
        (lambda body: body.update(weights=[{}] * 100_000), "Field required"),
        (lambda body: body["weights"][0].update(pieces=[[]] * 100_000), "Field required"),
        (lambda body: body["weights"][0].update(shape=["x"] * 100_000), "at most 64|valid integer"),
        (lambda body: body.update(weights=[0] * 5_000_001), "more than 5000000 JSON values"),
    ],
)
def test_a_manifest_full_of_faults_is_refused_at_the_first(tmp_path, change, message):
    zeroshard.save(tmp_path, model := nn.Linear(2, 2))
    change(body := json.loads((tmp_path / MANIFEST).read_text()))
    (tmp_path / MANIFEST).write_text(json.dumps(body, separators=(",", ":")))
    with pytest.raises(CheckpointError, match=message) as error:
        zeroshard.load(tmp_path, model)
    assert len(str(error.value)) < 1000
