"""From the shared flags to a spec and a placement. Flags override what a file says."""

import runpy
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from attngen.base import checks, files
from attngen.base.errors import Error, InputError
from attngen.program.schedule import Schedule, Shape
from attngen.spec import Spec
from attngen.spec.configs import from_config, layer_kinds
from attngen.spec.rope import Rope


@dataclass(frozen=True)
class Request:
    fields: dict[str, Any]
    """The Spec fields that a file or a flag has set."""
    placement: dict[str, Any]
    """target, arch and schedule."""
    layers: tuple[int, ...] = ()
    """Those of a model that the spec serves."""

    @property
    def spec(self) -> Spec:
        return Spec(**self.fields)


def read_flags(flags: dict[str, Any]) -> Request:
    requests = list(read_layer_kinds(flags).values())
    if len(requests) > 1:
        raise InputError(
            f"{flags['config']} has {len(requests)} kinds of layer. Choose one with --layer N, or "
            "write them all with `emit -o DIR`."
        )
    return requests[0]


def read_layer_kinds(flags: dict[str, Any]) -> dict[str, Request]:
    """By the stem of its files: one request, or one for each kind of layer in a whole model."""
    # --inputs names a file of arrays, and is not the Spec's field.
    given = {name: value for name, value in flags.items() if value is not None and name != "inputs"}
    if "config" not in given:
        if "layer" in given:
            raise InputError("--layer picks a layer of a model. Pass --config too.")
        if given.get("absorbed"):
            raise InputError("--absorbed picks a form of a model. Pass --config too.")
        return {"attention": _request(_read_spec(given["spec"]) if "spec" in given else {}, given)}
    if "spec" in given:
        raise InputError("--spec and --config each give a whole spec. Pass one of them.")
    choices = {
        name: given.pop(name) for name in ("dtype", "layout", "takes", "absorbed") if name in given
    }

    def of_model(spec: Spec, layers: tuple[int, ...]) -> Request:
        # A config says nothing of dtype, so `run` still reads that off the arrays.
        known = {k: v for k, v in vars(spec).items() if k != "dtype" or k in choices}
        return replace(_request(known, given), layers=layers)

    if "layer" in given:
        spec = from_config(given["config"], layer=given["layer"], **choices)
        return {"attention": of_model(spec, (given["layer"],))}
    kinds = layer_kinds(given["config"], **choices)
    return {kind.name: of_model(kind.spec, kind.layers) for kind in kinds}


def shape_from(spec: Spec, flags: dict[str, Any]) -> Shape:
    from attngen.tuning.workload import read_shape  # noqa: PLC0415

    defaults = {"heads": 8 * spec.q_heads_per_kv, "kv_len": flags["q_len"]}
    return read_shape(spec, {name: flags[name] or defaults[name] for name in Shape._fields})


def backward_options(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords with which `verify` and `autotune` choose a backward kernel."""
    for flag in ("wrt", "deterministic"):
        if flags[flag] and flags["kernel"] != "backward":
            raise InputError(f"--{flag} is for --kernel backward.")
    return dict(
        backward=flags["kernel"] == "backward",
        wrt=flags["wrt"] or (),
        deterministic=bool(flags["deterministic"]),
    )


def _request(base: dict[str, Any], given: dict[str, Any]) -> Request:
    def among(record: type, prefix: str = "") -> dict[str, Any]:
        return {f.name: given[prefix + f.name] for f in fields(record) if prefix + f.name in given}

    if base and base["v_head_dim"] == base["head_dim"] and "head_dim" in given:
        del base["v_head_dim"]
    chosen = base | among(Spec)
    if rope := among(Rope, "rope_") | ({"style": given["rope"]} if "rope" in given else {}):
        if chosen.get("rope") is None:
            raise InputError("Say how RoPE pairs columns: --rope half, or --rope interleaved.")
        chosen["rope"] = Rope(**(vars(base["rope"]) if base.get("rope") else {}) | rope)
    placement = {"target": given.get("target"), "arch": given.get("arch")}
    return Request(chosen, placement | {"schedule": Schedule(**among(Schedule))})


def _read_spec(source: str) -> dict[str, Any]:
    path, _, name = source.rpartition(":")
    if source.endswith(".py"):
        raise InputError(f"Name the Spec in that file: --spec {source}:NAME.")
    if not path.endswith(".py"):
        text = files.read_bytes(Path(source))
        try:
            return dict(vars(Spec.from_json(text)))
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
    try:
        defined = runpy.run_path(path)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Running {path} failed: {type(error).__name__}: {error}") from error
    specs = [key for key, value in defined.items() if isinstance(value, Spec)]
    if name not in specs:
        hint = checks.nearest(name, specs) or f" It defines: {', '.join(specs) or 'none'}."
        raise InputError(f"{path} defines no attngen.Spec named {name!r}.{hint}")
    return dict(vars(defined[name]))
