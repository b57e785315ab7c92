"""torch's elementwise operations, by name, in the language of attngen's own functions.

Operands are symbols or Python numbers. Parameters bear torch's names, since calls may use them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from attngen.base.errors import InputError
from attngen.expr.symbols import Symbol

Operation = Callable[..., Any]
# exp stays finite up to here. WGSL leaves an overflow's result open.
_LARGEST_EXPONENT = 80.0


def _type(x: Any) -> str:
    if isinstance(x, Symbol):
        return x.node.type
    return "bool" if isinstance(x, bool) else "int" if isinstance(x, int) else "float"


def _times(x: Any, alpha: Any) -> Any:
    return x if not isinstance(alpha, Symbol) and alpha == 1 else x * alpha


def _add(x: Any, other: Any, *, alpha: float = 1) -> Any:
    if _type(x) == _type(other) == "bool":
        return x | other
    return x + _times(other, alpha)


def _sub(x: Any, other: Any, *, alpha: float = 1) -> Any:
    return x - _times(other, alpha)


def _div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x // other
    if rounding_mode != "trunc":
        raise InputError(f"there is no rounding_mode {rounding_mode!r}.")
    if "float" in (_type(x), _type(other)):
        return _trunc(x / other)
    size = abs(x) // abs(other)
    return np.where((x < 0) ^ (other < 0), -size, size)


def _fmod(x: Any, other: Any) -> Any:
    """Not by `abs(x)`, which has no slope at 0."""
    return np.where(x < 0, -(-x % abs(other)), x % abs(other))


def _trunc(x: Any) -> Any:
    return np.where(x < 0, np.ceil(x), np.floor(x))


def _round(x: Any) -> Any:
    """Halves go to the even neighbour."""
    if _type(x) != "float":
        return x
    below = np.floor(x)
    rises = (x - below > 0.5) | ((x - below == 0.5) & (below % 2.0 != 0.0))
    return np.where(rises, below + 1.0, below)


def _sign(x: Any) -> Any:
    one: Any = 1.0 if _type(x) == "float" else 1
    return x if _type(x) == "bool" else np.where(x > 0, one, np.where(x < 0, -one, 0 * one))


def _exp(x: Any) -> Any:
    return np.exp(np.minimum(x, _LARGEST_EXPONENT))


def _sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + _exp(-x))


def _log1p(x: Any) -> Any:
    """Near 0, `1 + x` would lose the digits of x, so a series stands in."""
    series = x * (1.0 + x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4 + x * (1 / 5)))))
    return np.where(abs(x) < 0.05, series, np.log(1.0 + x))


def _expm1(x: Any) -> Any:
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24))))
    return np.where(abs(x) < 0.05, series, np.exp(x) - 1.0)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    # From where `_exp` stops rising, the curve is its asymptote in float32.
    is_linear = x * beta > threshold
    if isinstance(threshold, Symbol) or threshold >= _LARGEST_EXPONENT:
        is_linear |= x * beta >= _LARGEST_EXPONENT
    return np.where(is_linear, x, _log1p(_exp(x * beta)) / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1.0 + (x * math.sqrt(0.5)).erf())


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """On a limit, all of the slope is x's."""
    if min is None or max is None:
        limit = max if min is None else min
        like = x if limit is None else np.where(x > max if min is None else x < min, limit, x)
    else:
        # Below two equal limits, torch gives neither a slope.
        below = np.where(x < min, np.where(min < max, min, 0.0), x)
        like = np.where((x > max) | (min > max), max, below)
    return Symbol.sloped(np.clip(x, min, max), like)


def _hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    """Unlike `clamp`, it is flat on its limits."""
    like = np.where((x <= min_val) | (x >= max_val), 0.0, x)
    return Symbol.sloped(np.clip(x, min_val, max_val), like)


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    filled: Any = np.where(mask, value, x)
    return filled.astype(_type(x))


def _binary(function: Operation) -> Operation:
    return lambda x, other: function(x, other)


def _unary(function: Operation) -> Operation:
    """A ufunc would take a second operand as its output."""
    return lambda x: function(x)


_NAMED: dict[str, Operation] = {
    "add": _add,
    "sub subtract": _sub,
    "rsub": lambda x, other, *, alpha=1: _sub(other, x, alpha=alpha),
    "mul multiply": _binary(operator.mul),
    "div divide true_divide truediv": _div,
    "floor_divide floordiv": _binary(operator.floordiv),
    "remainder mod": _binary(operator.mod),
    "fmod": _fmod,
    "pow": lambda x, exponent: x**exponent,
    "neg negative": operator.neg,
    "pos positive": operator.pos,
    "abs absolute": operator.abs,
    "lt less": _binary(operator.lt),
    "le less_equal": _binary(operator.le),
    "gt greater": _binary(operator.gt),
    "ge greater_equal": _binary(operator.ge),
    "eq": _binary(operator.eq),
    "ne not_equal": _binary(operator.ne),
    "bitwise_and and": _binary(operator.and_),
    "bitwise_or or": _binary(operator.or_),
    "bitwise_xor xor": _binary(operator.xor),
    "bitwise_not invert": operator.invert,
    "bitwise_left_shift lshift": _binary(operator.lshift),
    "bitwise_right_shift rshift": _binary(operator.rshift),
    "logical_and": _binary(np.logical_and),
    "logical_or": _binary(np.logical_or),
    "logical_xor": _binary(np.logical_xor),
    "logical_not": _unary(np.logical_not),
    "minimum": _binary(np.minimum),
    "maximum": _binary(np.maximum),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "where": lambda condition, input, other: np.where(condition, input, other),
    "masked_fill": _masked_fill,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "floor": _unary(np.floor),
    "ceil": _unary(np.ceil),
    "trunc fix": _trunc,
    "round": _round,
    "frac": lambda x: x - _trunc(x),
    "sign sgn": _sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "sqrt": _unary(np.sqrt),
    "rsqrt": lambda x: 1.0 / np.sqrt(x),
    "exp": _unary(np.exp),
    "exp2": _unary(np.exp2),
    "expm1": _expm1,
    "log": _unary(np.log),
    "log2": _unary(np.log2),
    "log10": lambda x: np.log2(x) * math.log10(2),
    "log1p": _log1p,
    "sin": _unary(np.sin),
    "cos": _unary(np.cos),
    "tanh": _unary(np.tanh),
    "erf": lambda x: x.erf(),
    "sigmoid expit": _sigmoid,
    "log_sigmoid logsigmoid": lambda x: -_softplus(-x),
    "softplus": _softplus,
    "gelu": _gelu,
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: Symbol.sloped(np.maximum(x, 0), np.where(x <= 0, 0.0, x)),
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * _expm1(np.where(x > 0, 0, x))),
    "hardtanh": _hardtanh,
}
ELEMENTWISE = {name: operation for names, operation in _NAMED.items() for name in names.split()}
