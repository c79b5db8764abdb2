"""A checkpoint's folder, and a folder of checkpoints. Other people's files may lie in both, and are left alone.

A save makes a blank draft, writes its data files, fills the draft, and renames it to the manifest. That rename is
the one moment at which the old checkpoint becomes the new.
"""

import errno
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from zeroshard._checkpoint.files import naming
from zeroshard._checkpoint.manifest import DATA_FILE, DRAFT_FILE, MANIFEST, Manifest, draft_name, read_manifest
from zeroshard._errors import CheckpointError, ConfigError

StrPath = str | os.PathLike[str]

_log = logging.getLogger("zeroshard")


def as_folder(path: StrPath, argument: str) -> Path:
    """Absolute, since the working directory may change under a background save."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text or "://" in text:
        raise ConfigError(f"{argument} must be the path of a folder on a mounted file system, not {path!r:.200}.")
    return Path(os.path.expanduser(text)).absolute()


def tokens_in(folder: Path) -> set[str]:
    """Of the saves that have files there."""
    with suppress(OSError):
        matches = (DATA_FILE.fullmatch(name) or DRAFT_FILE.fullmatch(name) for name in os.listdir(folder))
        return {match["token"] for match in matches if match}
    return set()


def begin(folder: Path, token: str) -> None:
    with naming(folder, "write to"):
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for path in made:
            sync(path.parent)
        sweep(folder)  # what a killed save left may be what fills the disk
        trial = folder / draft_name(secrets.token_hex(8))
        rehearse(trial, folder / draft_name(token), reopens=True, replaces=(folder / MANIFEST).exists())


def rehearse(trial: Path, target: Path, *, reopens: bool, replaces: bool) -> None:
    """Make `target` by the steps that will later commit the data. A mounted bucket fails them, and had better now."""
    try:
        trial.touch(exist_ok=False)
        if replaces:
            target.touch(exist_ok=False)
        step = "reopen a file for writing"
        try:
            if reopens:
                with trial.open("r+b") as file:
                    file.write(b" ")
            step = "rename a file"
            os.replace(trial, target)
        except OSError as error:
            raise CheckpointError(
                f"Cannot {step} in {target.parent}: {error.strerror or error}. Without that, a crash could leave half "
                "of the files, so none was written. If it is a mounted bucket, write to a disk and copy the folder."
            ) from error
    except (OSError, CheckpointError):
        for path in (trial, target):
            with suppress(OSError):
                path.unlink()
        raise


def commit(folder: Path, manifest: Manifest) -> None:
    draft = folder / draft_name(manifest.token)
    with naming(draft, "write"):
        with draft.open("r+b") as file:
            file.write(manifest.encode())
            file.flush()
            os.fsync(file.fileno())
        sync(folder)
        os.replace(draft, folder / MANIFEST)
        sync(folder)


def sweep(folder: Path) -> None:
    """Delete our files that the manifest does not list. Whatever stays is tried again by the next save.

    Drafts go before the manifest is read, so another job's save to this path has either committed, or cannot.
    """
    with suppress(OSError, CheckpointError):
        names = os.listdir(folder)
        for name in filter(DRAFT_FILE.fullmatch, names):
            os.unlink(folder / name)
        listed = read_manifest(folder).files if MANIFEST in os.listdir(folder) else {}
        for name in filter(DATA_FILE.fullmatch, names):
            if name not in listed:
                os.unlink(folder / name)


def checkpoints_in(parent: Path) -> list[Path]:
    """The whole checkpoints among a folder's children, oldest first."""
    found = []
    with naming(parent, "read"):
        children = list(parent.iterdir()) if parent.exists() else []
    for child in children:
        if os.path.exists(child / MANIFEST):
            try:
                found.append((read_manifest(child).saved_at_ns, not child.is_symlink(), child))
            except CheckpointError as error:
                _log.warning("Passing over a checkpoint. %s", error)
    return [child for *_, child in sorted(found)]


def prune(newest: Path, keep: int) -> None:
    """Of `newest` and its siblings keep the last `keep` checkpoints. A link is neither counted nor followed."""
    try:
        others = [path for path in checkpoints_in(newest.parent) if not (path.is_symlink() or path.samefile(newest))]
        surplus = max(len(others) + 1 - keep, 0)
        horizon = ([*others, newest][surplus] / MANIFEST).stat().st_mtime_ns
        for folder in others[:surplus]:
            os.unlink(folder / MANIFEST)
            sync(folder)
            _clear(folder)
        for folder in newest.parent.iterdir():
            if _abandoned_before(folder, horizon):
                _clear(folder)
    except (OSError, CheckpointError) as error:
        _log.warning("%s is saved, but older checkpoints could not be deleted: %s", newest, error)


def sync(folder: Path) -> None:
    """Bring the folder's list of names to the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems have no such call
            raise
    finally:
        os.close(descriptor)


def _clear(folder: Path) -> None:
    sweep(folder)
    with suppress(OSError):  # it holds someone else's files
        folder.rmdir()


def _abandoned_before(folder: Path, horizon: int) -> bool:
    """Whether it holds only what a killed save or deletion left, older than every checkpoint that is kept."""
    with suppress(OSError):
        if not (folder.is_symlink() or os.path.lexists(folder / MANIFEST)):
            ours = [name for name in os.listdir(folder) if DATA_FILE.fullmatch(name) or DRAFT_FILE.fullmatch(name)]
            return bool(ours) and all((folder / name).stat().st_mtime_ns < horizon for name in ours)
    return False
