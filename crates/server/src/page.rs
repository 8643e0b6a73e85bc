//! The chat page. Its files are in the binary, so no path of a request leads to the disk.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const SVG: &str = "image/svg+xml";

/// A row of [`FILES`], for the file with this name in `page/`.
macro_rules! served {
    ($name:literal, $kind:expr) => {
        (concat!("/", $name), $kind, include_str!(concat!("../page/", $name)))
    };
}

/// Each file's path, media type and content.
const FILES: &[(&str, &str, &str)] = &[
    ("/", HTML, include_str!("../page/index.html")),
    served!("access.js", SCRIPT),
    served!("api.js", SCRIPT),
    served!("chat.css", CSS),
    served!("chat.js", SCRIPT),
    served!("chats.js", SCRIPT),
    served!("clipboard.js", SCRIPT),
    served!("composer.js", SCRIPT),
    served!("dom.js", SCRIPT),
    served!("export.js", SCRIPT),
    served!("icon.svg", SVG),
    served!("markdown.js", SCRIPT),
    served!("models.js", SCRIPT),
    served!("notices.js", SCRIPT),
    served!("replies.js", SCRIPT),
    served!("scrolling.js", SCRIPT),
    served!("settings.js", SCRIPT),
    served!("sidebar.js", SCRIPT),
    served!("storage.js", SCRIPT),
    served!("textbox.js", SCRIPT),
    served!("transcript.js", SCRIPT),
    served!("turn.js", SCRIPT),
    served!("turns.css", CSS),
    served!("vendor/markdown-it.esm.min.mjs", SCRIPT),
];

/// A route for each of the page's files.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new();
    for &(path, kind, text) in FILES {
        router = router.route(path, get(([(CONTENT_TYPE, kind)], text)));
    }
    router
}
