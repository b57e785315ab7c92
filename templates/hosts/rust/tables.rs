// ---- A manifest, as tables of functions ----

type Formula = fn(&Values) -> i64;
type Setter = fn(&mut Values, i64);

struct Bundle {
    arch: &'static str,
    programs: &'static [&'static Program],
}

/// One shader module.
pub struct Program {
    /// That of its Rust module. With an entry point, it identifies a pipeline of this file.
    pub name: &'static str,
    /// Standard WGSL. See `source_for_wgpu`.
    pub source: &'static str,
    /// What takes over the calls that are too large for it, or whose offsets it cannot bind.
    pub sliced: Option<&'static Program>,
    needs_f16: bool,
    subgroup_size: u32,
    shared_bytes: u32,
    suits: Formula,
    work: Formula,
    scalars: fn(&mut Values),
    derive: fn(&mut Values),
    params: fn(&Values) -> Vec<u8>,
    checks: &'static [(Formula, &'static str)],
    arrays: &'static [Array],
    scratch: &'static [ScratchRule],
    /// Each binding that holds several arrays, with those.
    pools: &'static [(&'static str, &'static [(&'static str, Setter)])],
    passes: &'static [Pass],
    slices: Option<&'static Slices>,
}

impl Program {
    /// wgpu's compiler has subgroups, and refuses the line that enables them.
    pub fn source_for_wgpu(&self) -> String {
        self.source.replace("enable subgroups;", "")
    }

    pub fn entry_points(&self) -> impl Iterator<Item = &'static str> {
        self.all_passes().map(|pass| pass.entry)
    }

    fn all_passes(&self) -> impl Iterator<Item = &'static Pass> {
        self.passes.iter().chain(self.slices.map_or(&[][..], |slices| slices.passes))
    }
}

struct Pass {
    entry: &'static str,
    threads: u32,
    grid: fn(&Values) -> [i64; 3],
    /// Each binding's number and array. The parameters have no name.
    slots: &'static [(u32, Option<&'static str>)],
}

struct ScratchRule {
    name: &'static str,
    clear: bool,
    bytes: Formula,
}

struct Slices {
    derive: fn(&mut Values),
    count: Formula,
    each: fn(&mut Values),
    windows: &'static [Window],
    redirects: &'static [Redirect],
    passes: &'static [Pass],
}

struct Window {
    array: &'static str,
    /// The first, and how many.
    elements: fn(&Values) -> [i64; 2],
    set_base: Setter,
}

struct Redirect {
    array: &'static str,
    to: &'static str,
    when: Formula,
}

// Nothing overflows or divides by zero, so that it is a check that names a bad call's fault.
fn sum(terms: &[i64]) -> i64 {
    terms.iter().fold(0, |total, term| total.saturating_add(*term))
}

fn product(factors: &[i64]) -> i64 {
    factors.iter().fold(1, |total, factor| total.saturating_mul(*factor))
}

fn least(operands: &[i64]) -> i64 {
    operands.iter().copied().fold(i64::MAX, i64::min)
}

fn most(operands: &[i64]) -> i64 {
    operands.iter().copied().fold(i64::MIN, i64::max)
}

fn excess(a: i64, b: i64) -> i64 {
    a.saturating_sub(b).max(0)
}

fn quotient(a: i64, b: i64) -> i64 {
    a.checked_div(b).unwrap_or(0)
}

fn remainder(a: i64, b: i64) -> i64 {
    a.checked_rem(b).unwrap_or(0)
}

fn ceil_div(a: i64, b: i64) -> i64 {
    quotient(a, b) + i64::from(remainder(a, b) != 0)
}

fn at_most(a: i64, b: i64) -> i64 {
    (a <= b).into()
}

fn equal(a: i64, b: i64) -> i64 {
    (a == b).into()
}

fn choose(condition: i64, a: i64, b: i64) -> i64 {
    if condition != 0 { a } else { b }
}
