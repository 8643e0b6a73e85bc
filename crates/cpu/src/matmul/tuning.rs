//! How a product is cut into tasks on each kind of CPU. No result depends on it.

use crate::Isa;

/// The most of [`Tuning::task_tokens`].
pub(super) const MOST_TASK_TOKENS: usize = 256;

/// More running threads than this are enough streams as they are, and need the smaller tasks.
const STREAMED_THREADS: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Tuning {
    /// The most tokens in a task: enough to hide unpacking the weights, and few enough that their
    /// inputs stay in the second-level cache. It is whole tiles of AMX.
    pub task_tokens: usize,
    /// The most tokens for which a task takes a panel from each stream of a matrix.
    pub streamed_tokens: usize,
    /// How many lines ahead each of those streams is fetched.
    pub stream_lead: usize,
}

impl Tuning {
    pub fn of(isa: Isa, running_threads: usize) -> Self {
        // 10 lines were best on Zen 3, and 24 on Sapphire Rapids.
        let stream_lead = if isa.has_wide_vectors() { 24 } else { 10 };
        if running_threads > STREAMED_THREADS {
            return Self { task_tokens: 128, streamed_tokens: 0, stream_lead };
        }
        if isa.has_tiles() {
            // Tiles outrun the last-level cache, unless four panels share each chunk of inputs that it gives.
            return Self { task_tokens: MOST_TASK_TOKENS, streamed_tokens: usize::MAX, stream_lead };
        }
        // More than 8 tokens wait for arithmetic, not for memory.
        Self { task_tokens: 128, streamed_tokens: 8, stream_lead }
    }
}
