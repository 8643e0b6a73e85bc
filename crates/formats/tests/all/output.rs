//! Paths, folders, large files, and what a writer leaves behind.

use std::{fs, ops::ControlFlow};

use redpoll_core::{DType, quantize::Rounding};
use redpoll_formats::{Checkpoint, ErrorKind, Metadata, Tensor, ggmf, gguf};
use redpoll_testkit::Version;
use tempfile::tempdir;

use crate::{assert_holds, assert_refused, files::*, go_on};

#[test]
fn a_folder_with_one_model_opens_under_any_name() {
    let (model, root) = (tiny_rwkv(Version::V7), tempdir().unwrap());
    let folder = root.path().join("模型 é/Загрузки");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("README.md"), "A small model, for no purpose at all.").unwrap();
    assert_refused(Checkpoint::open(&folder), ErrorKind::Open, "Загрузки: the folder holds no model");
    fs::write(folder.join("模型.pth"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(Checkpoint::open(&folder), ErrorKind::BadMagic, "模型.pth: this is a Git LFS pointer");

    gguf::write(&open_rwkv(&model), &Metadata::new(), &folder.join("模型.pth"), go_on).unwrap();
    let checkpoint = Checkpoint::open(&folder).unwrap();
    assert_holds(&checkpoint, &model.tensors, 0.0);
    assert_eq!(checkpoint.folder, folder);
    ggmf::write(&checkpoint, &folder.join("копия"), go_on).unwrap();
    assert_refused(Checkpoint::open(&folder), ErrorKind::Open, "2 model files");
}

#[test]
fn a_failed_or_cancelled_write_leaves_the_old_file_alone() {
    let (mut checkpoint, folder) = (open_rwkv(&tiny_rwkv(Version::V6)), tempdir().unwrap());
    let path = folder.path().join("out");
    let mut reports = Vec::new();
    let record = |progress| {
        reports.push(progress);
        ControlFlow::Continue(())
    };
    ggmf::write(&checkpoint, &path, record).unwrap();
    let size = fs::metadata(&path).unwrap().len();
    assert!(
        reports.is_sorted_by_key(|report| report.written)
            && reports.iter().all(|report| report.total == size)
    );
    assert_eq!((reports.len(), reports[reports.len() - 1].written), (checkpoint.tensors.len() + 2, size));

    fs::write(&path, "old").unwrap();
    for stop in [1, size] {
        let cancelled = ggmf::write(&checkpoint, &path, |progress| {
            if progress.written >= stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        assert_refused(cancelled, ErrorKind::Cancelled, "cancelled");
    }
    assert_refused(ggmf::write(&checkpoint, &path.with_file_name("no/such"), go_on), ErrorKind::Open, "such");
    assert_refused(ggmf::write(&checkpoint, folder.path(), go_on), ErrorKind::Open, "not a regular file");
    let huge = Tensor::from_f32(&[5, 4], &[1e6; 20]).converted(DType::F16, Rounding::default()).unwrap();
    checkpoint.tensors.insert("head.weight".to_owned(), huge);
    assert_refused(
        ggmf::write(&checkpoint, &path, go_on),
        ErrorKind::Invalid,
        "\"head.weight\": a value is not finite",
    );
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

/// Holes take no space on Unix file systems.
#[test]
#[cfg(all(unix, target_pointer_width = "64"))]
fn tensors_beyond_4_gib_are_found() {
    use std::{
        io::{Seek, SeekFrom},
        os::unix::fs::FileExt,
    };
    const GAP: u64 = 1 << 32;
    let (model, folder) = (tiny_rwkv(Version::V7), tempdir().unwrap());
    let sparse = |name: &str, before: &[u8], after: &[u8]| {
        let file = fs::File::create(folder.path().join(name)).unwrap();
        file.write_all_at(before, 0).unwrap();
        file.write_all_at(after, before.len() as u64 + GAP).unwrap();
        file
    };

    let ggmf = fs::read(model.file()).unwrap();
    let filler = [2u32, 3, 0, 1 << 15, 1 << 15].map(u32::to_le_bytes).concat();
    sparse("ggmf", &[&ggmf[..24], &filler, b"gap"].concat(), &ggmf[24..]);

    // The last tensor has 8 values; this sets the upper half of its offset.
    let gguf = crate::gguf::written(&open_rwkv(&model), &Metadata::new());
    let gguf = patched(&gguf, end_of(&gguf, "blk.1.time_mix_w2.weight") + 28, 1);
    let (before, last) = gguf.split_at(gguf.len() - 32);
    sparse("gguf", before, last);

    let mut pth = sparse("pth", b"PK\x03\x04", b"");
    pth.seek(SeekFrom::Start(GAP + 64)).unwrap();
    let torch = Torch::of(&blinkdl(&model));
    torch.write(&torch.pickle(), pth, true);

    for name in ["ggmf", "gguf", "pth"] {
        let mut checkpoint = Checkpoint::open(&folder.path().join(name)).unwrap();
        checkpoint.tensors.remove("gap");
        assert_holds(&checkpoint, &model.tensors, 0.0);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn dropping_bytes_releases_their_pages() {
    let (mut model, folder) = (tiny_rwkv(Version::V4), tempdir().unwrap());
    model.tensors.insert("large".to_owned(), f32_tensor(&[1 << 18], &vec![1.0; 1 << 18]));
    let path = folder.path().join("resident");
    model.write(&path);
    let resident_kib = || -> usize {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let after = maps.split_once(path.to_str().unwrap()).unwrap().1.split_once("Rss:").unwrap().1;
        after.split_whitespace().next().unwrap().parse().unwrap()
    };
    let checkpoint = Checkpoint::open(&path).unwrap();
    let bytes = checkpoint.tensors["large"].bytes().unwrap();
    assert!(*bytes == model.tensors["large"].bytes && resident_kib() >= 1024);
    drop(bytes);
    assert!(resident_kib() < 128);
}
