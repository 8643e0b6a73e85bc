//! `docs/options.md` is written from the engine's own tables.

use std::{env, fs};

use redpoll::{EngineOptions, GenerateOptions, LoadOptions, Setting, SettingKind};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/options.md");
const START: &str =
    "<!-- The rest is generated. To renew it: REDPOLL_WRITE_DOCS=1 cargo test -p redpoll options_page -->\n";

fn table(title: &str, settings: impl Iterator<Item = Setting>) -> String {
    let mut text = format!("\n## {title}\n\n| Name | Value | Meaning |\n|---|---|---|\n");
    for Setting { name, kind, help, .. } in settings {
        let value = match kind {
            SettingKind::Count => "count",
            SettingKind::Number => "number",
            SettingKind::Flag => "flag",
            SettingKind::Text => "text",
            SettingKind::Texts => "texts",
            SettingKind::Tokens => "ids",
            SettingKind::Bytes => "size",
            _ => "JSON",
        };
        text += &format!("| `{name}` | {value} | {help} |\n");
    }
    text
}

#[test]
fn the_page_lists_the_options_as_they_are() {
    let page = fs::read_to_string(PAGE).unwrap().replace("\r\n", "\n");
    let (introduction, listed) = page.split_once(START).unwrap();
    let tables = table("Generating", GenerateOptions::settings())
        + &table("Loading a model", LoadOptions::settings())
        + &table("The engine", EngineOptions::settings());
    if env::var_os("REDPOLL_WRITE_DOCS").is_some() {
        fs::write(PAGE, [introduction, START, &tables].concat()).unwrap();
    } else {
        assert_eq!(listed, tables, "docs/options.md is stale");
    }
}
