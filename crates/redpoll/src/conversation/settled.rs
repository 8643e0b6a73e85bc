//! Keeps a turn's cost from growing with the conversation, where no context bounds its length.
//!
//! RWKV's template and a raw text write each turn on its own, so the tokens of early turns never change.
//! They are kept, and only the later turns are written and tokenized for each request.

use std::sync::Arc;

use super::Conversation;
use crate::{Message, Result};

/// Turns are settled when this many messages follow them, and again at twice as many.
const FOLLOWING_MESSAGES: usize = 8;

/// No token is this long, so the text after this many bytes cannot move a boundary before them.
const FOLLOWING_BYTES: usize = 256;

/// The first messages of a conversation, as tokens.
pub(super) struct Settled {
    pub messages: usize,
    pub tokens: Vec<u32>,
    /// It holds only while the conversation keeps this many messages, with which it was checked.
    pub checked_with: usize,
}

impl Conversation {
    /// Settles more messages, if enough have followed them.
    pub(super) fn settle(&mut self) -> Result<()> {
        let start = self.settled.as_ref().map_or(0, |settled| settled.messages);
        if self.messages.len() - start < 2 * FOLLOWING_MESSAGES || !self.is_written_turn_by_turn()? {
            return Ok(());
        }
        let following = |index: usize| &self.messages[index..];
        let is_far_enough = |&index: &usize| {
            following(index).len() >= FOLLOWING_MESSAGES
                && following(index).iter().map(|message| message.content.len()).sum::<usize>()
                    >= FOLLOWING_BYTES
        };
        let Some(end) = self.turn_starts().rev().take_while(|&index| index > start).find(is_far_enough)
        else {
            return Ok(());
        };
        let added = self.part_tokens(&self.messages[start..end], start == 0)?;
        let rest = self.part_tokens(following(end), false)?;
        // A token may span the seam, and then a later one is tried.
        if self.part_tokens(following(start), start == 0)? == [&added[..], &rest].concat() {
            let earlier = self.settled.as_ref().map_or(&[][..], |settled| &settled.tokens);
            let tokens = [earlier, &added].concat();
            self.settled =
                Some(Arc::new(Settled { messages: end, tokens, checked_with: self.messages.len() }));
        }
        Ok(())
    }

    fn is_written_turn_by_turn(&self) -> Result<bool> {
        let is_unbounded = self.model.info().context.is_none();
        Ok(is_unbounded
            && self.tools.is_empty()
            && (self.is_raw || self.model.language()?.template()?.is_turn_by_turn()))
    }

    /// The tokens of some of the messages. Only the first part gets what starts a text.
    fn part_tokens(&self, messages: &[Message], is_first: bool) -> Result<Vec<u32>> {
        let mut tokens = self.tokens_of(messages)?;
        if !is_first {
            tokens.drain(..self.start_marks(&tokens)?);
        }
        Ok(tokens)
    }

    /// How many of `tokens` are there only because they were encoded as the start of a text.
    pub(super) fn start_marks(&self, tokens: &[u32]) -> Result<usize> {
        let tokenizer = &self.model.language()?.tokenizer.0;
        Ok(usize::from(tokenizer.adds_bos() && tokens.first().copied() == tokenizer.bos()))
    }
}
