"""Find WGSL that is valid, but that some browser's compiler refuses or gets wrong."""

import re

SCALAR_OR_VECTOR = r"[fiu]32|f16|bool|vec[234]"
INDEX = r"\[(?:[^][]|\[[^][]*\])*\]"
STORE = rf"\b(\w+)((?:\.\w+|{INDEX})*{INDEX}) *(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)"


def complaints(source):
    """Each is the rule's name, and the text that breaks it."""
    source = re.sub(r"//.*", "", source)
    return [(rule.__name__, text) for rule in RULES for text in rule(source)]


def aliased_array_constructor(source):
    """Safari mistranslates it. Write `array<T, N>(...)`."""
    return [
        call for name in aliases_of("array", source) for call in re.findall(rf"\b{name}\(", source)
    ]


def aliased_zero_value(source):
    """naga's HLSL defines a helper twice if `vec4f()` is there too. Write `Alias(0)`."""
    names = aliases_of(SCALAR_OR_VECTOR, source)
    return [call for name in names for call in re.findall(rf"\b{name}\(\s*\)", source)]


def store_to_a_variable_component(source):
    """FXC refuses it. Use `select`."""
    for store in re.finditer(STORE, source):
        *steps, last = re.findall(rf"\.\w+|{INDEX}", store[2])
        if not re.fullmatch(r"\[\d+[iu]?\]", last):
            kind = type_of(store[1], steps, source, store.start())
            # A type that cannot be told counts as a vector.
            if not kind.startswith("array"):
                yield store[0]


def nan_test_by_comparison(source):
    """Metal's fast math may fold it away. Test the bits."""
    with_itself = r"(?:[(,=]|&&|\|\||return)\s*(([a-z][\w.]*) (?:[!=<>]=) \2)\s*[),;&|]"
    # Only a NaN fails both of two opposite comparisons.
    both_ways = [
        rf"\b(([a-z][\w.]*) {one} ([-\w.]+(?:\([^()]*\))?)[),][^;]*\b\2 {other} \3)[),;]"
        for one, other in (("<", ">="), (">=", "<"), (">", "<="), ("<=", ">"))
    ]
    return [found[1] for form in (with_itself, *both_ways) for found in re.finditer(form, source)]


RULES = (
    aliased_array_constructor,
    aliased_zero_value,
    store_to_a_variable_component,
    nan_test_by_comparison,
)


def aliases_of(kind, source):
    names = re.findall(r"\balias (\w+)", source)
    return [name for name in names if re.match(kind, resolved(name, source))]


def resolved(kind, source):
    alias = re.search(rf"\balias {re.escape(kind)} = (.*?);", source)
    return resolved(alias[1], source) if alias else kind


def type_of(name, steps, source, place):
    """The start of the type that `steps`, indices and fields, reach from the variable `name`."""
    declaration = rf"\b{name}(?:: (?:ptr<\w+, )?| = )(\w+(?:<[^;(]*)?)"
    local = re.findall(declaration, source[max(source.rfind("\nfn ", 0, place), 0) : place])
    declared = [*re.findall(rf"var<[^>]*> {declaration}", source), *local]
    kind = resolved(declared[-1] if declared else "", source)
    for step in steps:
        if step.startswith("."):
            inner = re.search(
                rf"struct {re.escape(kind)} {{[^}}]*?\b{step[1:]}: (\w+(?:<.*)?)", source
            )
        else:
            inner = re.match(r"array<(\w+(?:<.*)?)", kind)
        kind = resolved(inner[1] if inner else "", source)
    return kind
