"""The passes that turn lists of blocks into the marks that a mask reads."""

from attngen.compiler.key_marks import Marks, marks_of
from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import Pass, scratch
from attngen.program.formula import Formula
from attngen.spec import Spec

_TEMPLATES = {"cuda": "cuda/lib/key_marks.cu.jinja", "wgsl": "wgsl/lib/key_marks.wgsl.jinja"}
# The words under the root of a tree, whose nodes have 32 children.
_ROOT_WORDS = 32 * 32


def marking(spec: Spec, target: str, *, gathers: bool = False) -> list[Pass]:
    """A workgroup takes one place."""
    return [_marking(spec, marks, target) for marks in marks_of(spec, gathers=gathers)]


def _marking(spec: Spec, marks: Marks, target: str) -> Pass:
    count, words, size = (f"{marks.stem}_{part}" for part in ("count", "words", "size"))
    places: Formula = ["*", *marks.places]
    needed: Formula = ["max", ["ceil_div", "kv_len", marks.word_keys], 1]
    is_tree = marks.are_few and target == "cuda"
    tree = _tree_sizes(marks, places) if is_tree else {}
    return Pass(
        entry=marks.entry,
        count=count,
        sizes={count: places},
        whole_sizes={
            **(_common_axes(marks) if len(marks.tables) > 1 else {}),
            words: ["*", _ROOT_WORDS, ["ceil_div", needed, _ROOT_WORDS]] if is_tree else needed,
            size: ["*", places, words],
            **tree,
        },
        indexed=(size, *tree),
        # Other passes then need no binding for them.
        reads=tuple(name for name in marks.tables if name in lower(spec).only_marked),
        writes=(marks.array.name,),
        scratch=(scratch(marks.array.name, f"{marks.stem}_tree_size" if is_tree else size),),
        template=_TEMPLATES[target],
    )


def _tree_sizes(marks: Marks, places: Formula) -> dict[str, Formula]:
    """A node is two words. An entry needs at most a leaf, and a branch between that and a root."""
    entries: Formula = ["+", 0, *(f"{name}_size3" for name, _ in marks.lists)]
    nodes, words = f"{marks.stem}_nodes", f"{marks.stem}_words"
    roots: Formula = ["//", words, _ROOT_WORDS]
    return {
        nodes: ["*", 2, ["min", entries, words]],
        f"{marks.stem}_tree_size": ["*", 2, ["+", 1, ["*", places, ["+", roots, nodes]]]],
    }


def _common_axes(marks: Marks) -> dict[str, Formula]:
    """A table may be broadcast where another is not. One that is empty leaves nothing to mark."""
    axes: dict[str, Formula] = {}
    for axis, name in enumerate(marks.places):
        sizes = [f"{table}_size{axis}" for table in marks.tables]
        axes[name] = ["if", ["==", ["min", *sizes], 0], 0, ["max", *sizes]]
    return axes
