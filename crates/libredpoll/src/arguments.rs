//! C's arguments as Rust's values.
//!
//! Each pointer type here appears only as a parameter of an exported function, whose caller promises
//! what the header asks for. That promise is what makes their methods safe.

use std::{ffi::c_char, mem::MaybeUninit, path::Path, slice};

use redpoll::{GenerateOptions, Message, Prompt};
use serde_json::Value;

use crate::{
    boundary::{self, guarded},
    error::{Failure, Result, Status, attempt},
};

/// NULL, or a string that ends in a zero byte.
#[repr(transparent)]
pub struct CText(*const c_char);

impl CText {
    pub fn path(&self, name: &str) -> Result<&Path> {
        // SAFETY: the caller's promise, which lasts as long as this argument.
        unsafe { boundary::path(self.0, name) }.map_err(Failure::argument)
    }

    /// NULL is JSON's `null`.
    pub fn json(&self, name: &str) -> Result<Value> {
        if self.0.is_null() {
            return Ok(Value::Null);
        }
        // SAFETY: the caller's promise.
        let bytes = unsafe { boundary::bytes(self.0, name) }.map_err(Failure::argument)?;
        serde_json::from_slice(bytes)
            .map_err(|error| Failure::argument(format!("the {name} are not valid JSON: {error}")))
    }

    pub fn generate_options(&self) -> Result<GenerateOptions> {
        Ok(GenerateOptions::default().with_json(&self.json("options")?)?)
    }

    pub fn messages(&self) -> Result<Vec<Message>> {
        Ok(Prompt::messages_from_json(&self.json("messages")?)?)
    }

    pub fn strings(&self, name: &str) -> Result<Vec<String>> {
        serde_json::from_value(self.json(name)?)
            .map_err(|_| Failure::argument(format!("the {name} must be a list of strings")))
    }
}

/// NULL, or as many items as the next argument says.
#[repr(transparent)]
pub struct CArray<T>(*const T);

impl<T> CArray<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// # Safety
    /// `len` is the count that the caller passed with the pointer.
    pub unsafe fn items(&self, len: usize, name: &str) -> Result<&[T]> {
        let fault = match len {
            0 => return Ok(&[]),
            _ if self.0.is_null() => "is NULL",
            _ if !self.0.is_aligned() => "is not aligned",
            // Such as -1 for "ends in a zero byte".
            _ if len > isize::MAX as usize / size_of::<T>() => "has an impossible size",
            // SAFETY: the caller's promise, and the checks above.
            _ => return Ok(unsafe { slice::from_raw_parts(self.0, len) }),
        };
        Err(Failure::argument(format!("the pointer to the {name} {fault}")))
    }
}

impl CArray<u8> {
    /// # Safety
    /// As for [`items`](Self::items).
    pub unsafe fn text(&self, size: usize) -> Result<&str> {
        // SAFETY: the caller's promise.
        str::from_utf8(unsafe { self.items(size, "text") }?)
            .map_err(|error| Failure::argument(format!("the text is not UTF-8: {error}")))
    }
}

/// Where a new object goes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<Option<Box<T>>>>;

/// The argument called `name`, unless it is NULL.
pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failure::argument(format!("the {name} is NULL")))
}

/// Hands the caller what `make` gives, or else NULL and an error.
pub fn produce<T>(out: Out<'_, T>, make: impl FnOnce() -> Result<T>) -> Status {
    attempt(|| {
        let place = given(out, "pointer for the result")?.write(None);
        *place = Some(Box::new(make()?));
        Ok(())
    })
}

/// Frees an object. There is nobody to tell of a panic, beyond what its hook prints.
pub fn free<T>(object: Option<Box<T>>) {
    let _: Result<()> = guarded(|| {
        drop(object);
        Ok(())
    });
}
