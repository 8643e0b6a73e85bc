//! What every other crate agrees on: the weight types and the operators of a back end.
#![forbid(unsafe_code)]

pub mod backend;
pub mod blocks;
mod dtype;
pub mod quantize;
pub mod rotated;

pub use dtype::{
    ALL_TYPES, Coding, DType, Descriptor, Levels, NESTED_RUNS, Scales, Table, UnknownDType, stored_type,
};

/// Empties `list` and returns its allocation for elements of the same size and alignment.
///
/// A list of borrows cannot outlive one step, but with this its memory can, so that a steady loop
/// allocates nothing.
pub fn recycle<A, B>(mut list: Vec<A>) -> Vec<B> {
    const { assert!(size_of::<A>() == size_of::<B>() && align_of::<A>() == align_of::<B>()) };
    list.clear();
    // The standard library collects in place when the layouts agree.
    list.into_iter().map(|_| unreachable!("the list is empty")).collect()
}
