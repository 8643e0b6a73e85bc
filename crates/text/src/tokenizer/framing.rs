//! The input of an encoder model: one text or two, among tokens such as `[CLS]` and `[SEP]`.

use tokenizers::{Encoding, PostProcessor, PostProcessorWrapper, Token};

use super::{Tokenizer, pipeline::without_panics};
use crate::error::{Error, Parsed, Result};

/// In a frame, these ids stand for the two texts.
pub const TEXTS: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// What [`Tokenizer::encode_for_encoder`] returns.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encoded {
    /// The tokens.
    pub ids: Vec<u32>,
    /// For each token, the segment that it belongs to: 0 for the first text, and usually 1 for the second.
    pub type_ids: Vec<u32>,
    /// Whether the end of a text was left out.
    pub truncated: bool,
}

/// A token of a frame, or one of [`TEXTS`].
#[derive(Clone, Copy)]
pub struct Slot {
    pub id: u32,
    pub type_id: u32,
}

pub struct Frames {
    pub single: Vec<Slot>,
    pub pair: Vec<Slot>,
}

impl Frames {
    /// A post-processor shows its frames by what it puts around two stand-ins.
    pub fn of(processor: Option<&PostProcessorWrapper>) -> Parsed<Self> {
        let Some(processor) = processor else { return Ok(Self::around(None, None)) };
        let text = |index: usize| {
            Encoding::from_tokens(vec![Token::new(TEXTS[index], "a".into(), (0, 1))], index as u32)
        };
        let frame = |second| -> Parsed<Vec<Slot>> {
            let framed = without_panics(|| processor.process(text(0), second, true))?;
            let slots = framed.get_ids().iter().zip(framed.get_type_ids());
            Ok(slots.map(|(&id, &type_id)| Slot { id, type_id }).collect())
        };
        Ok(Self { single: frame(None)?, pair: frame(Some(text(1)))? })
    }

    /// BERT's frames: `opening A closing`, and `opening A closing B closing`.
    pub fn around(opening: Option<u32>, closing: Option<u32>) -> Self {
        let slots =
            |ids: [Option<u32>; 3], type_id| ids.into_iter().flatten().map(move |id| Slot { id, type_id });
        let first = slots([opening, Some(TEXTS[0]), closing], 0);
        let second = slots([None, Some(TEXTS[1]), closing], 1);
        Self { single: first.clone().collect(), pair: first.chain(second).collect() }
    }

    /// The token before a text.
    pub fn opening(&self) -> Option<u32> {
        self.single.first().map(|slot| slot.id).filter(|id| !TEXTS.contains(id))
    }

    /// The token after a text.
    pub fn closing(&self) -> Option<u32> {
        self.single.last().map(|slot| slot.id).filter(|id| !TEXTS.contains(id))
    }
}

impl Tokenizer {
    /// Encodes one plain text or a pair, with the tokens that the tokenizer's file puts around them.
    /// To stay within `max_tokens`, the longer text loses its end first.
    pub fn encode_for_encoder(
        &self,
        first: &str,
        second: Option<&str>,
        max_tokens: usize,
    ) -> Result<Encoded> {
        let plain = Frames::around(self.bos.filter(|_| self.add_bos), None);
        let frames = self.frames.as_deref().unwrap_or(&plain);
        let frame = if second.is_some() { &frames.pair } else { &frames.single };
        let added = frame.iter().filter(|slot| !TEXTS.contains(&slot.id)).count();
        let room = max_tokens.checked_sub(added).ok_or_else(|| {
            Error::Encode(format!("the {added} tokens around it are more than the {max_tokens} allowed"))
        })?;

        let texts = [self.encode_start(first, room)?, self.encode_start(second.unwrap_or_default(), room)?];
        let lens = texts.each_ref().map(Vec::len);
        let kept = share_room(lens, room);
        let mut encoded = Encoded { truncated: kept != lens, ..Encoded::default() };
        for slot in frame {
            match TEXTS.iter().position(|&id| id == slot.id) {
                Some(index) => encoded.ids.extend(&texts[index][..kept[index]]),
                None => encoded.ids.push(slot.id),
            }
            encoded.type_ids.resize(encoded.ids.len(), slot.type_id);
        }
        Ok(encoded)
    }

    /// Encodes all of `text`, or so much that the cut lies far beyond its first `wanted` tokens.
    fn encode_start(&self, text: &str, wanted: usize) -> Result<Vec<u32>> {
        let enough = wanted.saturating_mul(2).saturating_add(256);
        let mut len = enough.saturating_mul(8);
        loop {
            let ids = self.encode(&text[..text.floor_char_boundary(len)])?;
            if len >= text.len() || ids.len() >= enough {
                return Ok(ids);
            }
            len = len.saturating_mul(4);
        }
    }
}

/// How much of each text is kept. The shorter gets up to half the room, and the longer gets the rest.
fn share_room([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}
