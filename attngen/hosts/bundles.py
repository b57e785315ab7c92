"""Which programs a host carries, and which of them serves a call."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from attngen.base.errors import InputError, UnsupportedError
from attngen.compiler.programs.append import build_append_program
from attngen.compiler.programs.attention import build_program
from attngen.compiler.programs.backward import build_backward_program
from attngen.compiler.programs.merge import build_merge_program
from attngen.program import Program
from attngen.program.arch import MOBILE, PORTABLE, PRESETS, Arch
from attngen.program.schedule import Schedule, chosen_fields, leaves_kind_open
from attngen.spec import Spec, is_packed, is_paged
from attngen.spec.operands import APPEND_TAKES
from attngen.spec.rope import require_one_list

KERNELS = ("attention", "append", "merge", "backward")


@dataclass(frozen=True)
class Winner:
    """A tuned schedule, with the arch for which it was built when it was timed."""

    arch: Arch
    schedule: Schedule


@dataclass(frozen=True)
class Destination:
    """One `--arch`."""

    name: str
    arch: Arch
    winners: Mapping[bool, Winner] = field(default_factory=dict)
    """By whether they decode."""
    home: Mapping[str, str] | None = None
    """The vendor and architecture of the WebGPU adapter that it describes."""
    failures: frozenset[bool] = frozenset()
    """The kinds of kernel, by whether they decode, of which the page tried some and none passed."""
    backward: Schedule | None = None
    """The tuned schedule of the gradients."""


@dataclass(frozen=True, repr=False)
class Carried(Program):
    sliced: Program | None
    """What takes over the calls that are too large for it."""


@dataclass(frozen=True)
class Bundle:
    destination: Destination
    programs: list[Carried]
    """A call runs the first that `suits` it, or else the last."""


def program_for(
    kernel: str,
    spec: Spec,
    destination: Destination,
    wanted: Schedule,
    wrt: Sequence[str] = (),
    **form: Any,
) -> Program:
    """`form` may ask for the `sliced` or the `contiguous` program, and for `offsets`.

    An append may also `compute_scales`, and a backward kernel be `deterministic`.
    """
    if kernel in ("append", "merge") and (chosen := chosen_fields(wanted)):
        raise InputError(f"The {kernel} kernel has no schedule. Leave out {', '.join(chosen)}.")
    if kernel == "append":
        return build_append_program(_append_spec(spec), destination.arch, aligned=True, **form)
    if kernel == "backward":
        schedule = destination.backward or wanted
        return build_backward_program(spec, destination.arch, wrt, schedule=schedule, **form)
    if kernel == "merge":
        types, sliced = (spec.dtype, spec.dtype, spec.dtype), form.get("sliced", False)
        build = partial(build_merge_program, offsets=form.get("offsets", False))
        return build(destination.arch, *types, layout=spec.layout, sliced=sliced)
    if bool(wanted.decode) in destination.failures and leaves_kind_open(
        replace(wanted, decode=None)
    ):
        raise InputError(
            f"No {'decode' if wanted.decode else 'prefill'} kernel passed the page's checks on the "
            f"device of {destination.name}, so there is none to choose for it. Leave that --arch "
            "out, or name a schedule with its flags and check that one's page."
        )
    winner = destination.winners.get(bool(wanted.decode))
    if winner and chosen_fields(wanted).keys() <= {"decode"}:
        return build_program(spec, winner.arch, winner.schedule, **form)
    return build_program(spec, destination.arch, wanted, **form)


def carried(
    kernel: str, spec: Spec, destination: Destination, wanted: Schedule, **form: Any
) -> Carried:
    build = partial(program_for, kernel, spec, destination, wanted, **form)
    sliced = build(sliced=True) if destination.arch.target == "wgsl" else None
    return Carried(**vars(build()), sliced=sliced)


def bundles_for(
    kernel: str, spec: Spec, destinations: Sequence[Destination], wanted: Schedule, **form: Any
) -> list[Bundle]:
    """Best first. Those of WGSL end with one that any device runs."""
    given = [destination.arch for destination in destinations]
    bundles = [_bundle(kernel, spec, destination, wanted, **form) for destination in destinations]
    if given[0].target == "wgsl" and _leaves_out_narrow_subgroups(bundles):
        bundles.append(_fallback(kernel, spec, MOBILE, wanted, bundles[0], **form))
    bundles.sort(key=_rank, reverse=True)
    if given[0].target == "wgsl" and PORTABLE not in given:
        bundles.append(_fallback(kernel, spec, PORTABLE, wanted, bundles[0], **form))
    return bundles


def code_of(program: Program) -> str:
    """Two archs may give one kernel, whose opening comments alone differ."""
    return str(program.manifest) + program.source.partition("\n\n")[2]


def distinct_programs(bundles: list[Bundle]) -> tuple[list[Carried], list[list[int]]]:
    """Each program once, and each bundle in terms of that list."""
    programs = {code_of(p): p for bundle in bundles for p in bundle.programs}
    places = [[list(programs).index(code_of(p)) for p in b.programs] for b in bundles]
    return list(programs.values()), places


def _bundle(
    kernel: str, spec: Spec, destination: Destination, wanted: Schedule, **form: Any
) -> Bundle:
    is_open = kernel == "attention" and leaves_kind_open(wanted)
    schedules = [replace(wanted, decode=True), wanted] if is_open else [wanted]
    return Bundle(destination, [carried(kernel, spec, destination, x, **form) for x in schedules])


def _leaves_out_narrow_subgroups(bundles: list[Bundle]) -> bool:
    """Whether the presets that use subgroups all need more lanes than laptops and phones have."""
    widths = [
        max(program.manifest["requires"]["subgroup_size"] for program in bundle.programs)
        for bundle in bundles
        if bundle.destination.name in PRESETS
    ]
    return min(filter(None, widths), default=0) > MOBILE.subgroup_size


def _fallback(
    kernel: str, spec: Spec, arch: Arch, wanted: Schedule, best: Bundle, **form: Any
) -> Bundle:
    """The user's schedule was meant for another arch, so this one may have its own."""
    destination = Destination(arch.name, arch)
    with contextlib.suppress(UnsupportedError):
        return _bundle(kernel, spec, destination, wanted, **form)
    decodes = best.programs[-1].manifest["schedule"].get("decode", False)
    return _bundle(kernel, spec, destination, Schedule(decode=decodes), **form)


