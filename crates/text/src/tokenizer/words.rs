//! Cuts text into the words inside which a byte-level tokenizer merges.

use regex_automata::{Anchored, Input, Match, meta::Regex};

use crate::error::Parsed;

/// GPT-2's pattern, which `tokenizer.json`'s `ByteLevel` step implies.
pub const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub const ONE_DIGIT: &str = r"\p{N}";

/// Nearly every pattern ends so: a run of white space leaves its last character to the word after it.
/// Doing that look-ahead by hand lets an automaton run the rest, in linear time and with no stack.
const SPACE_RULE: &str = r"|\s+(?!\S)|\s+";

/// One pattern. Each match is a word, and so is the text between two.
pub struct Cutter {
    pub pattern: String,
    /// Its second pattern, if it has one, is the run of white space of [`SPACE_RULE`].
    regex: Regex,
}

impl Cutter {
    /// Fails if the pattern needs backtracking.
    pub fn new(pattern: &str) -> Parsed<Self> {
        let patterns = match pattern.strip_suffix(SPACE_RULE) {
            Some(head) => vec![head, r"\s+"],
            None => vec![pattern],
        };
        let config = Regex::config().hybrid_cache_capacity(16 << 20);
        let regex = Regex::builder().configure(config).build_many(&patterns);
        Ok(Self { pattern: pattern.into(), regex: regex.map_err(|error| error.to_string())? })
    }

    fn next_match(&self, text: &str, from: usize) -> Option<Match> {
        let input = Input::new(text).range(from..);
        // A match usually starts at once, and then its start needs no search backwards.
        let found = self.regex.search(&input.clone().anchored(Anchored::Yes));
        found.or_else(|| self.regex.search(&input)).filter(|found| !found.is_empty())
    }

    fn end_of(found: Match, text: &str) -> usize {
        let leaves_space = found.pattern().as_usize() == 1 && found.end() < text.len();
        let last = text.floor_char_boundary(found.end() - 1);
        if leaves_space && last > found.start() { last } else { found.end() }
    }
}

/// Cuts `text` by the first cutter, each of its words by the second, and so on.
pub fn cut(cutters: &[Cutter], text: &str, emit: &mut dyn FnMut(&str)) {
    let Some((cutter, later)) = cutters.split_first() else { return emit(text) };
    let mut done = 0;
    while done < text.len() {
        let Some(found) = cutter.next_match(text, done) else { return cut(later, &text[done..], emit) };
        if found.start() > done {
            cut(later, &text[done..found.start()], emit);
        }
        done = Cutter::end_of(found, text);
        cut(later, &text[found.start()..done], emit);
    }
}
