//! Offloading as it is asked for on the command line, on the software adapter.

use std::{path::Path, process::Command};

use redpoll_testkit::{LlamaSpec, RwkvSpec, Version, skip};
use serde_json::Value;

use crate::support::{Finish, redpoll, rwkv};

const GREEDY: [&str; 5] = ["--raw", "Once", "--temperature=0", "--max-tokens=6", "--json"];

/// The name of the software adapter, and whether it is the only one.
fn software() -> Option<(String, bool)> {
    let report = redpoll("info", "--json", &[]).json("");
    let adapters = report["adapters"].as_array().unwrap();
    let Some(adapter) = adapters.iter().find(|adapter| adapter["software"] == true) else {
        skip("there is no software GPU");
        return None;
    };
    Some((adapter["name"].as_str()?.into(), adapters.iter().all(|adapter| adapter["software"] == true)))
}

fn run(model: &Path, flags: &[&str]) -> Command {
    on_software(redpoll("run", model, &[&GREEDY, flags].concat()))
}

fn on_software(mut command: Command) -> Command {
    // Without the folder, Mesa adds lines of its own to standard error.
    command.env("REDPOLL_GPU", "software").env("XDG_RUNTIME_DIR", env!("CARGO_TARGET_TMPDIR"));
    command
}

#[test]
fn any_split_writes_what_the_cpu_does_and_says_what_it_used() {
    let Some((name, _)) = software() else { return };
    let llama = LlamaSpec { layers: 3, tied: true, ..LlamaSpec::default() }.build().folder();
    for model in [rwkv(256), llama] {
        let expected = run(model.path(), &[]).json("");
        assert_eq!(expected["gpu_layers"], 0);
        for (flag, layers) in
            [("--gpu-layers=1", 1), ("--gpu-layers=3", 3), (&format!("--gpu={}", name.to_uppercase()), 3)]
        {
            let report = run(model.path(), &[flag]).json("");
            assert_eq!(
                (&report["tokens"], &report["gpu_layers"]),
                (&expected["tokens"], &layers.into()),
                "{flag}"
            );
        }
        run(model.path(), &["--gpu=abacus"]).fails("", &["abacus", &name]);
    }
}

#[test]
fn without_a_gpu_the_model_stays_on_the_cpu_and_says_so_once() {
    let (Some((_, is_alone)), model) = (software(), rwkv(256)) else { return };
    let mut command = run(model.path(), &["--gpu-layers=all"]);
    if is_alone {
        command.env_remove("REDPOLL_GPU");
    } else {
        // Vulkan then has no driver.
        command.env("VK_DRIVER_FILES", model.path().join("absent.json"));
    }
    let output = command.finish("");
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["gpu_layers"], 0);
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches("stays on the CPU").count(), 1);
}

#[test]
fn too_little_memory_is_an_error_with_a_number_of_layers_that_works() {
    let Some(_) = software() else { return };
    // Each layer takes 3 MiB.
    let spec = RwkvSpec { width: 256, hidden: 1024, head_size: 64, layers: 8, ..RwkvSpec::new(Version::V7) };
    let model = spec.build().file();
    let with = |layers: &str| {
        on_software(redpoll("info", &model, &["--gpu-layers", layers]))
            .env("REDPOLL_GPU_MEMORY", "36")
            .finish("")
    };
    let message = String::from_utf8(with("all").stderr).unwrap();
    let fitting = message.split_once(" of the model's 8 layers would fit").expect(&message).0;
    let fitting: u32 = fitting.rsplit(' ').next().unwrap().parse().unwrap();
    assert!((2..8).contains(&fitting), "{message}");
    assert!(with(&fitting.to_string()).status.success());
    assert_eq!(with(&(fitting + 1).to_string()).status.code(), Some(1));
}

#[test]
fn bench_reports_the_share_of_the_gpus_bandwidth() {
    let (Some((name, _)), model) = (software(), rwkv(256)) else { return };
    let bench = |layers| {
        let flags =
            ["--prompt=4", "--generate=2", "--repeat=1", "--limits", "--json", "--gpu-layers", layers];
        on_software(redpoll("bench", model.path(), &flags))
    };
    let report = bench("all").json("");
    let [decode, limit, share] =
        ["decode_gb_s", "bandwidth_gb_s", "decode_bandwidth_share"].map(|key| report[key].as_f64().unwrap());
    assert!(report["gpu"] == *name && (share * limit / decode - 1.0).abs() < 1e-9, "{report}");
    bench("1").fails("", &["--limits", "--gpu-layers all"]);
}
