//! Logits and states, against other implementations.

use redpoll_testkit::{Output, Rng, RwkvSpec, Version, fixtures, mean_kl, relative_error};

use crate::library::Client;

#[track_caller]
fn assert_matches(client: &mut Client, expected: &Output) {
    let logits = client.step_through(&expected.tokens);
    assert!(relative_error(&expected.logits.concat(), &logits.concat()) < 1e-5);
    assert!(relative_error(&expected.state, &client.state) < 1e-5);
}

#[test]
fn every_version_matches_the_reference() {
    for (version, number) in Version::ALL.into_iter().zip([[4, 0], [5, 1], [5, 2], [6, 0], [7, 0]]) {
        let model = RwkvSpec::new(version).build();
        let mut client = Client::open(&model.file()).unwrap();
        assert_eq!(client.version(), number);
        assert_matches(&mut client, &model.run(&Rng::new(1).tokens(20, 256)));
    }
}

#[test]
fn a_state_from_elsewhere_is_continued() {
    for version in Version::ALL {
        let (model, tokens) = (RwkvSpec::new(version).build(), Rng::new(2).tokens(12, 256));
        let mut client = Client::open(&model.file()).unwrap();
        client.state = model.run(&tokens[..9]).state;
        client.read(&tokens[9..], 16).unwrap();
        assert!(relative_error(model.run(&tokens).last(), &client.logits) < 1e-5, "{version:?}");
    }
}

#[test]
fn chunks_change_no_bit() {
    let tokens = Rng::new(3).tokens(300, 256);
    for version in Version::ALL {
        let file = RwkvSpec::new(version).build().file();
        let mut serial = Client::open(&file).unwrap();
        serial.step_through(&tokens);
        for (first, chunk) in [(1, 1), (64, 7), (299, usize::MAX)] {
            let mut client = Client::open(&file).unwrap();
            client.read(&tokens[..first], chunk).unwrap();
            client.read(&tokens[first..], chunk).unwrap();
            assert!(client.state == serial.state && client.logits == serial.logits, "{version:?} {first}");
        }
    }
}

#[test]
fn files_give_the_results_of_rwkv_cpp_and_the_rwkv_package() {
    let Some(fixtures) = fixtures() else { return };
    let ggmf = ["4v0-660K", "5v1-730K", "5v2-730K", "7v0-834K"]
        .map(|name| format!("ggmf/tiny-rwkv-{name}-FP32.bin"));
    let pth = ["v4", "v5", "v6", "v6-tuned", "v7", "v7a"].map(|name| format!("pth/rwkv-{name}.pth"));
    for path in ggmf.iter().chain(&pth).map(|name| fixtures.join(name)) {
        assert_matches(&mut Client::open(&path).unwrap(), &Output::expected(&path));
    }
    // These expected values carry ggml's rounding of activations.
    let path = fixtures.join("ggmf/tiny-rwkv-6v0-3m-Q5_1.bin");
    let expected = Output::expected(&path);
    assert!(mean_kl(&expected.logits, &Client::open(&path).unwrap().step_through(&expected.tokens)) < 2e-4);
}
