//! A lower bound on a text's tokens, so that a prompt that is far too long need not be encoded.
//!
//! A token of two bytes or more that covers a byte also covers one of its neighbours. If no token with
//! either pair is longer than `n`, the byte is at least `1/n` of a token. The bound adds up these shares.

use super::{
    Encoder, Tables, Tokenizer,
    merge::pair_index,
    ranked::{Form, composed},
    spelling::METASPACE,
};

/// One token, in fixed point.
const WHOLE: u16 = 1 << 15;
/// Tokens that are not counted, since the text's ends may compose with what surrounds it.
const SLACK: usize = 4;

pub struct Shares {
    /// For each pair of bytes, [`WHOLE`] over the length of the longest token that holds it. It is 0 if
    /// the tokenizer may drop or respell either byte.
    of_pair: Vec<u16>,
    habits: Habits,
}

/// What a tokenizer may do to a text before it looks for tokens.
#[derive(Clone, Copy, Default)]
struct Habits {
    composes: bool,
    drops_spaces: bool,
    reads_metaspace: bool,
    /// Anything at all, such as changing case.
    rewrites: bool,
}

impl Tokenizer {
    /// No text that contains `text`, trimmed or not, encodes to fewer tokens. For prose this is about a
    /// quarter of the true count, and takes one pass with a table lookup for each byte.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        let shares = self.tables.shares.get_or_init(|| Shares::new(&self.tables));
        let text = text.trim();
        let text = if shares.habits.composes { composed(text) } else { text.into() };
        let mut sum = 0;
        for window in text.as_bytes().windows(3) {
            // Templates drop blank lines, so of all white space only the space itself can count.
            if window[1] > b' ' || (window[1] == b' ' && !shares.habits.drops_spaces) {
                let left = shares.of_pair[class_pair(window[0], window[1])];
                let right = shares.of_pair[class_pair(window[1], window[2])];
                sum += u64::from(left.min(right));
            }
        }
        ((sum / u64::from(WHOLE)) as usize).saturating_sub(SLACK)
    }
}

impl Shares {
    fn new(tables: &Tables) -> Self {
        let habits = Habits::of(&tables.encoder);
        let mut of_pair = vec![WHOLE; 1 << 16];
        let mut has_token = [false; 256];
        for (_, kind, bytes) in tables.vocabulary.iter() {
            if let [byte] = *bytes {
                has_token[usize::from(byte)] |= kind.has_text();
            }
            for pair in bytes.windows(2) {
                let share = &mut of_pair[class_pair(pair[0], pair[1])];
                *share = (usize::from(WHOLE) / bytes.len()).min(usize::from(*share)) as u16;
            }
        }
        let is_doubtful = |byte: u8| {
            habits.rewrites
                || !has_token[usize::from(byte)]
                || (habits.reads_metaspace && METASPACE.as_bytes().contains(&byte))
                // Unicode has white space beyond ASCII.
                || (habits.drops_spaces && !byte.is_ascii())
        };
        for byte in (0..=u8::MAX).filter(|&byte| is_doubtful(byte)) {
            for other in 0..=u8::MAX {
                of_pair[pair_index(byte, other)] = 0;
                of_pair[pair_index(other, byte)] = 0;
            }
        }
        Self { of_pair, habits }
    }
}

impl Habits {
    fn of(encoder: &Encoder) -> Self {
        let none = Self::default();
        match encoder {
            Encoder::Greedy(_) => none,
            Encoder::Scored(bpe) => Self { drops_spaces: bpe.spaces.collapse, reads_metaspace: true, ..none },
            Encoder::Ranked(bpe) => Self {
                composes: matches!(bpe.form, Form::Bytes { nfc: true, .. }),
                drops_spaces: bpe.strips_spaces(),
                reads_metaspace: matches!(bpe.form, Form::Characters(_)),
                rewrites: false,
            },
            Encoder::Pipeline(pipeline) => {
                Self { composes: true, drops_spaces: true, rewrites: !pipeline.keeps_text, ..none }
            }
        }
    }
}

/// Line breaks and tabs count as spaces, so that the bound holds when a template changes them.
fn class_pair(left: u8, right: u8) -> usize {
    let class = |byte: u8| if byte.is_ascii_whitespace() { b' ' } else { byte };
    pair_index(class(left), class(right))
}
