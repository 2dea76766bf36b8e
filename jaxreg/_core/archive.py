"""Files of arrays and a JSON header, with a format version, no pickle, and an atomic write."""

import contextlib
import json
import os
import shutil
import stat
import uuid
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 3
_HEADER = "jaxreg"


def stored_name(kind: type) -> str:
    """What files and digests call a class. One that is renamed keeps it as an attribute."""
    return str(getattr(kind, "_stored_name", kind.__name__))


def write_archive(file: Any, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write to a binary stream, or to a path, which keeps its old contents until all is done."""
    if hasattr(file, "write"):
        text = json.dumps({"version": VERSION, **header}).encode()
        np.savez(file, allow_pickle=False, **{_HEADER: np.frombuffer(text, np.uint8), **arrays})
        return
    _publish(file, header, arrays, Path.replace)


def claim_archive(file: Path, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write a file unless it is there. Of several writers at once, exactly one succeeds."""
    if not file.exists():
        with contextlib.suppress(FileExistsError):
            _publish(file, header, arrays, _link)


def _link(draft: Path, path: Path) -> None:
    """Unlike a rename, this never overwrites; unlike a lock, it leaves nothing stale if killed."""
    try:
        os.link(draft, path)
    except OSError:  # some file systems have no links
        with open(draft, "rb") as source, open(path, "xb") as target:
            shutil.copyfileobj(source, target)


def _publish(
    file: Any,
    header: Mapping[str, Any],
    arrays: Mapping[str, Any],
    move: Callable[[Path, Path], Any],
) -> None:
    path = Path(file).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        old = path.stat() if path.exists() else None
        mode = 0o666 if old is None else 0o600
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            write_archive(stream, header, arrays)
            stream.flush()
            os.fsync(stream.fileno())
        if old is not None:
            _inherit_access(draft, old)
        move(draft, path)
    except OSError as error:  # name the user's file, not the draft
        raise type(error)(error.errno, error.strerror, str(file)) from error
    finally:
        draft.unlink(missing_ok=True)


def _inherit_access(draft: Path, old: os.stat_result) -> None:
    """Give the draft the owner, group and mode of the file that it replaces, as far as allowed."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(draft, owner, group)
    withheld = 0 if draft.stat().st_gid == old.st_gid else stat.S_IRWXG
    with contextlib.suppress(OSError):  # some file systems have no modes
        draft.chmod(stat.S_IMODE(old.st_mode) & ~withheld)


def read_archive(file: Any, part: str) -> tuple[Any, dict[str, np.ndarray]]:
    """The header's entry ``part``, and the arrays."""
    if not hasattr(file, "read"):
        with open(file, "rb") as stream:
            return read_archive(stream, part)
    name = getattr(file, "name", "the file")
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(archive[_HEADER].tobytes())
            if (version := header["version"]) <= VERSION:
                return header[part], {key: archive[key] for key in archive if key != _HEADER}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{name} is not a {part} of jaxreg") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"{name} is truncated, damaged or not a .npz file: {error}") from error
    raise ValueError(f"{name} has format version {version}, newer than {VERSION}; upgrade jaxreg")
