"""All of a call but its tensors, as the text that an operator takes."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from inspect import unwrap
from typing import Any, NamedTuple

import numpy as np
import torch

from attngen.api.kernel import Kernel
from attngen.base import checks
from attngen.base.errors import InputError
from attngen.dispatch.devices import Site, place
from attngen.expr.trace import PARAMETERS
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule, as_schedule, chosen_fields
from attngen.spec import Input, Spec, spec_from_record, spec_record
from attngen.spec.rope import as_rope, rope_from_record, rope_record
from attngen.torch.flash.checked_append import checked_append

APPENDS = ("append_kv", "checked_append")
_FUNCTIONS = ("attention", "attention_state", *APPENDS, "merge_states")
_METHODS = ("__call__", "state")


class Settings(NamedTuple):
    function: str
    places: list[tuple[str, Any]]
    """For each tensor, its keyword, and its key there if the keyword holds several."""
    keywords: dict[str, Any]
    layout: str | None
    kernel: dict[str, Any] | None
    deterministic: bool
    """Whether the call asks that of its gradients."""


def as_text(function: str, places: Sequence[Any], settings: Mapping[str, Any]) -> str:
    """`places` also hold each tensor's type and rank."""
    keywords = dict(settings)
    record: dict[str, Any] = {"function": function, "places": [x[:2] for x in places]}
    if kernel := keywords.pop("self", None):
        record["kernel"] = {
            "spec": spec_record(kernel.spec),
            "target": kernel.target,
            "limit": kernel._site.limit and kernel._site.limit.to_dict(),
            "schedule": chosen_fields(kernel._wanted),
        }
    if mods := {role: keywords.pop(role) for role in PARAMETERS if role in keywords}:
        inputs = {
            key: Input(dtype.removeprefix("torch."), rank)
            for name, key, dtype, rank in places
            if name == "inputs"
        }
        record["mods"] = spec_record(Spec(**mods, inputs=inputs))
    if keywords.pop("deterministic", False):
        record["deterministic"] = True
    if rope := as_rope(keywords.pop("rope", None)):
        record["rope"] = rope_record(rope)
    if "schedule" in keywords:
        record["schedule"] = chosen_fields(as_schedule(keywords.pop("schedule")))
    # On one line, since Inductor quotes an operator's arguments in comments of its own code.
    return json.dumps(record | {"keywords": keywords}, separators=(",", ":"), default=_plain)


def _plain(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(f"{checks.shown(value)} is neither an array of the call nor a constant.")


@lru_cache(maxsize=512)
def from_text(text: str) -> Settings:
    record = json.loads(text)
    keywords = {k: tuple(v) if type(v) is list else v for k, v in record["keywords"].items()}
    if "mods" in record:
        spec = spec_from_record(record["mods"])
        keywords |= {role: getattr(spec, role) for role in PARAMETERS}
    if "rope" in record:
        keywords["rope"] = rope_from_record(record["rope"])
    if "schedule" in record:
        keywords["schedule"] = Schedule(**record["schedule"])
    kernel = record.get("kernel")
    function = checks.one_of("function", record["function"], _METHODS if kernel else _FUNCTIONS)
    layout: Any = (kernel["spec"] if kernel else keywords).get("layout")
    return Settings(function, record["places"], keywords, layout, kernel, "deterministic" in record)


@lru_cache(maxsize=512)
def callable_for(text: str, device: Any, is_backward: bool = False) -> Callable[..., Any]:
    """Without its hook: an operator may run while torch compiles, and must not record itself."""
    function, record = from_text(text).function, from_text(text).kernel
    if is_backward:
        function = "backward" if record else "attention_backward"
    if function == "checked_append":
        return unwrap(checked_append)  # type: ignore[no-any-return]
    if record is None:
        return unwrap(getattr(sys.modules["attngen"], function))  # type: ignore[no-any-return]
    limit = record["limit"]
    limit = limit and Arch(**limit | {k: tuple(v) for k, v in limit.items() if type(v) is list})
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        # The presets that run on a device of their own are found by name.
        where, _ = place(
            None, record["target"], limit.name if limit and limit.matrix_size else None
        )
    kernel = Kernel(
        spec_from_record(record["spec"]), Site(where, limit), Schedule(**record["schedule"])
    )
    return partial(unwrap(getattr(Kernel, function)), kernel)
