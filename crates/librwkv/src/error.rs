//! rwkv.cpp's error flags, and where they wait to be read.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use redpoll::{ErrorKind, compat::file_error_kind};
use redpoll_formats::ErrorKind as FileErrorKind;

use crate::boundary::{Panicked, guarded, print_error};

/// `enum rwkv_error_flags`. A value is one category plus at most one cause.
pub mod flags {
    pub const ARGS: u32 = 0x100;
    pub const FILE: u32 = 0x200;
    pub const MODEL: u32 = 0x300;
    pub const MODEL_PARAMS: u32 = 0x400;
    pub const GRAPH: u32 = 0x500;
    pub const CTX: u32 = 0x600;

    pub const ALLOC: u32 = 1;
    pub const FILE_OPEN: u32 = 2;
    pub const FILE_READ: u32 = 4;
    pub const FILE_WRITE: u32 = 5;
    pub const FILE_MAGIC: u32 = 6;
    pub const FILE_VERSION: u32 = 7;
    pub const DATA_TYPE: u32 = 8;
    pub const UNSUPPORTED: u32 = 9;
    pub const SHAPE: u32 = 10;
    pub const DIMENSION: u32 = 11;
    pub const DATA: u32 = 13;
    pub const PARAM_MISSING: u32 = 14;
}

use flags::*;

pub type Result<T> = std::result::Result<T, Failure>;

/// Why a call failed, for its caller and for stderr.
pub struct Failure {
    flags: u32,
    message: String,
}

impl Failure {
    pub fn new(flags: u32, message: impl ToString) -> Self {
        Self { flags, message: message.to_string() }
    }

    pub fn argument(message: impl ToString) -> Self {
        Self::new(ARGS, message)
    }
}

fn file_flags(kind: FileErrorKind) -> u32 {
    use FileErrorKind::*;
    match kind {
        Open => FILE | FILE_OPEN,
        ShortHeader => FILE | FILE_READ,
        Write => FILE | FILE_WRITE,
        BadMagic => FILE | FILE_MAGIC,
        BadVersion => FILE | FILE_VERSION,
        BadHeaderType => FILE | DATA_TYPE,
        Unsupported => MODEL | UNSUPPORTED,
        TensorHeaderCut | LastTensorCut => MODEL_PARAMS | FILE_READ,
        BadTensorType => MODEL_PARAMS | DATA_TYPE,
        BadRank | BadShape => MODEL_PARAMS | SHAPE,
        EmbeddingShape => MODEL_PARAMS | DIMENSION,
        TensorDataCut | MissingTensor => MODEL_PARAMS | PARAM_MISSING,
        _ => MODEL_PARAMS | DATA,
    }
}

impl From<redpoll_formats::Error> for Failure {
    fn from(error: redpoll_formats::Error) -> Self {
        Self::new(file_flags(error.kind()), error)
    }
}

impl From<redpoll::Error> for Failure {
    fn from(error: redpoll::Error) -> Self {
        let flags = match (file_error_kind(&error), error.kind()) {
            (Some(kind), _) => file_flags(kind),
            (None, ErrorKind::InvalidArgument) => ARGS,
            (None, ErrorKind::Device) => CTX | ALLOC,
            (None, _) => MODEL,
        };
        Self::new(flags, error)
    }
}

impl From<Panicked> for Failure {
    fn from(panicked: Panicked) -> Self {
        Self::new(GRAPH, panicked)
    }
}

/// The errors of one context.
pub struct Slot {
    flags: AtomicU32,
    print: AtomicBool,
}

impl Slot {
    /// An empty slot that prints if `parent` does.
    pub fn inheriting(parent: Errors<'_>) -> Self {
        Self { flags: AtomicU32::new(0), print: AtomicBool::new(parent.prints()) }
    }
}

thread_local! {
    static FLAGS: Cell<u32> = const { Cell::new(0) };
}

/// One for the process, since a goroutine may set it on one thread and load on another.
static PRINT: AtomicBool = AtomicBool::new(true);

/// Where a call's error goes.
#[derive(Clone, Copy)]
pub enum Errors<'a> {
    /// To the calling thread, which reads it with a NULL context.
    Global,
    Context(&'a Slot),
}

impl<'a> Errors<'a> {
    /// Clears the last error, runs `call`, and records its failure.
    pub fn attempt<T>(self, call: impl FnOnce() -> Result<T>) -> Option<T> {
        self.take();
        guarded(call)
            .map_err(|Failure { flags, message }| {
                self.replace(flags);
                if self.prints() {
                    print_error(message);
                }
            })
            .ok()
    }

    /// Reads and clears the last error.
    pub fn take(self) -> u32 {
        self.replace(0)
    }

    pub fn prints(self) -> bool {
        self.switch().load(Relaxed)
    }

    pub fn set_prints(self, print: bool) {
        self.switch().store(print, Relaxed);
    }

    fn replace(self, flags: u32) -> u32 {
        match self {
            Self::Global => FLAGS.replace(flags),
            Self::Context(slot) => slot.flags.swap(flags, Relaxed),
        }
    }

    fn switch(self) -> &'a AtomicBool {
        match self {
            Self::Global => &PRINT,
            Self::Context(slot) => &slot.print,
        }
    }
}
