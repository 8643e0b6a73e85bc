//! `run --batch --output --resume`.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
    thread,
};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{Finish, redpoll, rwkv};

pub struct Job {
    model: TempDir,
    folder: TempDir,
    pub output: PathBuf,
}

impl Job {
    pub fn new(lines: usize) -> Self {
        let folder = TempDir::new().unwrap();
        let line =
            |index| format!("{}\n\n", json!({"id": format!("é{index}"), "prompt": format!("Bird {index}")}));
        fs::write(folder.path().join("in.jsonl"), (0..lines).map(line).collect::<String>()).unwrap();
        Self { model: rwkv(256), output: folder.path().join("out.jsonl"), folder }
    }

    pub fn command(&self, flags: &[&str]) -> Command {
        let common =
            ["--batch=in.jsonl", "--seed=1", "-n=4", "--parallel=1", "--cache-size=0", "--threads=1"];
        let mut command = redpoll("run", self.model.path(), &common);
        command.args(flags).current_dir(&self.folder);
        command
    }

    pub fn resume(&self) -> Command {
        self.command(&["--output=out.jsonl", "--resume"])
    }

    pub fn written(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }
}

#[test]
fn a_killed_batch_goes_on_with_no_row_lost_or_repeated() {
    let job = Job::new(100);
    let whole = job.command(&[]).text("");
    let mut child = job.resume().spawn().unwrap();
    while fs::metadata(&job.output).map_or(true, |file| file.len() == 0) {
        thread::yield_now();
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(job.resume().text(""), "");
    assert_eq!(job.written(), whole);
}

#[test]
fn a_file_that_was_cut_anywhere_is_completed() {
    let job = Job::new(3);
    let whole = job.command(&[]).text("");
    let second = whole.find('\n').unwrap() + 1;
    let inside_a_character = whole.rfind('é').unwrap() + 1;
    for len in [0, 4, second - 1, second, inside_a_character, whole.len()] {
        fs::write(&job.output, &whole.as_bytes()[..len]).unwrap();
        job.resume().text("");
        assert_eq!(job.written(), whole, "{len}");
    }
    // A kept row is not made again, and an earlier failure still counts.
    let failed = "{\"line\":1,\"id\":\"é0\",\"error\":\"no\"}\n";
    fs::write(&job.output, format!("{failed}\0\0\0")).unwrap();
    assert_eq!(job.resume().finish("").status.code(), Some(1));
    assert_eq!(job.written(), format!("{failed}{}", &whole[second..]));
}

#[test]
fn a_file_that_is_not_this_batchs_is_left_alone() {
    let job = Job::new(2);
    let whole = job.command(&[]).text("");
    for (text, cause) in [
        (whole.replace("é1", "other"), "row 2"),
        (whole.repeat(2), "more rows"),
        ("My notes".into(), "not a result"),
    ] {
        fs::write(&job.output, &text).unwrap();
        job.resume().fails("", &["out.jsonl", cause]);
        job.command(&["--output=out.jsonl"]).fails("", &["not empty", "--resume"]);
        assert_eq!(job.written(), text);
    }
    job.command(&["--output=in.jsonl", "--resume"]).fails("", &["row 1"]);

    let other_batch = File::create(&job.output).unwrap();
    other_batch.lock().unwrap();
    job.resume().fails("", &["another batch"]);
}
