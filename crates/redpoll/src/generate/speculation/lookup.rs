//! Guesses that a text goes on as it did the last time that it ended in the same way.

use super::odds::{GRADES, Guesses, Odds, Source};

/// How far back a match is looked for. A search of this many tokens takes a few microseconds.
const REACH: usize = 16_384;

/// The shortest match of each grade.
const GRADE_LENS: [usize; GRADES] = [2, 3, 4, 6, 10];

/// No longer match is better than one of this length.
const LONG_ENOUGH: usize = 32;

pub(super) fn guess(tokens: &[u32], odds: &mut Odds, guesses: &mut Guesses) {
    let Some((end, len)) = longest_match(tokens) else { return };
    // A match that runs into the text's end goes round again, as "abab" does.
    for (index, &token) in tokens[end..].iter().cycle().enumerate() {
        let Some(grade) = GRADE_LENS.iter().rposition(|&least| len + index >= least) else { return };
        if !guesses.push(token, Source::EarlierText(grade), odds) {
            return;
        }
    }
}

/// Where the longest earlier copy of the text's end stops, and its length. Of equals it is the latest.
fn longest_match(tokens: &[u32]) -> Option<(usize, usize)> {
    let (&last, earlier) = tokens.split_last()?;
    let mut best: Option<(usize, usize)> = None;
    for (index, _) in earlier.iter().enumerate().rev().take(REACH).filter(|(_, token)| **token == last) {
        let pairs = tokens[..=index].iter().rev().zip(tokens.iter().rev());
        let len = pairs.take(LONG_ENOUGH).take_while(|(a, b)| a == b).count();
        if best.is_none_or(|(_, longest)| len > longest) {
            best = Some((index + 1, len));
        }
        if len == LONG_ENOUGH {
            break;
        }
    }
    best
}
