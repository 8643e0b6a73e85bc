//! The shaders: how each variant is put together, and their pipelines, compiled when first used.

use std::{collections::HashMap, num::NonZeroU64, sync::Mutex};

use redpoll_core::DType;

use crate::{Device, Result, layout::Layout, lock};

/// The most bytes of parameters that a kernel has.
pub(crate) const PARAMS_LEN: usize = 1024;

/// The most workgroups along one dimension of a dispatch.
pub(crate) const MOST_GROUPS: usize = 65_535;

/// The products number their workgroups `z · FOLD + y`, to get past [`MOST_GROUPS`].
pub(crate) const FOLD: usize = 1024;

/// What one thread's loops may add up to. Mesa's software driver silently ends them at 65,535.
pub(crate) const MOST_ITERATIONS: usize = 40_000;

/// What the kernels may use.
#[derive(Clone, Copy)]
pub(crate) struct Features {
    pub subgroups: bool,
    pub packed_dots: bool,
}

/// How kernels bind a storage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// A step's parameters and tables.
    Params,
    /// Weights.
    Read,
    /// Activations and states.
    Write,
}

/// A cache's head size, and whether it holds `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CacheForm {
    pub size: usize,
    pub exact: bool,
}

/// One variant of a shader. Each is described in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Gather,
    RowProducts,
    Prepare,
    Norm,
    AddNorm,
    NormShift,
    NormHeads,
    Embed(DType),
    Matvec { dtype: DType, tokens: usize },
    Matmul(DType),
    Wkv4,
    Wkv6 { size: usize },
    Wkv7 { size: usize },
    Convolve,
    Delta { keys: usize, values: usize },
    Append(CacheForm),
    Attend(CacheForm),
    Merge,
    Fill,
    Stream,
}

macro_rules! shaders {
    ($($name:literal),*) => { concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),*) };
}

/// The threads of a workgroup that advances a head of `size`.
pub(crate) fn head_threads(size: usize) -> usize {
    size.next_multiple_of(32).min(256)
}

impl Kernel {
    fn source(self, features: Features) -> String {
        let reductions = |threads: usize| {
            let code =
                if features.subgroups { shaders!("reduce_subgroups") } else { shaders!("reduce_shared") };
            format!("const THREADS = {threads}u;\n{code}")
        };
        let weights = |dtype: DType| {
            let code = match (dtype.is_quantized(), features.packed_dots) {
                (false, _) => shaders!("floats"),
                (true, true) => shaders!("codes", "dots_packed"),
                (true, false) => shaders!("codes", "dots_float"),
            };
            format!("{}\nconst FOLD = {FOLD}u;\n{code}", Layout::of(dtype).constants())
        };
        let head = |size| format!("const SIZE = {size}u;\n{}", reductions(head_threads(size)));
        let cache = |CacheForm { size, exact }| format!("const SIZE = {size}u;\nconst EXACT = {exact};\n");
        let (setting, code) = match self {
            Self::Gather => (String::new(), shaders!("gather")),
            Self::RowProducts => (String::new(), shaders!("row_products")),
            Self::Prepare => (String::new(), shaders!("prepare")),
            Self::Norm | Self::AddNorm | Self::NormShift => (reductions(256), shaders!("norm")),
            Self::NormHeads => (reductions(64), shaders!("norm_heads")),
            Self::Embed(dtype) => (weights(dtype), shaders!("embed")),
            Self::Matvec { dtype, tokens } => (
                format!("const TOKENS = {tokens}u;\n{}{}", weights(dtype), reductions(64)),
                shaders!("activation", "projection", "matvec"),
            ),
            Self::Matmul(dtype) => (weights(dtype), shaders!("activation", "projection", "matmul")),
            Self::Wkv4 => (String::new(), shaders!("wkv4")),
            Self::Wkv6 { size } => (head(size), shaders!("head", "wkv6")),
            Self::Wkv7 { size } => (head(size), shaders!("head", "wkv7")),
            Self::Convolve => (String::new(), shaders!("activation", "convolve")),
            Self::Delta { keys, values } => {
                (format!("const KEYS = {keys}u;\n{}", head(values)), shaders!("delta"))
            }
            Self::Append(form) => (cache(form), shaders!("cache", "append")),
            Self::Attend(form) => (cache(form) + &reductions(64), shaders!("cache", "attend")),
            Self::Merge => (String::new(), shaders!("merge")),
            Self::Fill | Self::Stream => (String::new(), shaders!("stream")),
        };
        [shaders!("common"), &setting, code].concat()
    }

