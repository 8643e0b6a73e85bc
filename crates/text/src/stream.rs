//! Token bytes in, displayable text out.

/// Turns a stream of bytes into whole characters, and ends it at the first stop string.
///
/// However the bytes are cut, the pieces join to the same text: everything before the stop string
/// that is completed first, decoded as [`String::from_utf8_lossy`] does. The buffers are reused, so
/// steady use allocates nothing.
#[derive(Clone, Debug)]
pub struct TextStream {
    stops: Vec<Stop>,
    /// An unfinished character, or what may be the start of a stop string, or both.
    held: Vec<u8>,
    piece: String,
    stopped_by: Option<usize>,
}

/// A Knuth-Morris-Pratt matcher, so that the cost of a byte does not grow with the stop string.
#[derive(Clone, Debug)]
struct Stop {
    bytes: Vec<u8>,
    /// `borders[n]` is the length of the longest proper prefix of `bytes[..n]` that also ends it.
    borders: Vec<usize>,
    matched: usize,
}

impl Stop {
    fn new(text: &str) -> Self {
        let mut stop = Self { bytes: text.into(), borders: vec![0, 0], matched: 0 };
        for byte in text.bytes().skip(1) {
            stop.advance(byte);
            stop.borders.push(stop.matched);
        }
        Self { matched: 0, ..stop }
    }

    /// Returns whether `byte` completes the stop string. An empty one is never complete.
    fn advance(&mut self, byte: u8) -> bool {
        while self.bytes.get(self.matched) != Some(&byte) {
            if self.matched == 0 {
                return false;
            }
            self.matched = self.borders[self.matched];
        }
        self.matched += 1;
        self.matched == self.bytes.len()
    }
}

impl TextStream {
    /// Starts a stream. Empty stop strings are ignored.
    pub fn new(stops: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let stops: Vec<Stop> = stops.into_iter().map(|stop| Stop::new(stop.as_ref())).collect();
        let room = 256 + stops.iter().map(|stop| stop.bytes.len()).max().unwrap_or(0);
        // An invalid byte becomes three.
        Self {
            stops,
            held: Vec::with_capacity(room),
            piece: String::with_capacity(3 * room),
            stopped_by: None,
        }
    }

    /// Takes a token's bytes and returns the text that is now certain, which may be empty.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        if self.stopped_by.is_some() {
            return "";
        }
        for &byte in bytes {
            self.held.push(byte);
            let mut longest = 0;
            for (index, stop) in self.stops.iter_mut().enumerate() {
                if stop.advance(byte) && stop.matched > longest {
                    (longest, self.stopped_by) = (stop.matched, Some(index));
                }
            }
            if longest > 0 {
                self.held.truncate(self.held.len() - longest);
                return self.finish();
            }
        }
        let doubtful = self.stops.iter().map(|stop| stop.matched).max().unwrap_or(0);
        let certain = &self.held[..self.held.len() - doubtful];
        self.release(certain.len() - unfinished_len(certain))
    }

    /// Ends the text and returns what was held back.
    pub fn finish(&mut self) -> &str {
        self.stops.iter_mut().for_each(|stop| stop.matched = 0);
        self.release(self.held.len())
    }

    /// Whether the bytes so far end within a character.
    pub fn is_inside_character(&self) -> bool {
        unfinished_len(&self.held) > 0
    }

    /// The index of the stop string that ended the text, once one has.
    pub fn stopped_by(&self) -> Option<usize> {
        self.stopped_by
    }

    fn release(&mut self, len: usize) -> &str {
        self.piece.clear();
        for chunk in self.held[..len].utf8_chunks() {
            self.piece.push_str(chunk.valid());
            if !chunk.invalid().is_empty() {
                self.piece.push(char::REPLACEMENT_CHARACTER);
            }
        }
        self.held.drain(..len);
        &self.piece
    }
}

/// How many bytes at the end are the start of a character that later bytes could complete.
fn unfinished_len(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}
