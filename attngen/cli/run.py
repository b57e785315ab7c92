"""The command that starts from arrays: run."""

import os
from pathlib import Path
from typing import Any

import click
import numpy as np

from attngen.api import attention as api
from attngen.api.attending import describe
from attngen.base import checks, dtypes
from attngen.base.arrays import Array
from attngen.base.errors import InputError
from attngen.calls.against_spec import SPEC_KEYWORDS
from attngen.cli import EXIT_CHECK_FAILED
from attngen.cli.array_files import read_arrays, refuse_unused, write_arrays
from attngen.cli.flags import ignore_flag, kernel_flags, q_offset_flag
from attngen.cli.request import read_flags
from attngen.oracle.tolerance import expect
from attngen.spec import Spec
from attngen.spec.operands import ARRAY_KEYWORDS

_PER_CALL = (*ARRAY_KEYWORDS, "scale")
# Fields that the arrays decide, so that a flag or a spec can only confirm them.
_READ_OFF_ARRAYS = ("head_dim", "v_head_dim", "q_heads_per_kv", "sinks")


@click.command()
@click.argument("source", metavar="IN", type=Path)
@click.option("-o", "--output", type=Path, metavar="OUT", required=True)
@q_offset_flag
@ignore_flag
@click.option("--check", is_flag=True, help="Compare the result with the oracle.")
@kernel_flags
def run(
    source: Path,
    output: Path,
    q_offset: int | str | None,
    ignore: list[str] | None,
    check: bool,
    **flags: Any,
) -> None:
    """Run attention on the arrays q, k and v of an .npz or .safetensors file, and write `out`.

    Per-call arrays, such as kv_lens, and a spec's tables are taken from the file by name, and any
    other array is refused. --dtype converts q, k and v, and `--takes lse` writes `lse` as well.
    """
    request, arrays = read_flags(flags), read_arrays(source, ignore or ())
    fields, declared = request.fields, request.spec
    if os.path.exists(output) and output.samefile(source):
        raise InputError(f"{output} is the input file. Write the result to another.")
    sides = "k" if declared.v_in_k else "kv"
    if missing := [name for name in ("q", *sides, *declared.inputs) if name not in arrays]:
        hint = " Name the arrays, as in numpy.savez(path, q=q, k=k, v=v)." * ("arr_0" in arrays)
        raise InputError(
            f"{source} lacks {', '.join(missing)}; it holds "
            f"{', '.join(map(checks.shown, arrays)) or 'nothing'}.{hint}"
        )
    if declared.v_in_k and "v" in arrays:
        refuse_unused(source, "v", " With --v-in-k the values are columns of k.")
    q = _converted("q", arrays["q"], fields.get("dtype"))
    k, v = (_cache(name, arrays[name], fields) if name in sides else None for name in "kv")

    options = {name: fields.get(name) for name in (*SPEC_KEYWORDS, "scale")}
    options["kv_dtype"] = fields.get("kv_dtype")
    options["v_head_dim"] = declared.v_head_dim if declared.v_in_k else None
    options["inputs"] = {name: arrays[name] for name in declared.inputs}
    options |= _per_call(source, arrays, request.spec, flags)
    if fields.get("bias_dtype") and "bias" in options:
        options["bias"] = _converted("bias", arrays["bias"], declared.bias_dtype or "float32")
    if flags["scale"] is not None:
        options["scale"] = flags["scale"]
    if q_offset is not None:
        options["q_offset"] = q_offset
    spec, call = describe(q, k, v, options)
    _check_agreement(source, fields, spec, options)

    if "lse" in declared.takes:
        state = api.attention_state(q, k, v, **options, **request.placement)
        results = {"out": state.out, "lse": state.lse}
    else:
        results = {"out": api.attention(q, k, v, **options, **request.placement)}
    write_arrays(output, results)
    click.echo(f"Wrote {' and '.join(results)} {results['out'].shape} to {output}", err=True)
    if check:
        share = expect(spec, call, tight=False).share_used(*results.values())
        click.echo(f"{'ok' if share <= 1 else 'FAIL'}: {share:.2f} of the tolerance")
        if share > 1:
            raise SystemExit(EXIT_CHECK_FAILED)


def _cache(name: str, array: Array, fields: dict[str, Any]) -> Array:
    """Floats are converted to a float type. Quantized arrays come as they are stored."""
    stored = dtypes.name_of(fields["kv_dtype"]) if fields.get("kv_dtype") else fields.get("dtype")
    return _converted(name, array, stored) if stored in (None, *dtypes.KERNEL_DTYPES) else array


def _converted(name: str, array: Array, dtype: str | None) -> Array:
    if dtypes.table_dtype(array.dtype.name) != "float32":
        raise InputError(f"{name} must hold floats; found {array.dtype}.")
    if dtype is None and array.dtype.name not in dtypes.KERNEL_DTYPES:
        click.echo(f"Converting {name} from {array.dtype} to float32.", err=True)
        dtype = "float32"
    with np.errstate(over="ignore"):
        converted = array.astype(dtypes.numpy_dtype(dtype or array.dtype.name), copy=False)
    if converted is not array and (np.isinf(converted) & np.isfinite(array)).any():
        raise InputError(f"{name} holds values too large for {dtype}. Choose a wider --dtype.")
    return converted


def _per_call(
    source: Path, arrays: dict[str, Array], spec: Spec, flags: dict[str, Any]
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, array in arrays.items():
        if name in ("q", "k", "v", *spec.inputs):
            continue
        if name == "rope_tables":
            found[name] = tuple(np.atleast_1d(array))
        elif name in _PER_CALL:
            is_number = (name == "scale" and array.size == 1) or (
                name == "q_offset" and not array.ndim
            )
            found[name] = array.item() if is_number else array
        elif name not in SPEC_KEYWORDS:
            hint = checks.key_hint(name, (*_PER_CALL, *SPEC_KEYWORDS), _spelt)
            refuse_unused(source, name, hint)
        elif flags.get(name) is None and not np.array_equal(array, getattr(spec, name)):
            refuse_unused(source, name, f" That is read from {_spelt(name)} only.")
    return found


def _spelt(name: str) -> str:
    if name.endswith("_mod"):
        return f"the {name} of --spec"
    return f"--{name}" if name in SPEC_KEYWORDS else repr(name)


def _check_agreement(
    source: Path, fields: dict[str, Any], spec: Spec, options: dict[str, Any]
) -> None:
    for name in _READ_OFF_ARRAYS:
        if name in fields and fields[name] != getattr(spec, name):
            raise InputError(
                f"{name} is set to {fields[name]}, but the arrays of {source} make it "
                f"{getattr(spec, name)}."
            )
    for name in fields.get("takes", ()):
        if name != "lse" and name not in options:
            raise InputError(f"The spec takes {name}, which {source} lacks.")
