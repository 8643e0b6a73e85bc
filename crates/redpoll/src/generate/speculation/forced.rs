//! Guesses at text that a schema or a tool leaves no choice about, such as the rest of a key.

use super::odds::{GRADES, Guesses, Odds, Source};

/// `tokens` spell the forced text. The model may still cut that text elsewhere, most of all at its end,
/// where a token can run on into what is free.
pub(super) fn guess(tokens: &[u32], odds: &mut Odds, guesses: &mut Guesses) {
    for (index, &token) in tokens.iter().enumerate() {
        let tokens_after = tokens.len() - 1 - index;
        if !guesses.push(token, Source::Grammar(tokens_after.min(GRADES - 1)), odds) {
            return;
        }
    }
}
