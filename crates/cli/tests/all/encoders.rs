//! `embed` and `rerank`, against what `sentence-transformers` recorded.

use redpoll_testkit::{LlamaSpec, Recorded, relative_error};
use serde_json::Value;

use crate::support::{Finish, redpoll};

#[test]
fn embed_pools_as_the_model_does_and_cuts_a_long_line_only_when_asked() {
    for recorded in ["bert-mean", "bert-first"].map(Recorded::named) {
        let (model, lines) = (recorded.folder(), recorded.texts.join("\r\n"));
        let text = redpoll("embed", model.path(), &["--truncate"]).text(&lines);
        let vectors: Vec<Vec<f32>> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(relative_error(&recorded.results.concat(), &vectors.concat()) < 2e-5, "{}", recorded.name);

        let uncut = redpoll("embed", model.path(), &[]).finish(&lines);
        let expected: Vec<_> = text.lines().take(3).chain(["null\n"]).collect();
        assert_eq!((uncut.stdout, uncut.status.code()), (expected.join("\n").into_bytes(), Some(1)));
        assert!(uncut.stderr.starts_with(b"line 4: the text is longer"));
        redpoll("embed", model.path(), &["--pooling", "last"]).fails("a", &["its own way"]);
    }
}

#[test]
fn rerank_prints_the_best_lines_first() {
    let recorded = Recorded::named("bert-rerank");
    let (model, lines) = (recorded.folder(), format!("\u{feff}\r\n{}", recorded.texts.join("\r\n")));
    let rerank = |flags: &[&str]| {
        let output = redpoll("rerank", model.path(), &[&recorded.query]).args(flags).finish(&lines);
        let rows = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        (rows.map(Result::unwrap).collect::<Vec<_>>(), output.status.code())
    };
    let (rows, status) = rerank(&["--truncate"]);
    assert_eq!((rows.len(), status), (4, Some(0)));
    for (row, index) in rows.iter().zip([1, 3, 0, 2]) {
        assert!(row["line"] == index + 2 && row["text"] == recorded.texts[index], "{row}");
        assert!((row["score"].as_f64().unwrap() as f32 - recorded.results[index][0]).abs() < 2e-5, "{row}");
    }
    assert_eq!(rerank(&["--top", "2"]), (vec![rows[0].clone(), rows[2].clone()], Some(1)));
}

#[test]
fn a_model_of_another_kind_is_refused_in_one_line() {
    let [embedding, reranker] = ["bert-mean", "bert-rerank"].map(|name| Recorded::named(name).folder());
    redpoll("rerank", embedding.path(), &["a"]).fails("b\nc", &["`embed`"]);
    redpoll("rerank", LlamaSpec::default().build().folder().path(), &["a"])
        .fails("b\nc", &["language model"]);
    redpoll("rerank", reranker.path(), &[" "]).fails("b", &["query is empty"]);
    redpoll("embed", reranker.path(), &[]).fails("b\nc", &["`rerank`"]);
    redpoll("run", embedding.path(), &["a"]).fails("", &["`embed`"]);
    redpoll("chat", reranker.path(), &[]).fails("a\nb", &["`rerank`"]);
}
