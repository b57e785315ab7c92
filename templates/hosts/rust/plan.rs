// ---- The plan of a call ----

/// What to record, in the order of these fields.
pub struct Plan<'a, B> {
    /// The shader module of every dispatch.
    pub program: &'static Program,
    pub scratch: Vec<Scratch>,
    pub copies: Vec<Transfer<'a, B>>,
    /// None if there is nothing to do, and several for a very large call.
    pub submissions: Vec<Submission<'a, B>>,
}

/// A buffer with the usages `STORAGE` and `COPY_DST`. Calls that run in order may share one of each name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scratch {
    pub name: &'static str,
    /// The least size, in bytes.
    pub size: u64,
    /// Whether to fill that much with zeros first.
    pub clear: bool,
}

/// A `copy_buffer_to_buffer` into scratch, for tables that outnumber the device's bindings.
#[derive(Debug)]
pub struct Transfer<'a, B> {
    pub source: &'a B,
    pub source_offset: u64,
    pub scratch: &'static str,
    pub scratch_offset: u64,
    pub size: u64,
}

/// A display driver's watchdog is spared only if each of a plan's is submitted by itself.
#[derive(Debug)]
pub struct Submission<'a, B> {
    /// For a uniform buffer, or a part of one, that no other waiting call uses.
    pub params: Vec<u8>,
    pub dispatches: Vec<Dispatch<'a, B>>,
}

#[derive(Debug)]
pub struct Dispatch<'a, B> {
    pub entry_point: &'static str,
    /// All of group 0.
    pub bindings: Vec<Binding<'a, B>>,
    pub workgroups: [u32; 3],
}

#[derive(Debug)]
pub struct Binding<'a, B> {
    pub binding: u32,
    pub resource: Resource<'a, B>,
    pub offset: u64,
    /// Never 0.
    pub size: u64,
}

#[derive(Debug, PartialEq)]
pub enum Resource<'a, B> {
    /// The submission's parameters.
    Params,
    Given(&'a B),
    Scratch(&'static str),
}

/// The bytes of one array.
struct Span<'a, B> {
    name: &'static str,
    resource: Resource<'a, B>,
    offset: u64,
    bytes: u64,
}

// Deriving these would ask them of `B`.
impl<B> Copy for Resource<'_, B> {}
impl<B> Copy for Span<'_, B> {}

impl<B> Clone for Resource<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Clone for Span<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

const WINDOW_ALIGNMENT: u64 = 256;
/// What stands in for an empty array, since WebGPU has no empty binding.
const PLACEHOLDER_BYTES: u64 = 64;

fn position<B>(spans: &[Span<B>], name: &str) -> usize {
    spans.iter().position(|span| span.name == name).expect("a manifest binds only its own arrays")
}

impl<'a, B> Plan<'a, B> {
    fn reserve(&mut self, name: &'static str, bytes: u64, clear: bool) -> Span<'a, B> {
        if self.scratch.iter().all(|scratch| scratch.name != name) {
            self.scratch.push(Scratch { name, size: bytes.max(PLACEHOLDER_BYTES), clear });
        }
        Span { name, resource: Resource::Scratch(name), offset: 0, bytes }
    }

    /// Copies the arrays that share a binding into one buffer, which joins the call's.
    fn pool(&mut self, call: &mut Call<'a, B>) {
        for (pool, members) in self.program.pools {
            let mut end = 0;
            for (name, set_start) in *members {
                let Span { resource, offset, bytes, .. } = call.spans[position(&call.spans, name)];
                set_start(&mut call.values, (end / 4) as i64);
                if let (Resource::Given(source), 1..) = (resource, bytes) {
                    let copy = Transfer { source, source_offset: offset, scratch: pool, scratch_offset: end, size: bytes };
                    self.copies.push(copy);
                }
                end = end.saturating_add(bytes);
            }
            call.spans.push(self.reserve(pool, end, false));
        }
    }
}

impl Kernel {
    /// Checks a call, and works out all that runs it. It touches no device.
    ///
    /// Two handles `B` must be equal if they name one buffer.
    pub fn plan<'a, B: PartialEq>(&self, arrays: &Arrays<'a, B>, sizes: &Sizes) -> Result<Plan<'a, B>, Error> {
        let programs = self.bundle.programs;
        let given = self.read_sizes(programs[0], sizes)?;
        let suited = programs.iter().find(|program| (program.suits)(&given) != 0);
        let program = *suited.unwrap_or(&programs[programs.len() - 1]);
        let mut call = self.read_call(program, arrays, sizes)?;
        self.demand_apart(program, &call.spans)?;

