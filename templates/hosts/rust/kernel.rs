// ---- Errors, devices, and the choice of a bundle ----

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The call is wrong.
    Input(String),
    /// The call is valid, and the device cannot run it.
    Unsupported(String),
}

impl std::fmt::Display for Error {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Error::Input(message) | Error::Unsupported(message)) = self;
        out.write_str(message)
    }
}

impl std::error::Error for Error {}

macro_rules! demand {
    ($holds:expr, $kind:ident, $($message:tt)+) => {
        if !$holds {
            return Err(Error::$kind(format!($($message)+)));
        }
    };
}

/// What a device offers. The limits have wgpu's names, and the defaults are WebGPU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub shader_f16: bool,
    /// The lanes that every subgroup has, or 0 without that feature. See `LANE_PROBE`.
    pub subgroup_size: u32,
    pub max_compute_workgroup_storage_size: u32,
    pub max_compute_invocations_per_workgroup: u32,
    pub max_compute_workgroup_size_x: u32,
    pub max_storage_buffers_per_shader_stage: u32,
    pub max_storage_buffer_binding_size: u64,
    pub max_buffer_size: u64,
    pub min_storage_buffer_offset_alignment: u32,
    /// The operations in one submission. The default takes 0.7 s at 0.2 TFLOP/s.
    pub max_work: u64,
}

impl Default for Device {
    fn default() -> Self {
        Device {
            shader_f16: false,
            subgroup_size: 0,
            max_compute_workgroup_storage_size: 16384,
            max_compute_invocations_per_workgroup: 256,
            max_compute_workgroup_size_x: 256,
            max_storage_buffers_per_shader_stage: 8,
            max_storage_buffer_binding_size: 1 << 27,
            max_buffer_size: 1 << 28,
            min_storage_buffer_offset_alignment: 256,
            max_work: 1 << 37,
        }
    }
}

impl Device {
    fn largest_binding(&self) -> u64 {
        self.max_storage_buffer_binding_size.min(self.max_buffer_size).min(u32::MAX.into()) & !15
    }

    fn can_bind_at(&self, offset: u64) -> bool {
        offset.checked_rem(self.min_storage_buffer_offset_alignment.into()) == Some(0)
    }

    /// The first thing that `program` needs and this lacks, in words.
    fn shortfall(&self, program: &Program) -> Option<String> {
        if program.needs_f16 && !self.shader_f16 {
            return Some("the feature shader-f16".into());
        }
        let most = |count: fn(&Pass) -> u32| program.all_passes().map(count).max().unwrap_or(0);
        let buffers = most(|pass| pass.slots.iter().filter_map(|slot| slot.1).count() as u32);
        let threads = self.max_compute_invocations_per_workgroup.min(self.max_compute_workgroup_size_x);
        let needs = [
            (program.subgroup_size, self.subgroup_size, "lanes in a subgroup"),
            (program.shared_bytes, self.max_compute_workgroup_storage_size, "bytes of workgroup memory"),
            (most(|pass| pass.threads), threads, "invocations in a workgroup"),
            (buffers, self.max_storage_buffers_per_shader_stage, "storage buffers"),
        ];
        match needs.iter().find(|(needed, offered, _)| needed > offered) {
            Some((needed, _, what)) => Some(format!("{needed} {what}")),
            None => self.shortfall(program.sliced?),
        }
    }
}

/// The programs of one `--arch`, on one device. It owns nothing there.
#[derive(Clone, Copy)]
pub struct Kernel {
    bundle: &'static Bundle,
    device: Device,
}

impl Kernel {
    /// The best bundle that `device` runs.
    pub fn new(device: &Device) -> Result<Kernel, Error> {
        let mut reasons = String::new();
        for bundle in BUNDLES {
            match Kernel::of(bundle, device) {
                Ok(kernel) => return Ok(kernel),
                Err(reason) => reasons += &format!(" {reason}"),
            }
        }
        Err(Error::Unsupported(format!("No bundled kernel runs on this device.{reasons}")))
    }

    /// The bundle of one `--arch`, or what the device lacks for it.
    pub fn with_arch(arch: &str, device: &Device) -> Result<Kernel, Error> {
        let Some(bundle) = BUNDLES.iter().find(|bundle| bundle.arch == arch) else {
            let archs: Vec<_> = BUNDLES.iter().map(|bundle| bundle.arch).collect();
            return Err(Error::Input(format!("arch must be one of {archs:?}; found {arch:?}.")));
        };
        Kernel::of(bundle, device)
    }

    fn of(bundle: &'static Bundle, device: &Device) -> Result<Kernel, Error> {
        match bundle.programs.iter().find_map(|program| device.shortfall(program)) {
            Some(lack) => Err(Error::Unsupported(format!("{} needs {lack}.", bundle.arch))),
            None => Ok(Kernel { bundle, device: *device }),
        }
    }

    pub fn arch(&self) -> &'static str {
        self.bundle.arch
    }

    /// Those to compile ahead of the first call. Their `sliced` forms can wait for a plan to name one.
    pub fn programs(&self) -> &'static [&'static Program] {
        self.bundle.programs
    }
}
