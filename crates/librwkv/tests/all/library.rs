//! A client that finds the library's functions by name, as ctypes and purego do.
#![allow(unsafe_code, reason = "calls into C")]

use std::{
    ffi::{CString, c_char, c_int, c_void},
    fs,
    ops::ControlFlow,
    path::Path,
    ptr,
    sync::LazyLock,
};

use libloading::Library;
use redpoll_formats::{Checkpoint, ggmf};
use redpoll_testkit::RwkvSpec;
use tempfile::TempPath;

use crate::clients::library_path;

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: the library runs nothing when it is loaded, and the function has this signature.
    unsafe {
        let library = Library::new(library_path()).unwrap();
        library.get::<extern "C" fn(Handle, bool)>(b"rwkv_set_print_errors").unwrap()(ptr::null_mut(), false);
        library
    }
});

type Handle = *mut c_void;

/// Calls the function `name`, whose signature is given by the types of the arguments and the result.
macro_rules! call {
    ($name:expr, $($value:expr => $argument:ty),* ; $result:ty) => {{
        let (name, call) = ($name, |function: extern "C" fn($($argument),*) -> $result| function($($value),*));
        // SAFETY: each use has the header's signature, and buffers of the lengths that it asks for.
        call(*unsafe { LIBRARY.get(name.as_bytes()) }.unwrap())
    }};
}

#[repr(C)]
struct InitOption(c_int, *const c_char);

fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_encoded_bytes()).unwrap()
}

/// The error flags at `handle`, which must be set exactly if the call failed.
fn outcome(succeeded: bool, handle: Handle) -> Result<(), u32> {
    let flags = call!("rwkv_get_last_error", handle => Handle; u32);
    assert_eq!(succeeded, flags == 0, "flags {flags:#x}");
    if succeeded { Ok(()) } else { Err(flags) }
}

pub fn quantize(input: &Path, output: &Path, format: &str) -> Result<(), u32> {
    let (input, output, format) = (c_path(input), c_path(output), CString::new(format).unwrap());
    let done = call!("rwkv_quantize_model_file", input.as_ptr() => *const c_char,
        output.as_ptr() => *const c_char, format.as_ptr() => *const c_char; bool);
    outcome(done, ptr::null_mut())
}

/// A context, with a state and logits that its calls update in place.
pub struct Client {
    handle: Handle,
    pub state: Vec<f32>,
    pub logits: Vec<f32>,
}

impl Client {
    pub fn open(path: &Path) -> Result<Self, u32> {
        let path = c_path(path);
        Self::new(
            call!("rwkv_init_from_file", path.as_ptr() => *const c_char, 2 => u32, 0xdead_beef => u32; Handle),
        )
    }

    pub fn open_with(path: &Path, key: c_int, value: &str) -> Result<Self, u32> {
        let (path, value) = (c_path(path), CString::new(value).unwrap());
        let option = InitOption(key, value.as_ptr());
        Self::new(call!("rwkv_init_from_file_ex", path.as_ptr() => *const c_char, 1 => u32,
            &option => *const InitOption, 1 => usize; Handle))
    }

    fn new(handle: Handle) -> Result<Self, u32> {
        outcome(!handle.is_null(), ptr::null_mut())?;
        let buffer = |len: &str| vec![f32::NAN; call!(len, handle => Handle; usize)];
        let (mut state, logits) = (buffer("rwkv_get_state_len"), buffer("rwkv_get_logits_len"));
        let flat = state.as_mut_ptr();
        call!("rwkv_init_state", handle => Handle, flat => *mut f32; ());
        Ok(Self { handle, state, logits })
    }

    pub fn version(&self) -> [u32; 2] {
        ["rwkv_get_arch_version_major", "rwkv_get_arch_version_minor"]
            .map(|name| call!(name, self.handle => Handle; u32))
    }

    /// The logits after each token, from `rwkv_eval`.
    pub fn step_through(&mut self, tokens: &[u32]) -> Vec<Vec<f32>> {
        let step = |&token| {
            let (state, logits) = (self.state.as_mut_ptr(), self.logits.as_mut_ptr());
            let done = call!("rwkv_eval", self.handle => Handle, token => u32, state => *mut f32,
                state => *mut f32, logits => *mut f32; bool);
            outcome(done, self.handle).unwrap();
            self.logits.clone()
        };
        tokens.iter().map(step).collect()
    }

    pub fn read(&mut self, tokens: &[u32], chunk: usize) -> Result<(), u32> {
        let (state, logits) = (self.state.as_mut_ptr(), self.logits.as_mut_ptr());
        let done = call!("rwkv_eval_sequence_in_chunks", self.handle => Handle, tokens.as_ptr() => *const u32,
            tokens.len() => usize, chunk => usize, state => *mut f32, state => *mut f32, logits => *mut f32; bool);
        outcome(done, self.handle)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        call!("rwkv_free", self.handle => Handle; ());
    }
}

/// A generated model whose matrices can all be quantized, with its tensors in rwkv.cpp's order.
pub fn model_file(spec: RwkvSpec) -> TempPath {
    let file = RwkvSpec { ranks: [32; 4], ..spec }.build().file();
    let checkpoint = Checkpoint::from_bytes(fs::read(&file).unwrap()).unwrap();
    ggmf::write(&checkpoint, &file, |_| ControlFlow::Continue(())).unwrap();
    file
}