def _rank(bundle: Bundle) -> tuple[object, ...]:
    """A preset goes before the like of it that was tuned on some other device."""
    destination, arch = bundle.destination, bundle.destination.arch
    # By its programs, since one arch's matrices take specs that another's do not.
    has_matrices = any("matrix_size" in x.manifest["requires"] for x in bundle.programs)
    features = (has_matrices, "subgroups" in arch.features, len(arch.features))
    return (*features, arch.subgroup_size, destination.home is None, arch.shared_bytes)


def _append_spec(spec: Spec) -> Spec:
    """What fills the cache that `spec` attends to."""
    if spec.rope and spec.rope.rotate != "q":
        raise InputError(
            "Attention with this RoPE rotates keys itself, so rotating them in the cache too "
            "would do it twice. Pass --rope-rotate q to both kernels, or no RoPE to this one."
        )
    if spec.rope:
        require_one_list(spec.rope, "The append kernel")
    if is_packed(spec) and not is_paged(spec):
        raise InputError("Packed tokens need a page_table. For a contiguous cache, take q_lens.")
    return Spec(
        head_dim=spec.head_dim,
        v_head_dim=spec.v_head_dim,
        dtype=spec.dtype,
        layout=spec.layout,
        rope=spec.rope,
        takes=("kv_lens", *(name for name in spec.takes if name in APPEND_TAKES)),
        kv_dtype=spec.kv_dtype,
        v_in_k=spec.v_in_k,
    )
