"""The passes that turn lists of blocks into the marks that a mask reads."""

from attngen.compiler.key_marks import Marks, marks_of
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import Pass, scratch
from attngen.program.formula import Formula
from attngen.spec import Spec

_TEMPLATES = {"cuda": "cuda/lib/key_marks.cu.jinja", "wgsl": "wgsl/lib/key_marks.wgsl.jinja"}


def marking(spec: Spec, target: str, *, gathers: bool = False) -> list[Pass]:
    """A workgroup takes one place."""
    return [_marking(spec, marks, target) for marks in marks_of(spec, gathers=gathers)]


def _marking(spec: Spec, marks: Marks, target: str) -> Pass:
    count, words, size = (f"{marks.stem}_{part}" for part in ("count", "words", "size"))
    places: Formula = ["*", *marks.places]
    return Pass(
        entry=marks.entry,
        count=count,
        sizes={count: places},
        whole_sizes={
            **(_common_axes(marks) if len(marks.tables) > 1 else {}),
            words: ["max", ["ceil_div", "kv_len", marks.word_keys], 1],
            size: ["*", places, words],
        },
        indexed=(size,),
        # Other passes then need no binding for them.
        reads=tuple(name for name in marks.tables if name in lower(spec).only_marked),
        writes=(marks.array.name,),
        scratch=(scratch(marks.array.name, size),),
        template=_TEMPLATES[target],
    )


def _common_axes(marks: Marks) -> dict[str, Formula]:
    """A table may be broadcast where another is not. One that is empty leaves nothing to mark."""
    axes: dict[str, Formula] = {}
    for axis, name in enumerate(marks.places):
        sizes = [f"{table}_size{axis}" for table in marks.tables]
        axes[name] = ["if", ["==", ["min", *sizes], 0], 0, ["max", *sizes]]
    return axes
