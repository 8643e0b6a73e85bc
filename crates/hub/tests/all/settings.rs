use std::{fs, path::Path};

use redpoll_hub::Hub;

fn hub(home: &Path, variables: &[(&str, &str)]) -> Hub {
    Hub::from_variables(Some(home.into()), |name| {
        variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())
    })
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let home = tempfile::tempdir().unwrap();
    let variables = [("HF_HUB_CACHE", "~/a"), ("HF_HOME", "~/b"), ("XDG_CACHE_HOME", "~/c"), ("HF_HOME", "")];
    for (skipped, expected) in
        ["a", "b/hub", "c/huggingface/hub", ".cache/huggingface/hub"].iter().enumerate()
    {
        assert_eq!(hub(home.path(), &variables[skipped..]).cache, home.path().join(expected));
    }
}

#[test]
fn the_token_endpoint_and_offline_switch_are_read() {
    let home = tempfile::tempdir().unwrap();
    let hub = |variables| hub(home.path(), variables);
    fs::write(home.path().join("token"), "\u{feff}saved\r\n").unwrap();
    assert_eq!(hub(&[]).token, None);
    assert_eq!(hub(&[("HF_HOME", "~")]).token.unwrap(), "saved");
    assert_eq!(hub(&[("HF_HOME", "~"), ("HF_TOKEN", "given")]).token.unwrap(), "given");
    assert_eq!(hub(&[("HF_HOME", "~"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
    assert_eq!(hub(&[("HF_ENDPOINT", "https://mirror.invalid")]).endpoint, "https://mirror.invalid");
    assert!(hub(&[("HF_HUB_OFFLINE", "True")]).offline);
    assert!(!hub(&[("HF_HUB_OFFLINE", "0")]).offline);
}
