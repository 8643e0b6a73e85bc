//! Embedding models and rerankers.

use redpoll::{
    DType, Embedder, ErrorKind, LoadOptions, Model, ModelKind, Pooling, Prompt, Reranker, Result, Runner,
};
use redpoll_testkit::{LlamaSpec, Recorded, relative_error};

use crate::{assert_close, bits, converted, open_exact};

/// The vectors or scores of `texts`, read about `rows` tokens at a time.
fn results(runner: &mut Runner, query: &str, texts: &[String], rows: usize) -> Vec<Vec<f32>> {
    let model = runner.model().clone();
    if model.kind() == ModelKind::Reranker {
        let mut reranker = Reranker::new(&model, query, texts, true).unwrap();
        let scores = std::iter::repeat_with(|| reranker.step(runner, rows).unwrap()).find_map(|done| done);
        return scores.unwrap().into_iter().map(|score| vec![score]).collect();
    }
    let mut embedder = Embedder::truncating(&model, texts.iter().map(String::as_str), Pooling::Mean).unwrap();
    std::iter::repeat_with(|| embedder.step(runner, rows).unwrap()).find_map(|done| done).unwrap()
}

fn results_of(model: &Model, recorded: &Recorded) -> Vec<Vec<f32>> {
    results(&mut Runner::new(model, 2), &recorded.query, &recorded.texts, 256)
}

#[test]
fn folders_and_our_files_give_the_results_of_transformers() {
    for recorded in Recorded::ENCODERS.map(Recorded::named) {
        let folder = recorded.folder();
        let file = converted(&folder, &LoadOptions::default()).unwrap();
        for model in [open_exact(&folder), open_exact(&file)] {
            assert_close(&recorded.results, &results_of(&model, &recorded), 2e-5, recorded.name);
        }
    }
}

#[test]
fn so_does_llama_cpps_file() {
    let recorded = Recorded::named("bert-mean");
    let actual = results_of(&open_exact(recorded.converted_by_llama_cpp().unwrap()), &recorded);
    // The file lacks the folder's shorter limit, so the last text is cut elsewhere.
    assert_close(&recorded.results[..3], &actual[..3], 2e-5, recorded.name);
}

#[test]
fn quantized_weights_stay_close() {
    for recorded in ["bert-mean", "bert-first"].map(Recorded::named) {
        let folder = recorded.folder();
        let model = Model::open(&folder, &LoadOptions::default().quant(Some(DType::Q8_0))).unwrap();
        assert!(model.info().weight_bytes.iter().any(|&(dtype, _)| dtype == DType::Q8_0));
        let error = relative_error(&recorded.results.concat(), &results_of(&model, &recorded).concat());
        assert!(error < 0.02, "{}: {error}", recorded.name);
    }
}

#[test]
fn calibration_brings_four_bits_closer() {
    let mut recorded = Recorded::named("bert-mean");
    recorded.texts = crate::calibration::text()
        .as_bytes()
        .chunks(30)
        .map(|text| str::from_utf8(text).unwrap().into())
        .collect();
    let folder = recorded.folder();
    let exact = results_of(&open_exact(&folder), &recorded).concat();
    let plain = LoadOptions::default().quant(DType::Q4_0);
    let [plain, calibrated] =
        [plain.clone(), plain.calibrate_on(&crate::calibration::text())].map(|options| {
            relative_error(&exact, &results_of(&Model::open(&folder, &options).unwrap(), &recorded).concat())
        });
    assert!(calibrated < 0.8 * plain, "{calibrated} against {plain}");
}

#[test]
fn neighbours_threads_and_slices_change_nothing() {
    // Every length from the shortest to past the context.
    let texts: Vec<_> = (0..80).map(|words| "a b c d ".repeat(20)[..2 * words].to_owned()).collect();
    for recorded in Recorded::ENCODERS.map(Recorded::named) {
        let folder = recorded.folder();
        for quant in [None, Some(DType::Q8_0)] {
            let model = Model::open(&folder, &LoadOptions::default().quant(quant)).unwrap();
            let alone = results(&mut Runner::new(&model, 1), "a", &texts, 1).concat();
            for (threads, rows) in [(2, 256), (3, 37)] {
                let together = results(&mut Runner::new(&model, threads), "a", &texts, rows).concat();
                assert!(bits(&together) == bits(&alone), "{}: {threads} threads, {rows} rows", recorded.name);
            }
        }
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("accepted; expected an error about {words}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn what_a_model_cannot_do_is_refused() {
    let recorded = Recorded::named("bert-mean");
    let folders =
        [recorded.folder(), Recorded::named("bert-rerank").folder(), LlamaSpec::default().build().folder()];
    let [mut embedding, mut reranker, mut chat] =
        folders.each_ref().map(|folder| Runner::new(&open_exact(folder), 1));
    let texts = || recorded.texts.iter().map(String::as_str);
    assert_refused(
        embedding.embed(texts(), Pooling::Mean),
        ErrorKind::ContextFull,
        "text 3 is longer than the model's context of 64",
    );
    assert_refused(reranker.rerank("a", texts()), ErrorKind::ContextFull, "document 3");
    for (result, words) in [
        (embedding.embed([Prompt::Tokens(vec![48])], Pooling::Mean).map(drop), "outside the vocabulary"),
        (embedding.embed([Prompt::Tokens(vec![])], Pooling::Mean).map(drop), "empty"),
        (embedding.embed(["a"], Pooling::Last).map(drop), "its own way"),
        (embedding.rerank("a", ["b"]).map(drop), "embedding model"),
        (embedding.model().new_state().map(drop), "embedding model"),
        (embedding.model().generate("a", &Default::default()).map(drop), "embedding model"),
        (reranker.embed(["a"], Pooling::Mean).map(drop), "reranker"),
        (chat.rerank("a", ["b"]).map(drop), "language model"),
    ] {
        assert_refused(result, ErrorKind::InvalidArgument, words);
    }
    assert!(reranker.rerank("a", [""; 0]).unwrap().is_empty());
}

#[test]
fn a_language_model_can_cut_a_long_text_too() {
    let folder = LlamaSpec { context: 16, ..LlamaSpec::default() }.build().folder();
    let mut runner = Runner::new(&open_exact(&folder), 1);
    let text = "Redpolls nest in birch woods.".to_owned();
    assert_eq!(
        results(&mut runner, "", std::slice::from_ref(&text), 256),
        runner.embed([&text[..16]], Pooling::Mean).unwrap()
    );
    assert_refused(runner.embed([text], Pooling::Mean), ErrorKind::ContextFull, "context");
}
