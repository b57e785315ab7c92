"""Autograd for attngen's calls, through operators that only calls with gradients use."""

from collections.abc import Container
from typing import Any, NoReturn

import torch

from attngen.api.backward import by_array
from attngen.base.errors import UnsupportedError
from attngen.spec.operands import user_table_name
from attngen.torch import batched_gradients, call_settings
from attngen.torch.call_operators import ARGUMENTS, arguments_of, define
from attngen.torch.ops import Tensor, drop_scratch

_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "inputs", "parts")
_OBSTACLES = {
    "out": "a call that writes into `out`",
    "k_cache": "append_kv",
    "page_table": "a page_table's cache",
    **dict.fromkeys(("k_scale", "v_scale"), "a cache with scales"),
}


def require_differentiable(learners: list[str], given: Container[str]) -> None:
    """`learners` are the keywords whose tensors require gradients."""
    found = [(learners[0], what) for name, what in _OBSTACLES.items() if name in given]
    found += [(name, name) for name in learners if name not in _DIFFERENTIABLE]
    if found:
        raise UnsupportedError(
            f"{found[0][0]} requires gradients, and attngen has no backward pass for "
            f"{found[0][1]}. Call it under torch.no_grad(), or detach the tensor."
        )


def _gradients(
    text: str,
    read: list[Tensor],
    q_offset: Any,
    scale: Any,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: list[int],
) -> list[Tensor]:
    """Those of the tensors at the `wanted` places in `read`."""
    settings = call_settings.from_text(text)
    if settings.function == "merge_states":
        found = _of_merged_parts(read, out, lse, grad_out, grad_lse, settings.layout)
        return [found[place].to(read[place]).contiguous() for place in wanted]
    places = [settings.places[place] for place in wanted]
    given = arguments_of(settings, read, ()) | settings.keywords
    given |= {name: x for name, x in (("q_offset", q_offset), ("scale", scale)) if x is not None}
    gradients = call_settings.callable_for(text, out.device, True)(
        state=(out, lse),
        grad_out=grad_out,
        grad_lse=grad_lse,
        wrt=[key or name for name, key in places if name not in ("q", "k", "v")],
        deterministic=settings.deterministic or _torch_wants_equal_bits(places),
        **given,
    )
    drop_scratch(out)
    named = by_array(gradients)
    return [named[user_table_name(key) if key else name] for name, key in places]


def _torch_wants_equal_bits(places: list[tuple[str, Any]]) -> bool:
    """With `warn_only`, a gradient that may be refused for it is given as usual."""
    may_be_refused = any(name in ("bias", "inputs") for name, _ in places)
    is_excused = may_be_refused and torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not is_excused


def _of_merged_parts(
    read: list[Tensor], out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Any, layout: Any
) -> list[Tensor]:
    """Each part's out and lse in turn. The output is the parts' mean under exp(their lse - lse)."""
    is_by_token = layout == "bshd" or lse.shape != out.shape[:-1]

    def flipped(x: Tensor) -> Tensor:
        """Between the axes of lse and those of out."""
        return x.transpose(-1, -2) if is_by_token else x

    # The softmax of the parts' own, since a huge lse has lost their count to rounding.
    log_sums = torch.stack([x.to(lse) for x in read[1::2]])
    weights = torch.where(log_sums == -torch.inf, 0, log_sums.softmax(0))
    found = []
    for part, weight in zip(read[::2], weights, strict=True):
        grad_weight = flipped((grad_out.float() * (part.to(lse) - out.float())).sum(-1))
        grad_weight = grad_weight if grad_lse is None else grad_weight + grad_lse
        # A part that saw no key counts for nothing, whatever its output holds.
        column = flipped(weight)[..., None]
        found.append(torch.where(column == 0, 0, column * grad_out))
        found.append(torch.where(weight == 0, 0, weight * grad_weight))
    return found


def _shapes(text: str, read: list[Tensor], *rest: Any) -> list[Tensor]:
    return [read[place].new_empty(read[place].shape) for place in rest[-1]]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    text, read, *numbers = inputs
    ctx.text, ctx.numbers = text, numbers
    ctx.save_for_backward(*read, *output)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
    *read, out, lse = ctx.saved_tensors
    wanted = [place for place, needs in enumerate(ctx.needs_input_grad[1]) if needs]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    made = _GRADIENTS(ctx.text, read, *ctx.numbers, out, lse, grad_out, grad_lse, wanted)
    found = dict(zip(wanted, made, strict=True))
    return None, [found.get(place) for place in range(len(read))], None, None


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise UnsupportedError("attngen gives no second derivative. Use eager attention for that.")


DIFFERENTIABLE_CALL = define("differentiable_call", f"({ARGUMENTS}) -> (Tensor, Tensor)")
_UPSTREAM = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, int[] wanted"
_GRADIENTS = define("gradients", f"({ARGUMENTS}, {_UPSTREAM}) -> Tensor[]", _gradients, _shapes)
batched_gradients.register(_GRADIENTS)
torch.library.register_autograd("attngen::gradients", _refuse_second_derivative)
torch.library.register_autograd("attngen::differentiable_call", _backward, setup_context=_keep)
