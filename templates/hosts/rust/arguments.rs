// ---- Reading a call ----

/// An array in one of the caller's buffers.
pub struct View<'a, B> {
    pub buffer: &'a B,
    /// Of the whole buffer, in bytes.
    pub buffer_size: u64,
    /// In bytes.
    pub offset: u64,
    pub shape: Option<&'a [usize]>,
    /// In elements. Without them, the array is packed.
    pub strides: Option<&'a [usize]>,
}

impl<'a, B> View<'a, B> {
    pub fn new(buffer: &'a B, buffer_size: u64) -> Self {
        View { buffer, buffer_size, offset: 0, shape: None, strides: None }
    }

    pub fn offset(self, offset: u64) -> Self {
        View { offset, ..self }
    }

    pub fn shape(self, shape: &'a [usize]) -> Self {
        View { shape: Some(shape), ..self }
    }

    pub fn strides(self, strides: &'a [usize]) -> Self {
        View { strides: Some(strides), ..self }
    }
}

enum Form {
    Packed,
    Rows { alignment: i64 },
    Table,
}

struct Axes {
    shape: Vec<i64>,
    strides: Vec<i64>,
}

/// What a program asks of one of the caller's arrays.
struct Array {
    name: &'static str,
    dtype: &'static str,
    item_bytes: i64,
    is_written: bool,
    form: Form,
    rank: usize,
    needs_all_axes: bool,
    shape: Option<fn(&Values) -> Vec<i64>>,
    define: fn(&mut Values, &Axes),
}

fn size(name: &str, value: usize) -> Result<i64, Error> {
    demand!(value <= i32::MAX as usize, Input, "{name} must be at most {}; found {value}.", i32::MAX);
    Ok(value as i64)
}

fn round_up(bytes: i64, step: i64) -> u64 {
    product(&[ceil_div(bytes, step), step]) as u64
}

impl Array {
    /// Checks `view`, and adds its sizes and strides to `values`.
    fn read<'a, B>(&self, view: &View<'a, B>, values: &mut Values) -> Result<Span<'a, B>, Error> {
        let (Array { name, dtype, .. }, View { offset, buffer_size, .. }) = (self, view);
        let step = if let Form::Rows { alignment } = self.form { alignment.max(4) } else { 4 };
        demand!(offset.checked_rem(step as u64) == Some(0), Input,
            "The offset of {name} must be a multiple of {step} bytes; found {offset}.");
        let shape = self.read_shape(view.shape, values)?;
        let strides = self.read_strides(view.strides, &shape)?;
        let reach = |total, (size, stride): (&i64, &i64)| sum(&[total, product(&[size - 1, *stride])]);
        let span = if shape.contains(&0) { 0 } else { shape.iter().zip(&strides).fold(1, reach) };
        let bytes = round_up(product(&[span, self.item_bytes]), 4);
        demand!(bytes <= buffer_size.saturating_sub(*offset), Input,
            "{name} is {dtype}{shape:?} and needs {bytes} bytes from offset {offset}; \
             its buffer has {buffer_size}.");
        demand!(!matches!(self.form, Form::Table) || span <= i32::MAX.into(), Unsupported,
            "{name} spans {span} elements, and tables are indexed in 32 bits.");
        (self.define)(values, &Axes { shape, strides });
        Ok(Span { name, resource: Resource::Given(view.buffer), offset: *offset, bytes })
    }

    /// Leading axes that are left out get `filler`.
    fn with_all_axes(&self, what: &str, given: &[usize], filler: i64, fewest: usize) -> Result<Vec<i64>, Error> {
        let Array { name, rank, .. } = *self;
        demand!((fewest..=rank).contains(&given.len()), Input,
            "The {what} of {name} must be {rank} numbers; found {given:?}.");
        let mut axes = vec![filler; rank - given.len()];
        axes.extend(given.iter().map(|number| i64::try_from(*number).unwrap_or(i64::MAX)));
        Ok(axes)
    }

    fn read_shape(&self, given: Option<&[usize]>, values: &Values) -> Result<Vec<i64>, Error> {
        let (name, wanted) = (self.name, self.shape.map(|shape| shape(values)));
        let Some(given) = given else {
            let unknown = || format!("Only you know the shape of {name}. Give its view a shape.");
            return wanted.ok_or_else(|| Error::Input(unknown()));
        };
        let shape = self.with_all_axes("shape", given, 1, if self.needs_all_axes { self.rank } else { 0 })?;
        match wanted {
            Some(wanted) => demand!(shape == wanted, Input,
                "For these sizes, {name} must have the shape {wanted:?}; found {given:?}."),
            None => demand!(most(&shape) <= i32::MAX.into(), Input,
                "Each axis of {name} must be at most {}; found {given:?}.", i32::MAX),
        }
        Ok(shape)
    }

    fn read_strides(&self, given: Option<&[usize]>, shape: &[i64]) -> Result<Vec<i64>, Error> {
        let packed = |axis: usize| product(&shape[axis + 1..]);
        let moves = |axis: &usize| shape[*axis] > 1 && !shape.contains(&0);
        // An axis that moves and has no stride would broadcast in silence.
        let fewest = (0..self.rank).find(moves).map_or(0, |axis| self.rank - axis);
        let strides = match given {
            Some(given) => self.with_all_axes("strides", given, 0, fewest)?,
            None => (0..self.rank).map(packed).collect(),
        };
        let name = self.name;
        for axis in (0..self.rank).filter(moves) {
            let stride = strides[axis];
            match self.form {
                Form::Packed => demand!(stride == packed(axis), Input,
                    "{name} must be packed; found the strides {strides:?}."),
                Form::Rows { alignment } => {
                    let step = alignment / self.item_bytes;
                    let fits = if axis + 1 == self.rank { stride == 1 } else { stride % step == 0 };
                    demand!(fits, Input, "{name} must have contiguous rows that lie multiples of \
                        {step} elements apart; found the strides {strides:?}.");
                }
                Form::Table => {}
            }
            demand!(stride > 0 || !self.is_written, Input,
                "{name} is written, so it cannot broadcast; found the strides {strides:?}.");
        }
        // Each axis must step over all that those with shorter strides reach.
        for axis in (0..self.rank).filter(moves).filter(|_| self.is_written) {
            let inner = (0..self.rank).filter(moves).filter(|x| *x != axis && strides[*x] <= strides[axis]);
            let reach = inner.fold(1, |total, x| sum(&[total, product(&[shape[x] - 1, strides[x]])]));
            demand!(strides[axis] >= reach, Input,
                "{name} is written, so it cannot overlap itself; found the strides {strides:?}.");
        }
        Ok((0..self.rank).map(|axis| if moves(&axis) { strides[axis] } else { 0 }).collect())
    }
}

