"""Formulas that cut a call into boxes of batch entries, heads, query rows and keys.

Each axis in turn, from the keys outward, takes as much as the bindings and the budgets leave.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from attngen.base import dtypes
from attngen.compiler.manifest.arrays import row_strides
from attngen.compiler.manifest.parts import Slicing, product
from attngen.program import Record
from attngen.program.formula import Formula, replaced
from attngen.spec.operands import ROWS, axes_of

# A binding starts up to 256 bytes before its window, and ends a little after it.
ROOM_BYTES: Formula = ["-", "max_binding_bytes", 512]
_BOX_AXES = {"one": "batch", "q_len": "rows", "kv_len": "keys"}


@dataclass(frozen=True)
class Reach:
    """How far into an array a box reaches."""

    name: str
    dtype: str
    width: Formula
    """The elements at one place of the box."""
    strides: dict[str, Formula]
    """For those that move through it, of "batch", "heads", "kv_heads", "rows" and "keys"."""
    is_scratch: bool = False
    """Scratch is only as large as the box, so it has no window."""

    def span(self, counts: dict[str, Formula]) -> Formula:
        moving = [axis for axis in self.strides if axis in counts]
        steps = [product(["-", counts[axis], 1], self.strides[axis]) for axis in moving]
        return ["+", self.width, *steps] if steps else self.width


def reaches_into(arrays: list[Record], takes: Container[str]) -> Iterator[Reach]:
    """Only the device knows which pages a box reads, so pools have no reach."""
    for array in arrays:
        name, shape = array["name"], array["shape"]
        if name in ROWS:
            width, strides = shape[-1], row_strides(name)
        else:
            packed = [product(*shape[axis + 1 :]) for axis in range(len(shape))]
            width, strides = 1, array.get("strides", packed)
        if "pages" not in (axes := axes_of(name, takes)):
            moves = {_BOX_AXES.get(axis, axis): x for axis, x in zip(axes, strides, strict=False)}
            yield Reach(name, array["dtype"], width, dict(moves))


@dataclass(frozen=True, kw_only=True)
class Box:
    reaches: list[Reach]
    batch: Formula
    group: int = 1
    """Heads to a KV head. A box holds whole groups, or else one head."""
    tile_rows: int = 1
    splits_tiles: bool = True
    """Whether a box may hold part of a tile's rows, so that later tiles start anywhere."""
    tile_keys: int = 1
    spare_keys: int = 0
    """How many keys past its end a box may read."""
    budgets: dict[str, Formula] = field(default_factory=dict)
    """Further limits on the step along "keys", "rows", "heads" and "batch"."""
    budget_terms: dict[str, dict[str, Formula]] = field(default_factory=dict)
    """For an axis, the names that its budget reads."""

    @property
    def key_reach(self) -> Formula:
        return ["+", "key_step", self.spare_keys] if self.spare_keys else "key_step"

    def kv_heads(self, heads: Formula) -> Formula:
        return heads if self.group == 1 else ["ceil_div", heads, self.group]

    def holds_all_keys(self) -> Formula:
        """Whether the bindings have room for all the keys of one head."""
        most = self._limit("keys", "kv_len", self._moves("keys", {}), self.spare_keys)
        return ["==", "kv_len", replaced(most, [("room_bytes", ROOM_BYTES)])]

    def slicing(self) -> Slicing:
        renames: list[tuple[Formula, Formula]] = [
            (["//", "heads", self.group], self.kv_heads("slice_heads")),
            ("heads", "slice_heads"),
            ("q_len", "slice_rows"),
            ("kv_len", "slice_keys"),
        ]
        return Slicing(
            whole={
                **{f"first_{axis}": 0 for axis in ("batch", "head", "row", "key")},
                "slice_batch": self.batch,
                "slice_heads": "heads",
                "slice_rows": "q_len",
                "slice_keys": "kv_len",
                "end_key": "kv_len",
            },
            renames=renames + [("batch", "slice_batch")] * (self.batch == "batch"),
            derived=self._steps(),
            count=["*", "batch_slices", "head_slices", "row_slices", "key_slices"],
            each=self._places(),
            windows={x.name: self._window(x) for x in self.reaches if not x.is_scratch},
        )

    def _steps(self) -> dict[str, Formula]:
        counts: dict[str, Formula] = {}
        keys = self._limit("keys", "kv_len", self._moves("keys", counts), self.spare_keys)
        counts["keys"] = self.key_reach
        rows = self._limit("rows", "q_len", self._moves("rows", counts))
        counts["rows"] = "row_step"
        fits: list[Formula] = [["+", x, 1] for x in self._moves("heads", counts)]
        fits += [product(["+", x, 1], self.group) for x in self._moves("kv_heads", counts)]
        heads = self._limit("heads", "heads", fits)
        counts |= {"heads": "head_step", "kv_heads": self.kv_heads("head_step")}
        batch = self._limit(
            "batch", self.batch, [["+", x, 1] for x in self._moves("batch", counts)]
        )
        few_rows: Formula = ["max", "most_rows", 1] if self.splits_tiles else 1
        return {
            "room_bytes": ROOM_BYTES,
            **self._axis("keys", "key", "kv_len", keys, self.tile_keys, self.tile_keys),
            **self._axis("rows", "row", "q_len", rows, self.tile_rows, few_rows),
            **self._axis("heads", "head", "heads", heads, self.group, 1),
            **self._axis("batch", "batch", self.batch, batch, 1, 1),
        }

    def _moves(self, axis: str, counts: dict[str, Formula]) -> list[Formula]:
        """For each array, how many strides along `axis` still fit in its binding.

        Rows and keys take one place fewer than would fit, which leaves room for interleaved heads.
        """
        return [
            [
                "//",
                ["-", ["//", "room_bytes", dtypes.itemsize(x.dtype)], x.span(counts)],
                ["max", x.strides[axis], 1],
            ]
            for x in self.reaches
            if axis in x.strides
        ]

    def _limit(self, axis: str, total: Formula, fits: list[Formula], spare: int = 0) -> Formula:
        limits: list[Formula] = [["-", fit, spare] if spare else fit for fit in fits]
        limits += [self.budgets[axis]] if axis in self.budgets else []
        return ["min", total, *limits] if limits else total

    def _axis(
        self, axis: str, word: str, total: Formula, most: Formula, unit: int, least: Formula
    ) -> dict[str, Formula]:
        """Steps are about equal, and whole units unless even one is too many."""
        name = f"most_{axis}"
        units: Formula = ["max", ["//", name, unit] if unit > 1 else name, 1]
        all_units = ["ceil_div", total, unit] if unit > 1 else total
        even = product(["ceil_div", all_units, ["max", ["ceil_div", all_units, units], 1]], unit)
        cut = ["if", ["<=", unit, name], even, least] if unit > 1 else even
        return {
            **self.budget_terms.get(axis, {}),
            name: most,
            f"{word}_step": ["if", ["==", name, total], ["max", total, 1], cut],
            f"{word}_slices": ["max", ["ceil_div", total, f"{word}_step"], 1],
        }

    def _places(self) -> dict[str, Formula]:
        """Keys change fastest, so that a row's state is carried only from one slice to the next."""
        places: dict[str, Formula] = {}
        rest: Formula = "slice"
        for word in ("key", "row", "head", "batch"):
            places[f"first_{word}"] = ["*", ["%", rest, f"{word}_slices"], f"{word}_step"]
            rest = ["//", rest, f"{word}_slices"]
        return places | {
            "slice_batch": ["min", "batch_step", ["-", self.batch, "first_batch"]],
            "slice_heads": ["min", "head_step", ["-", "heads", "first_head"]],
            "slice_rows": ["min", "row_step", ["-", "q_len", "first_row"]],
            "slice_keys": ["min", self.key_reach, ["-", "kv_len", "first_key"]],
            "end_key": ["min", ["+", "first_key", "key_step"], "kv_len"],
        }

    def _first_element(self, reach: Reach) -> Formula:
        firsts: dict[str, Formula] = {
            "batch": "first_batch",
            "heads": "first_head",
            "kv_heads": "first_head" if self.group == 1 else ["//", "first_head", self.group],
            "rows": "first_row",
            "keys": "first_key",
        }
        return ["+", *(product(firsts[axis], stride) for axis, stride in reach.strides.items())]

    def _window(self, reach: Reach) -> Record:
        counts: dict[str, Formula] = {x: f"slice_{x}" for x in ("batch", "heads", "rows", "keys")}
        counts["kv_heads"] = self.kv_heads("slice_heads")
        return {"first": self._first_element(reach), "count": reach.span(counts)}
