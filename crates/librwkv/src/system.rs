//! The text of `rwkv_get_system_info_string`.

use std::{
    ffi::{CStr, CString},
    sync::LazyLock,
};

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

/// rwkv.cpp's keys in its order, then the version that tells this library from that one.
pub fn info() -> &'static CStr {
    static INFO: LazyLock<CString> = LazyLock::new(|| {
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
        let features = features.map(|(name, present)| format!("{name}={}", u8::from(present))).join(" ");
        CString::new(format!("{features} REDPOLL={}", env!("CARGO_PKG_VERSION"))).unwrap_or_default()
    });
    &INFO
}