/// A call that has passed its program's checks.
struct Call<'a, B> {
    values: Values,
    /// First the caller's arrays, in the program's order.
    spans: Vec<Span<'a, B>>,
}

impl Kernel {
    fn read_sizes(&self, program: &Program, sizes: &Sizes) -> Result<Values, Error> {
        let mut values = Values {
            max_binding_bytes: self.device.largest_binding() as i64,
            max_work: self.device.max_work.clamp(1, 1 << 62) as i64,
            ..Default::default()
        };
        (program.scalars)(&mut values);
        sizes.define(&mut values)?;
        Ok(values)
    }

    fn read_call<'a, B>(&self, program: &Program, arrays: &Arrays<'a, B>, sizes: &Sizes) -> Result<Call<'a, B>, Error> {
        let mut values = self.read_sizes(program, sizes)?;
        let pairs = program.arrays.iter().zip(arrays.views());
        let spans = pairs.map(|(array, view)| array.read(view, &mut values)).collect::<Result<_, _>>()?;
        (program.derive)(&mut values);
        if let Some((_, message)) = program.checks.iter().find(|(holds, _)| holds(&values) == 0) {
            let found: Vec<_> = SIZE_NAMES.iter().zip(sizes.counts()).map(|(x, n)| format!("{x} {n}")).collect();
            return Err(Error::Input(format!("For this kernel, {message}; found {}.", found.join(", "))));
        }
        Ok(Call { values, spans })
    }

    /// WebGPU refuses a dispatch that breaks these rules, and says less of why.
    fn demand_apart<B: PartialEq>(&self, program: &Program, spans: &[Span<B>]) -> Result<(), Error> {
        let used = || program.arrays.iter().zip(spans).filter(|(_, span)| span.bytes > 0);
        for (_, written) in used().filter(|(array, _)| array.is_written) {
            for (array, other) in used().filter(|(_, x)| x.name != written.name && x.resource == written.resource) {
                let (a, b) = (written.name, other.name);
                demand!(array.is_written, Input,
                    "{a} and {b} share a buffer, and WebGPU cannot bind one buffer for both writing and reading.");
                if written.offset <= other.offset {
                    let (end, start) = (written.offset + written.bytes, other.offset - self.lead(other));
                    demand!(end <= other.offset, Input, "{a} and {b} overlap.");
                    demand!(end <= start, Input, "The bindings of {a} and {b} would overlap. Start {b} at a \
                        multiple of {} bytes.", self.device.min_storage_buffer_offset_alignment);
                }
            }
        }
        Ok(())
    }
}
