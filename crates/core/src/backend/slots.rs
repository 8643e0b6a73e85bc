//! What a sequence remembers: one slot for each layer, fixed in size or paged.

/// Tokens in a page of a [`PagedShape`].
pub const PAGE_TOKENS: usize = 64;

/// What one layer remembers of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotShape {
    /// A recurrence or a convolution, which every token overwrites.
    Fixed(FixedShape),
    /// Attention's keys and values, which every token adds to.
    Paged(PagedShape),
}

impl SlotShape {
    /// The shape, if the slot is fixed.
    pub fn fixed(self) -> Option<FixedShape> {
        match self {
            Self::Fixed(shape) => Some(shape),
            Self::Paged(_) => None,
        }
    }

    /// The shape, if the slot is paged.
    pub fn paged(self) -> Option<PagedShape> {
        match self {
            Self::Fixed(_) => None,
            Self::Paged(shape) => Some(shape),
        }
    }
}

/// Some rows of earlier inputs, and then a matrix of `keys × values` for each head.
///
/// Its *flat* form, which files and librwkv hold, is those floats one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FixedShape {
    /// Rows of earlier inputs: one for each [`Sublayer`] of RWKV, or a convolution's, oldest first.
    pub inputs: usize,
    /// Channels of each such row.
    pub width: usize,
    /// Number of matrices; 0 without a recurrence.
    pub heads: usize,
    /// Key channels of a head.
    pub keys: usize,
    /// Value channels of a head.
    pub values: usize,
    /// The order of the matrices in the flat form.
    pub memory: Memory,
}

/// What a recurrence keeps, named by its order in the flat form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// RWKV-4: one head whose three keys are a numerator, a denominator and their shared exponent.
    Sums,
    /// RWKV-5 and 6, and Gated DeltaNet: `[head][key][value]`.
    KeyByValue,
    /// RWKV-7: `[head][value][key]`.
    ValueByKey,
}

impl FixedShape {
    /// The slot of an RWKV layer. `heads` divides `width`, and RWKV-4 ignores it.
    pub fn rwkv(width: usize, heads: usize, memory: Memory) -> Self {
        match memory {
            Memory::Sums => Self { inputs: 2, width, heads: 1, keys: 3, values: width, memory },
            _ => Self { inputs: 2, width, heads, keys: width / heads, values: width / heads, memory },
        }
    }

    /// The slot of a convolution over `taps` tokens, the current one included.
    pub fn convolution(width: usize, taps: usize) -> Self {
        Self { inputs: taps - 1, width, heads: 0, keys: 0, values: 0, memory: Memory::KeyByValue }
    }

    /// Floats in the flat form.
    pub fn flat_len(&self) -> usize {
        self.inputs * self.width + self.heads * self.keys * self.values
    }
}

/// The two halves of an RWKV layer, in the order of their rows in its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sublayer {
    /// The feed-forward half.
    ChannelMix,
    /// The recurrent half.
    TimeMix,
}

/// The keys and values kept for each token.
///
/// Their *portable* form, which files hold, is `[keys, values][head][channel]`, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PagedShape {
    /// Key and value heads.
    pub heads: usize,
    /// At most [`MAX_ATTENTION_HEAD`](super::MAX_ATTENTION_HEAD).
    pub head_size: usize,
    /// Whether entries are `f32` rather than `f16`.
    pub exact: bool,
    /// How many tokens a query sees, its own included, if not all.
    pub window: Option<usize>,
}

impl PagedShape {
    /// The bytes of one token in the portable form.
    pub fn token_bytes(&self) -> usize {
        2 * self.heads * self.head_size * if self.exact { 4 } else { 2 }
    }

    /// The first token that the query at `position` sees.
    pub fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The start of the first page that a slot needs once it has read `len` tokens.
    pub fn first_needed(&self, len: usize) -> usize {
        self.first_seen(len) / PAGE_TOKENS * PAGE_TOKENS
    }

    /// The most pages that a slot holds while it reads `len` tokens, at most `step` at a time.
    pub fn most_pages(&self, len: usize, step: usize) -> usize {
        let in_window = |window: usize| window.saturating_add(step).div_ceil(PAGE_TOKENS) + 1;
        len.div_ceil(PAGE_TOKENS).min(self.window.map_or(usize::MAX, in_window))
    }
}
