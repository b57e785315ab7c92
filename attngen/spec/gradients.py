"""Which of a spec's arrays have gradients."""

from collections.abc import Iterable
from dataclasses import dataclass

from attngen.base import checks
from attngen.base.errors import InputError, UnsupportedError
from attngen.spec import MAX_HEAD_DIM, Spec, converts_cache, is_paged
from attngen.spec.operands import Operand, user_table_name


@dataclass(frozen=True)
class BackwardForm:
    """Which of a spec's backward programs is meant. `backward_form` makes one."""

    wrt: tuple[str, ...]
    deterministic: bool


def backward_form(spec: Spec, target: str, wrt: Iterable[str], deterministic: bool) -> BackwardForm:
    """Equal for all the ways to ask for one program. WGSL's sums have one order anyway."""
    arrays = differentiated(spec, wrt := sorted(set(wrt)))
    names = [x for x in wrt if x in arrays or user_table_name(x) in arrays]
    return BackwardForm(tuple(names), deterministic and target == "cuda")


def differentiated(spec: Spec, wrt: Iterable[str]) -> tuple[str, ...]:
    """The arrays that `wrt` names, as a manifest calls them. A name may stand for two."""
    if is_paged(spec):
        raise UnsupportedError(
            "A page_table's cache has no gradients. Gather its keys and values into plain arrays."
        )
    if converts_cache(spec) or spec.v_in_k:
        raise UnsupportedError(
            "A cache with a kv_dtype, scales or v=None has no gradients. Pass k and v as plain "
            "arrays of the dtype of q."
        )
    if spec.head_dim > MAX_HEAD_DIM:
        raise UnsupportedError(f"Gradients take a head_dim up to {MAX_HEAD_DIM}.")
    offered = {"bias": "bias"} if "bias" in spec.takes else {}
    offered |= {"sinks": "sinks"} if spec.sinks else {}
    offered |= {
        user_table_name(name): name for name, x in spec.inputs.items() if x.dtype == "float32"
    }
    for name in (wanted := tuple(wrt)):
        if name in ("rope_tables", "scale"):
            if name not in offered.values():
                raise UnsupportedError(f"attngen gives no gradient of {name}.")
        elif name not in ("q", "k", "v", *offered.values()):
            raise InputError(
                f"wrt names {checks.shown(name)}, which is not the bias, the sinks or a float "
                f"table of this call. It has: {', '.join(offered.values()) or 'none'}."
            )
    return tuple(array for array, name in offered.items() if name in wanted)


def table_gradients(spec: Spec, arrays: Iterable[str]) -> dict[str, Operand]:
    """For the bias and the user's tables among `arrays`: each one's gradient, a packed array."""
    ranks = {"bias": 4} | {user_table_name(name): x.rank for name, x in spec.inputs.items()}
    return {x: Operand(f"grad_{x}", "float32", ("",) * ranks[x]) for x in arrays if x in ranks}
