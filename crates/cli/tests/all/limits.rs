//! Signals, limits on a file's size, and full disks.

use std::{
    fs::File,
    path::Path,
    process::{Command, Stdio},
    thread,
};

use redpoll_testkit::{RwkvSpec, Version};
use tempfile::TempDir;

use crate::{
    resume::Job,
    support::{Finish, names, redpoll, rwkv},
};

/// Has a shell run `setup`, and then become `command`.
fn after(setup: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!("{setup}; exec \"$@\""), "sh"])
        .arg(command.get_program())
        .args(command.get_args());
    shell.current_dir(command.get_current_dir().unwrap_or(Path::new(".")));
    shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    shell
}

#[test]
fn a_file_size_limit_is_an_error_that_leaves_no_partial_file() {
    let (model, scratch) = (rwkv(256), TempDir::new().unwrap());
    let limited = |command: &mut Command| after("ulimit -f 2", command.current_dir(&scratch));
    limited(&mut redpoll("convert", model.path(), &["out.bin"])).fails("", &["out.bin", "too large"]);
    let saving = limited(&mut redpoll("chat", model.path(), &[])).finish("/save out.chat\n");
    assert!(saving.status.code() == Some(1) && String::from_utf8_lossy(&saving.stderr).contains("too large"));
    assert_eq!(names(scratch.path()), [""; 0]);
    // It costs a cache only its entries.
    limited(&mut redpoll("run", model.path(), &["Hello", "-n=2", "--cache-dir=cache"])).text("");
}

#[test]
fn a_batch_that_runs_out_of_room_keeps_whole_rows_and_goes_on_later() {
    let job = Job::new(30);
    let whole = job.command(&[]).text("");
    after("ulimit -f 2", &job.resume()).fails("", &["out.jsonl", "--resume"]);
    assert!(job.written().ends_with('\n') && whole.starts_with(&job.written()));
    job.resume().text("");
    assert_eq!(job.written(), whole);
}

#[cfg(target_os = "linux")]
#[test]
fn results_that_cannot_be_written_are_an_error() {
    let model = rwkv(256);
    for (subcommand, args) in [("run", &["-n=9"][..]), ("chat", &["-n=9"]), ("embed", &[]), ("tokenize", &[])]
    {
        let full = File::create("/dev/full").unwrap();
        redpoll(subcommand, model.path(), args).stdout(full).fails("Hello", &["No space left"]);
    }
}

#[test]
fn an_interrupted_conversion_leaves_no_partial_file() {
    let input = RwkvSpec { width: 512, hidden: 2048, layers: 8, ..RwkvSpec::new(Version::V7) }.build().file();
    let under_nohup = "trap '' HUP";
    for (setup, signal) in [(":", "INT"), (":", "TERM"), (":", "QUIT"), (":", "HUP"), (under_nohup, "HUP")] {
        let scratch = TempDir::new().unwrap();
        let mut convert = redpoll("convert", &input, &["out.bin", "--quant=Q4_K"]);
        let mut child = after(setup, convert.current_dir(&scratch)).spawn().unwrap();
        while names(scratch.path()).is_empty() {
            assert!(child.try_wait().unwrap().is_none(), "it ended before it wrote anything");
            thread::yield_now();
        }
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).status().unwrap();
        // If the signal came too late, the file is whole.
        let has_finished = child.wait().unwrap().success();
        assert!(has_finished || setup != under_nohup);
        // Elsewhere, a hangup is caught only on a terminal.
        if signal != "HUP" || cfg!(target_os = "linux") {
            assert_eq!(names(scratch.path()), if has_finished { &["out.bin"][..] } else { &[] }, "{signal}");
        }
    }
}
