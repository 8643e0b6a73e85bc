use std::io::Cursor;

use redpoll_formats::{Checkpoint, Error, ErrorKind};
use redpoll_testkit::Version;

use crate::{assert_refused, files::*};

/// A model with one more storage, which holds 0 to 23, and whatever `edit` adds given its key.
fn open_with(edit: impl Fn(&mut Torch, usize)) -> Result<Checkpoint, Error> {
    let mut torch = Torch::of(&blinkdl(&tiny_rwkv(Version::V4)));
    let key = torch.storages.len();
    torch.storages.push((0..24u8).flat_map(|value| f32::from(value).to_le_bytes()).collect());
    edit(&mut torch, key);
    Checkpoint::from_bytes(torch.write(&torch.pickle(), Cursor::new(Vec::new()), true).into_inner())
}

#[test]
fn views_of_one_storage_follow_their_offsets_and_strides() {
    let checkpoint = open_with(|torch, key| {
        torch.view("slice", key, 20, &[2, 2], &[2, 1]);
        torch.view("transposed", key, 1, &[3, 2], &[1, 6]);
        torch.view("stepped", key, 0, &[2, 1, 2], &[12, 99, 5]);
        torch.view("expanded", key, 7, &[2, 2], &[1, 0]);
        torch.view("scalar", key, 23, &[], &[]);
    });
    let tensors = checkpoint.unwrap().tensors;
    assert_eq!(tensors["slice"].to_f32().unwrap(), [20.0, 21.0, 22.0, 23.0]);
    assert_eq!(tensors["transposed"].to_f32().unwrap(), [1.0, 7.0, 2.0, 8.0, 3.0, 9.0]);
    assert_eq!(tensors["stepped"].to_f32().unwrap(), [0.0, 5.0, 12.0, 17.0]);
    assert_eq!(tensors["expanded"].to_f32().unwrap(), [7.0, 7.0, 8.0, 8.0]);
    assert_eq!(tensors["scalar"].to_f32().unwrap(), [23.0]);
}

#[test]
fn views_stay_inside_their_storage_and_the_files_size() {
    let view = |offset, shape: &[usize], strides: &[usize]| {
        open_with(|torch, key| torch.view("odd\nname", key, offset, shape, strides))
    };
    assert_refused(view(21, &[4], &[1]), ErrorKind::TensorDataCut, r#""odd\nname": it reaches past"#);
    assert_refused(view(0, &[3, 3], &[usize::MAX / 2, 1]), ErrorKind::TensorDataCut, "reaches past");
    assert_refused(view(0, &[1 << 30], &[0]), ErrorKind::Invalid, "twice the file's size");
    assert_refused(view(0, &[1 << 30, 0], &[0, 0]), ErrorKind::BadShape, "impossible");
    assert_refused(view(0, &[2], &[]), ErrorKind::Invalid, "strides");
}

#[test]
fn what_is_not_a_tensor_is_refused_by_name() {
    let with = |name: &str, value: &[u8]| {
        open_with(|torch, _| torch.items.extend([&pickled_text(name), value].concat()))
    };
    assert_refused(with("hook", b"cbuiltins\nprint\n)R"), ErrorKind::Unsupported, "builtins.print");
    assert_refused(with("_strategy", &pickled_text("cpu fp32")), ErrorKind::Unsupported, "_strategy");
    let nested = [&b")"[..], &[0x85; 200_000]].concat();
    assert_refused(with("deep", &nested), ErrorKind::Unsupported, "\"deep\": it is not a tensor");
    assert_refused(with("cycle", b"]q\x01h\x01a"), ErrorKind::Unsupported, "\"cycle\"");
}

#[test]
fn a_training_checkpoints_state_dict_is_found() {
    let torch = Torch::of(&blinkdl(&tiny_rwkv(Version::V6)));
    let inner = torch.pickle();
    let pickle = [
        b"}(",
        &pickled_text("epoch")[..],
        b"K\x03",
        &pickled_text("state_dict"),
        &inner[2..inner.len() - 1],
        b"u.",
    ];
    let bytes = torch.write(&pickle.concat(), Cursor::new(Vec::new()), false).into_inner();
    assert_eq!(Checkpoint::from_bytes(bytes).unwrap().tensors.len(), torch.storages.len());
}
