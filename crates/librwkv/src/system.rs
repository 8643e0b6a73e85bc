//! The text of `rwkv_get_system_info_string`.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString},
    sync::{LazyLock, Mutex},
};

use redpoll::ModelInfo;

use crate::boundary::lock;

/// The layers that each living context has on a GPU.
static GPU_LAYERS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// A context's entry in [`GPU_LAYERS`].
pub(crate) struct GpuUse(usize);

impl GpuUse {
    pub fn of(model: &ModelInfo) -> Self {
        // Contexts on the CPU take no lock, which a `fork` could leave held.
        if model.gpu_layers > 0 {
            lock(&GPU_LAYERS).push(model.gpu_layers);
        }
        Self(model.gpu_layers)
    }
}

impl Drop for GpuUse {
    fn drop(&mut self) {
        if self.0 > 0 {
            let mut counts = lock(&GPU_LAYERS);
            if let Some(index) = counts.iter().position(|&count| count == self.0) {
                counts.swap_remove(index);
            }
        }
    }
}

/// Whether this CPU is an `$arch` with the feature.
macro_rules! has {
    ($arch:literal, $detect:ident, $feature:tt) => {{
        #[cfg(target_arch = $arch)]
        let present = std::arch::$detect!($feature);
        #[cfg(not(target_arch = $arch))]
        let present = false;
        present
    }};
}

/// rwkv.cpp's keys in its order, the most layers that a context has on a GPU, and the version that
/// tells this library from that one.
pub fn info() -> &'static CStr {
    /// Callers keep the pointers, so each text that was ever given out stays.
    static TEXTS: Mutex<BTreeMap<usize, &CStr>> = Mutex::new(BTreeMap::new());
    static FEATURES: LazyLock<String> = LazyLock::new(|| {
        let features = [
            ("AVX", has!("x86_64", is_x86_feature_detected, "avx")),
            ("AVX2", has!("x86_64", is_x86_feature_detected, "avx2")),
            ("AVX512", has!("x86_64", is_x86_feature_detected, "avx512f")),
            ("FMA", has!("x86_64", is_x86_feature_detected, "fma")),
            ("NEON", has!("aarch64", is_aarch64_feature_detected, "neon")),
            ("ARM_FMA", cfg!(target_arch = "aarch64")),
            ("F16C", has!("x86_64", is_x86_feature_detected, "f16c")),
            ("FP16_VA", has!("aarch64", is_aarch64_feature_detected, "fp16")),
            ("WASM_SIMD", false),
            ("SSE3", has!("x86_64", is_x86_feature_detected, "sse3")),
            ("VSX", false),
        ];
        features.map(|(name, present)| format!("{name}={}", u8::from(present))).join(" ")
    });
    let layers = lock(&GPU_LAYERS).iter().copied().max().unwrap_or(0);
    lock(&TEXTS).entry(layers).or_insert_with(|| {
        let (gpu, version) = (u8::from(layers > 0), env!("CARGO_PKG_VERSION"));
        let text = format!("{} GPU={gpu} GPU_LAYERS={layers} REDPOLL={version}", *FEATURES);
        Box::leak(CString::new(text).unwrap_or_default().into_boxed_c_str())
    })
}
