"""Arrays in .npz files. Nothing is ever unpickled."""

import io
import tokenize
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from attngen import checks, dtypes, files
from attngen.arrays import Array
from attngen.errors import InputError

# A file may always expand to this many bytes, and past that to this many times its size.
FREE_EXPANSION, MAX_RATIO = 4 * 2**30, 20
# Made at import, which also teaches numpy the name for the commands that handle arrays.
_BFLOAT16 = dtypes.numpy_dtype("bfloat16")
_DIRECTORY_ENTRY = b"PK\x01\x02"
_HOW_TO_SAVE = "Write one with numpy.savez(path, q=q, k=k, v=v)"
# What zipfile and numpy raise on damage, beside OSError and ValueError.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(SyntaxError, tokenize.TokenError, TypeError, OverflowError, MemoryError),
)


def read_npz(path: Path) -> dict[str, Array]:
    with files.reporting("read", path), path.open("rb") as file:
        _check_kind(file)
        try:
            with zipfile.ZipFile(file) as archive:
                members = _members(archive, path.stat().st_size)
                return {name: _array(archive, name, member) for name, member in members.items()}
        except _DAMAGE as error:
            raise InputError(f"it is damaged or cut short ({error})") from error


def write_npz(path: Path, arrays: dict[str, Array]) -> None:
    """The format has no bfloat16, so that is written as float32, which holds it exactly."""
    plain = {
        k: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for k, x in arrays.items()
    }
    content = io.BytesIO()
    np.savez(content, **plain)  # type: ignore[arg-type]
    files.write_output(path, content.getvalue())


def _check_kind(file: BinaryIO) -> None:
    start = file.read(len(np.lib.format.MAGIC_PREFIX))
    file.seek(0)
    if start == np.lib.format.MAGIC_PREFIX:
        raise InputError(f"it is an .npy file of one array, not an .npz file. {_HOW_TO_SAVE}")
    if not start.startswith(b"PK"):
        raise InputError(f"it is {'not' if start else 'empty, not'} an .npz file. {_HOW_TO_SAVE}")


def _members(archive: zipfile.ZipFile, file_bytes: int) -> dict[str, zipfile.ZipInfo]:
    """Zip tools may add folders and other files, and macOS adds a ._q.npy for each q.npy."""
    paths = {member: PurePosixPath(member.filename) for member in archive.infolist()}
    for member in paths:
        # No checksum covers the zip's directory, and damage there would hide an array.
        archive.open(member).close()
        if _DIRECTORY_ENTRY in member.comment + member.extra:
            raise zipfile.BadZipFile("its entries overlap")
    members = [m for m, p in paths.items() if p.suffix == ".npy" and not p.name.startswith("._")]
    if paths and not members:
        raise InputError(f"it is a zip of other things, not an .npz file. {_HOW_TO_SAVE}")
    # zipfile holds only these two to the size that they declare.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise InputError(f"it is not compressed as .npz files are. {_HOW_TO_SAVE}")
    if (total := sum(m.file_size for m in members)) > max(FREE_EXPANSION, MAX_RATIO * file_bytes):
        raise InputError(
            f"it expands to {total / 2**30:.1f} GiB, over the limit of {FREE_EXPANSION >> 30} GiB "
            f"or {MAX_RATIO} times its size. If that is meant, save it without compression"
        )
    return {member.filename.removesuffix(".npy"): member for member in members}


def _array(archive: zipfile.ZipFile, name: str, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as stream:
        try:
            array = np.lib.format.read_array(stream, allow_pickle=False)
        except ValueError as error:
            cause = (
                "holds Python objects, such as None or a ragged list, and nothing is unpickled. "
                "Save it as numbers, or leave it out"
                if "allow_pickle=False" in str(error)
                else f"is damaged ({str(error).splitlines()[0][:200]})"
            )
            raise InputError(f"the array {checks.shown(name)} {cause}") from error
        # zipfile compares the checksum only once it reaches the end.
        if stream.read(1):
            raise InputError(f"the array {checks.shown(name)} is damaged (it outruns its shape)")
    if array.dtype == np.dtype("V2"):  # numpy saves bfloat16 as two bytes of no type.
        return array.view(_BFLOAT16)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
