//! Keeps the names of control tokens that are typed in a message from becoming those tokens.
//!
//! A template may trim, cut, quote or reorder messages, so their offsets in its output cannot be
//! known. Instead each name carries a mark after its first character through the template. Marks are
//! Unicode noncharacters, and a message that holds the escape character has it doubled.

use crate::Tokenizer;

const ESCAPE: char = '\u{fdd0}';
const LITERAL: char = '\u{fdd1}';

pub fn mark(tokenizer: &Tokenizer, text: &str) -> String {
    let mut starts = tokenizer.control_starts(text).peekable();
    if starts.peek().is_none() && !text.contains(ESCAPE) {
        return text.into();
    }
    let mut marked = String::with_capacity(text.len());
    for (offset, character) in text.char_indices() {
        marked.push(character);
        if character == ESCAPE {
            marked.push(ESCAPE);
        }
        if starts.next_if_eq(&offset).is_some() {
            marked.extend([ESCAPE, LITERAL]);
        }
    }
    marked
}

/// Returns the text without marks, and the offsets in it of the names that were marked.
pub fn unmark(marked: &str) -> (String, Vec<usize>) {
    if !marked.contains(ESCAPE) {
        return (marked.into(), Vec::new());
    }
    let (mut text, mut literal) = (String::with_capacity(marked.len()), Vec::new());
    let (mut characters, mut last_start) = (marked.chars().peekable(), 0);
    while let Some(character) = characters.next() {
        if character == ESCAPE
            && characters.next_if(|&next| next == ESCAPE || next == LITERAL) == Some(LITERAL)
        {
            literal.push(last_start);
        } else {
            last_start = text.len();
            text.push(character);
        }
    }
    (text, literal)
}
