"""Named arrays in .npz and .safetensors files. Nothing is ever unpickled."""

import io
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import NoReturn

import numpy as np
import safetensors.numpy

from attngen.base import checks, dtypes, files
from attngen.base.arrays import Array
from attngen.base.errors import InputError
from attngen.spec import Spec

# A file may always expand to this many bytes, and past that to this many times its size.
FREE_EXPANSION, MAX_RATIO = 4 * 2**30, 20
# Made at import, which also teaches numpy the name that safetensors asks it for.
_BFLOAT16 = dtypes.numpy_dtype("bfloat16")


def read_arrays(path: Path, ignored: Collection[str] = ()) -> dict[str, Array]:
    kind, read = (".safetensors", _safetensors) if _is_safetensors(path) else (".npz", _npz)
    with files.reporting("read", path):
        try:
            return read(path, ignored)
        except (InputError, OSError):
            raise
        except Exception as error:  # The libraries raise a dozen kinds on damage.
            raise InputError(
                f"it is damaged, or no {kind} file ({str(error)[:200]}). Write one with "
                "numpy.savez(path, q=q, k=k, v=v), or with safetensors under that suffix"
            ) from error


def read_tables(path: Path | None, spec: Spec) -> dict[str, Array] | None:
    """What --inputs gives."""
    if path is None:
        return None
    tables = read_arrays(path)
    for name in sorted(tables.keys() - spec.inputs.keys()):
        raise InputError(
            f"{path} holds {checks.shown(name)}, and the spec's tables are: "
            f"{', '.join(spec.inputs) or 'none'}.{checks.nearest(name, spec.inputs)} "
            "--inputs gives nothing else."
        )
    return tables


def refuse_unused(path: Path, name: str, hint: str) -> NoReturn:
    """Going on without it would give a plausible result that is not the one wanted."""
    raise InputError(
        f"{path} holds the array {checks.shown(name)}, which would not be used.{hint} "
        "To go on without it, name it in --ignore."
    )


def write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    if _is_safetensors(path):
        packed = {name: np.ascontiguousarray(x) for name, x in arrays.items()}
        files.write_outputs({path: safetensors.numpy.save(packed)})
        return
    # .npz has no bfloat16, and float32 holds that exactly.
    plain = {k: x.astype(np.float32) if x.dtype == _BFLOAT16 else x for k, x in arrays.items()}
    content = io.BytesIO()
    np.savez(content, **plain)  # type: ignore[arg-type]
    files.write_outputs({path: content.getvalue()})


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _safetensors(path: Path, ignored: Collection[str]) -> dict[str, Array]:
    with safetensors.safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if name not in ignored]  # noqa: SIM118
        return {name: _checked(name, file.get_tensor) for name in names}


def _npz(path: Path, ignored: Collection[str]) -> dict[str, Array]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip is not None
        members = archive.zip.infolist()
        if sum(m.file_size for m in members) > max(FREE_EXPANSION, MAX_RATIO * path.stat().st_size):
            raise InputError(
                f"it expands past the limit of {FREE_EXPANSION >> 30} GiB or {MAX_RATIO} times "
                "its size. If that is meant, save it without compression"
            )
        # numpy stops where an array's shape says, which may be before the checksum is compared.
        if damaged := archive.zip.testzip():
            raise InputError(f"its member {checks.shown(damaged)} is damaged")
        # No checksum covers the directory, where one wrong length hides the arrays that follow.
        if any(b"PK\x01\x02" in member.comment + member.extra for member in members):
            raise InputError("its list of arrays is damaged")
        # Zip tools add other files, and macOS adds a ._q.npy for each q.npy.
        paths = [PurePosixPath(member.filename) for member in members]
        names = [str(p)[:-4] for p in paths if p.suffix == ".npy" and not p.name.startswith("._")]
        return {name: _checked(name, archive.__getitem__) for name in names if name not in ignored}


def _checked(name: str, read: Callable[[str], Array]) -> Array:
    try:
        array = read(name)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"the array {checks.shown(name)} is damaged or of a type that is not read "
            f"({str(error)[:200]}). Save it as plain numbers, or leave it out"
        ) from error
    if array.dtype == np.dtype("V2"):  # numpy saves bfloat16 as two bytes of no type.
        return array.view(_BFLOAT16)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
