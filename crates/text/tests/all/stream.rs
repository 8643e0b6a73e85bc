//! Whole characters and stop strings.

use proptest::{collection::vec, prelude::*, sample::select};
use redpoll_text::{TextStream, Tokenizer};

use crate::samples::seeded;

/// What each World token releases, then what the end does.
fn pieces(ids: &[u32], stops: &[&str]) -> Vec<String> {
    let (world, mut stream) = (Tokenizer::world(), TextStream::new(stops));
    let mut pieces: Vec<String> = ids.iter().map(|&id| stream.push(world.token_bytes(id)).into()).collect();
    pieces.push(stream.finish().into());
    pieces
}

#[test]
fn held_back_text_arrives_at_the_end() {
    assert_eq!(pieces(&Tokenizer::world().encode("one two").unwrap(), &["two\nX"]), ["one", " ", "two"]);
}

#[test]
fn text_before_a_stop_inside_a_token_arrives() {
    assert_eq!(pieces(&[28329, 24281], &["\n"]), ["。", "", ""]);
}

#[test]
fn a_split_character_arrives_whole() {
    assert_eq!(pieces(&[3319, 167, 163], &[]), ["", "", "🦢", ""]);
}

#[test]
fn invalid_bytes_and_real_replacement_characters_do_not_stall() {
    assert_eq!(pieces(&[256, 19232, 4571], &[""]), ["\u{fffd}", "\u{fffd}", " hi", ""]);
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn pieces_join_to_the_unstreamed_text(
        tokens in vec(vec(select(&b"aaabb\xc3\xa9\xf0\x9f\xa6\xa2\xff"[..]), 0..4), 0..12),
        stops in vec("[abé]{2,4}", 0..3),
    ) {
        let bytes = tokens.concat();
        let first_stop = (0..=bytes.len()).find_map(|end| {
            let ending = stops.iter().filter(|stop| bytes[..end].ends_with(stop.as_bytes()));
            ending.max_by_key(|stop| stop.len()).map(|stop| (end - stop.len(), stop))
        });
        let mut stream = TextStream::new(&stops);
        let text: String = tokens.iter().map(|token| stream.push(token).to_owned()).collect();
        let expected = String::from_utf8_lossy(&bytes[..first_stop.map_or(bytes.len(), |stop| stop.0)]);
        prop_assert_eq!(text + stream.finish(), expected);
        prop_assert_eq!(stream.stopped_by().map(|index| &stops[index]), first_stop.map(|stop| stop.1));
    }
}
