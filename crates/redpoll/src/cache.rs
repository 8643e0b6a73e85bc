//! States that were computed before, in memory and in a folder, so that a prompt's start is read only once.

mod folder;
mod index;
mod listing;
mod prefix;
mod shelf;
#[cfg(test)]
mod tests;
mod writer;

pub use self::prefix::CacheOptions;
pub(crate) use self::{index::common_len, prefix::PrefixCache};
