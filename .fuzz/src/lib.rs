//! What the fuzz targets share.

use redpoll_formats::{Checkpoint, Error};

/// Reads every tensor of a checkpoint, or checks that its refusal is one line.
pub fn exercise(opened: Result<Checkpoint, Error>) {
    match opened {
        Ok(checkpoint) => checkpoint.tensors.values().for_each(|tensor| drop(tensor.to_f32())),
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
}

/// Opens `data` with `magic` written over it at `offset`, so that it always reaches one parser.
pub fn exercise_as(data: &[u8], offset: usize, magic: &[u8]) {
    let mut file = data.to_vec();
    if let Some(place) = file.get_mut(offset..offset + magic.len()) {
        place.copy_from_slice(magic);
    }
    exercise(Checkpoint::from_bytes(file));
}
