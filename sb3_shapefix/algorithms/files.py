"""Finding saved files, and replacing them so that the old one survives any failure."""

import contextlib
import io
import os
import pickle
import re
import secrets
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

from sb3_shapefix.errors import CheckpointError

PathOrFile = str | Path | io.BufferedIOBase


def find(path: PathOrFile, suffix: str) -> PathOrFile:
    """Add ``suffix`` if that names the file. Upstream does not try this when a folder has the bare name."""
    if isinstance(path, str | Path) and not os.path.isfile(path) and os.path.isfile(f"{path}.{suffix}"):
        return f"{path}.{suffix}"
    return path


@contextlib.contextmanager
def naming_damage(path: object, content: str) -> Iterator[None]:
    """Turn the failure to read a damaged file into an error that names it."""
    try:
        yield
    except Exception as error:
        if not isinstance(error.__cause__ or error, zipfile.BadZipFile | pickle.UnpicklingError | EOFError):
            raise
        if refused := re.search(r"Unsupported (?:global: GLOBAL|class) ([\w.]+)", str(error)):
            raise CheckpointError(
                f"The file {path} has a {refused[1]} among its weights or optimizer settings, and torch loads only "
                "tensors and plain values from there. If you trust the file, allow that name with "
                "torch.serialization.add_safe_globals, and load it again."
            ) from error
        raise CheckpointError(
            f"The file {path} is cut off, damaged, or not a saved {content}. Copy it again, or load an earlier one."
        ) from error


def _destination(path: Path, suffix: str) -> Path:
    """The file that upstream would write for ``path``."""
    if not path.suffix:
        path = Path(f"{path}.{suffix}")
    while path.is_dir():
        warnings.warn(f"Path '{path}' is a folder, so the file is saved as {path}_2", stacklevel=5)
        path = Path(f"{path}_2")
    if not path.parent.exists():
        warnings.warn(f"Path '{path.parent}' does not exist, and is created", stacklevel=5)
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextlib.contextmanager
def replacing(path: PathOrFile, suffix: str) -> Iterator[PathOrFile]:
    """Yield a file to write to. It takes the place of ``path`` only once it is complete and on disk."""
    if not isinstance(path, str | Path):
        yield path
        return
    named = _destination(Path(path), suffix)
    target = named.resolve()  # a symlink stays, and its target is replaced
    if named.exists() and not (named.is_file() and os.access(target.parent, os.W_OK)):
        # A pipe, a device or a file in a read-only folder cannot be swapped. At least have all bytes first.
        with io.BytesIO() as memory:
            yield memory
            named.write_bytes(memory.getvalue())
        return
    if target.exists():
        target.open("ab").close()  # a write-protected file raises, as it does upstream
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                _copy_access(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    _move(draft, target)


def _move(draft: Path, target: Path) -> None:
    try:
        draft.replace(target)
    except OSError:  # A file that is a mount point, or open on Windows, can still be written to.
        try:
            shutil.copyfile(draft, target)
        except OSError as error:
            raise OSError(
                error.errno, f"{error.strerror}. The complete file is kept as {draft}", str(target)
            ) from error
        draft.unlink()


def _copy_access(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, old.stat().st_gid), (old.stat().st_uid, -1)):
            with contextlib.suppress(OSError):  # not every user may give a file away
                os.chown(new, *owner)
    with contextlib.suppress(OSError):  # nor does every file system have modes
        shutil.copymode(old, new)