    fn entry_point(self) -> &'static str {
        match self {
            Self::AddNorm => "add",
            Self::NormShift => "shift",
            Self::Fill => "fill",
            _ => "main",
        }
    }

    /// How it uses the last bind group, if it does.
    fn resource(self) -> Option<Access> {
        match self {
            Self::Gather | Self::RowProducts | Self::Prepare | Self::Merge => None,
            Self::Norm | Self::AddNorm | Self::NormHeads => None,
            Self::Embed(_) | Self::Matvec { .. } | Self::Matmul(_) => Some(Access::Read),
            _ => Some(Access::Write),
        }
    }
}

/// A device's pipelines.
pub(crate) struct Kernels {
    features: Features,
    /// For each [`Access`].
    layouts: [wgpu::BindGroupLayout; 3],
    pipelines: Mutex<HashMap<Kernel, wgpu::ComputePipeline>>,
}

impl Kernels {
    pub fn new(device: &wgpu::Device, features: Features) -> Self {
        use wgpu::BufferBindingType::{Storage, Uniform};
        let layout = |types: &[wgpu::BufferBindingType]| {
            let entry = |(&ty, binding)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty,
                    has_dynamic_offset: ty == Uniform,
                    min_binding_size: None,
                },
                count: None,
            };
            let entries: Vec<_> = types.iter().zip(0..).map(entry).collect();
            device
                .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
        };
        let [read, write] = [true, false].map(|read_only| Storage { read_only });
        let layouts = [layout(&[Uniform, read]), layout(&[read]), layout(&[write])];
        Self { features, layouts, pipelines: Mutex::default() }
    }

    pub fn bind(&self, device: &wgpu::Device, access: Access, buffer: &wgpu::Buffer) -> wgpu::BindGroup {
        let entry = |binding, size: usize| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer,
                offset: 0,
                size: NonZeroU64::new(size as u64),
            }),
        };
        let whole = buffer.size() as usize;
        let entries: &[_] = if access == Access::Params {
            &[entry(0, PARAMS_LEN), entry(1, whole)]
        } else {
            &[entry(0, whole)]
        };
        let layout = &self.layouts[access as usize];
        device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
    }

    fn compile(&self, device: &wgpu::Device, kernel: Kernel) -> wgpu::ComputePipeline {
        let label = format!("{kernel:?}");
        let source = wgpu::ShaderSource::Wgsl(kernel.source(self.features).into());
        // wgpu's counter in every loop keeps drivers from unrolling, and so arrays out of registers.
        let checks =
            wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
        #[allow(unsafe_code, reason = "kernels")]
        // SAFETY: every loop in the shaders counts up to a bound far below 2³², so it ends.
        let module = unsafe {
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label: Some(&label), source },
                checks,
            )
        };
        let groups = [Access::Params, Access::Write, Access::Read].into_iter().chain(kernel.resource());
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &groups
                .map(|access| Some(&self.layouts[access as usize]))
                .collect::<Vec<_>>(),
            immediate_size: 0,
        });
        device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&label),
            layout: Some(&layout),
            module: &module,
            entry_point: Some(kernel.entry_point()),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        })
    }
}

impl Device {
    pub(crate) fn pipeline(&self, kernel: Kernel) -> Result<wgpu::ComputePipeline> {
        let kernels = &self.0.kernels;
        if let Some(pipeline) = lock(&kernels.pipelines).get(&kernel) {
            return Ok(pipeline.clone());
        }
        // Without the lock, so that other runners go on meanwhile.
        let pipeline = self.guarded(|raw| kernels.compile(raw, kernel))?;
        self.count(|counts| counts.pipelines += 1);
        Ok(lock(&kernels.pipelines).entry(kernel).or_insert(pipeline).clone())
    }
}