        let mut plan = Plan { program, scratch: vec![], copies: vec![], submissions: vec![] };
        if !program.arrays.iter().zip(&call.spans).any(|(array, span)| array.is_written && span.bytes != 0) {
            return Ok(plan);
        }
        if let Some(sliced) = program.sliced.filter(|sliced| self.needs(sliced, program, &call)) {
            (plan.program, call) = (sliced, self.read_call(sliced, arrays, sizes)?);
        }
        plan.pool(&mut call);
        let slices = slices_of(plan.program, call.values);
        for rule in plan.program.scratch {
            let bytes = slices.iter().map(rule.bytes).max().unwrap_or(0);
            call.spans.push(plan.reserve(rule.name, round_up(bytes, 4), rule.clear));
        }
        for values in slices {
            let submission = self.submission(&mut plan, values, &call.spans)?;
            plan.submissions.push(submission);
        }
        Ok(plan)
    }

    /// Only a sliced program can start an array anywhere in its binding.
    fn needs<B>(&self, sliced: &Program, usual: &Program, Call { values, spans }: &Call<B>) -> bool {
        let mut windows = sliced.slices.iter().flat_map(|slices| slices.windows);
        (usual.work)(values) > values.max_work
            || spans.iter().any(|span| span.bytes > self.device.largest_binding())
            || usual.scratch.iter().any(|rule| (rule.bytes)(values) > values.max_binding_bytes)
            || windows.any(|window| self.lead(&spans[position(spans, window.array)]) > 0)
    }

    /// The bytes of its buffer that a binding must hold before an array.
    fn lead<B>(&self, span: &Span<B>) -> u64 {
        if self.device.can_bind_at(span.offset) { 0 } else { span.offset % WINDOW_ALIGNMENT }
    }

    /// The part of `whole` that a slice binds. Sets the parameter that says where it starts.
    fn window<'a, B>(&self, window: &Window, item_bytes: i64, whole: Span<'a, B>, values: &mut Values) -> Span<'a, B> {
        let lead = self.lead(&whole);
        let [first, count] = (window.elements)(values);
        let start = sum(&[lead as i64, product(&[first, item_bytes])]);
        let skipped = start as u64 / WINDOW_ALIGNMENT * WINDOW_ALIGNMENT;
        (window.set_base)(values, (skipped as i64 - lead as i64) / item_bytes);
        let end = round_up(sum(&[start, product(&[count, item_bytes])]), 16).min(lead + whole.bytes);
        let bytes = if whole.bytes == 0 { 0 } else { end.saturating_sub(skipped) };
        Span { offset: (whole.offset - lead).saturating_add(skipped), bytes, ..whole }
    }

    fn submission<'a, B>(&self, plan: &mut Plan<'a, B>, mut values: Values, whole: &[Span<'a, B>]) -> Result<Submission<'a, B>, Error> {
        let program = plan.program;
        let mut spans = whole.to_vec();
        for window in program.slices.iter().flat_map(|slices| slices.windows) {
            let at = position(whole, window.array);
            spans[at] = self.window(window, program.arrays[at].item_bytes, whole[at], &mut values);
        }
        let params = (program.params)(&values);
        let mut dispatches = vec![];
        for (number, pass) in program.all_passes().enumerate() {
            let grid = (pass.grid)(&values);
            if grid.contains(&0) {
                continue;
            }
            let redirects = program.slices.filter(|_| number < program.passes.len()).map_or(&[][..], |x| x.redirects);
            let mut bindings = Vec::with_capacity(pass.slots.len());
            for &(binding, array) in pass.slots {
                let redirect = redirects.iter().find(|x| Some(x.array) == array && (x.when)(&values) != 0);
                bindings.push(match (redirect, array) {
                    (Some(redirect), _) => self.bind(plan, binding, whole[position(whole, redirect.to)])?,
                    (None, Some(name)) => self.bind(plan, binding, spans[position(&spans, name)])?,
                    (None, None) => Binding { binding, resource: Resource::Params, offset: 0, size: params.len() as u64 },
                });
            }
            dispatches.push(Dispatch { entry_point: pass.entry, bindings, workgroups: grid.map(|n| n as u32) });
        }
        Ok(Submission { params, dispatches })
    }

    fn bind<'a, B>(&self, plan: &mut Plan<'a, B>, binding: u32, span: Span<'a, B>) -> Result<Binding<'a, B>, Error> {
        let Span { name, resource, offset, bytes } =
            if span.bytes == 0 { plan.reserve(span.name, PLACEHOLDER_BYTES, false) } else { span };
        let (largest, step) = (self.device.largest_binding(), self.device.min_storage_buffer_offset_alignment);
        demand!(bytes <= largest, Unsupported, "{name} would need a binding of {bytes} bytes, and this \
            device allows {largest}. Make it smaller, or request the device with higher limits.");
        demand!(self.device.can_bind_at(offset), Input,
            "The offset of {name} must be a multiple of {step} bytes; found {offset}.");
        Ok(Binding { binding, resource, offset, size: bytes })
    }
}

/// The values of each slice. A usual program has one.
fn slices_of(program: &Program, mut whole: Values) -> Vec<Values> {
    let Some(slices) = program.slices else { return vec![whole] };
    (slices.derive)(&mut whole);
    let numbered = (0..(slices.count)(&whole)).map(|slice| Values { slice, ..whole });
    let mut all: Vec<_> = numbered.collect();
    all.iter_mut().for_each(slices.each);
    all
}
