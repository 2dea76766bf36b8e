"""Files of arrays and a JSON header, with a format version, no pickle, and an atomic write."""

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1
_HEADER = "jaxreg"


def write_archive(file: Any, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write to a binary stream, or to a path, which keeps its old contents until all is done."""
    if hasattr(file, "write"):
        text = json.dumps({"version": VERSION, **header}).encode()
        np.savez(file, allow_pickle=False, **{_HEADER: np.frombuffer(text, np.uint8), **arrays})
        return
    path = Path(file).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open(draft, "xb") as stream:
            write_archive(stream, header, arrays)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:  # name the user's file, not the draft
        raise type(error)(error.errno, error.strerror, str(file)) from error
    finally:
        draft.unlink(missing_ok=True)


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
