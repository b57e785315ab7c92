"""Arrays in .npz files. Nothing is ever unpickled."""

import io
import zipfile
import zlib
from pathlib import Path

import numpy as np

from attngen import dtypes, files
from attngen.arrays import Array
from attngen.errors import InputError


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError("it is not an .npz file; write one with numpy.savez")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: _restored(np.asarray(archive[name])) for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def write_npz(path: Path, arrays: dict[str, Array]) -> None:
    """The format has no bfloat16, so that is written as float32, which holds it exactly."""
    plain = {
        k: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for k, x in arrays.items()
    }
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **plain)
    files.write_output(path, content.getvalue())


def _restored(array: Array) -> Array:
    """numpy saves bfloat16 as two bytes of no type."""
    return array.view(dtypes.numpy_dtype("bfloat16")) if array.dtype == np.dtype("V2") else array
