//! Ranks sentences by their likeness to a query:
//! `cargo run --release -p redpoll --example search -- MODEL`.

use std::{env, error::Error};

use redpoll::{LoadOptions, Model, Pooling, Runner};

const QUERY: &str = "A small bird is eating seeds.";
const SENTENCES: [&str; 3] =
    ["Interest rates rose in March.", "The finch pecks at some grain.", "The train was late again."];

fn main() -> Result<(), Box<dyn Error>> {
    let model = Model::load(env::args().nth(1).ok_or("expected MODEL")?, &LoadOptions::default())?;
    let vectors = Runner::new(&model, 0).embed([QUERY].into_iter().chain(SENTENCES), Pooling::Mean)?;

    // The vectors have length 1, so a dot product is a cosine.
    let cosine = |vector: &Vec<f32>| vector.iter().zip(&vectors[0]).map(|(a, b)| a * b).sum::<f32>();
    let mut ranked: Vec<_> = vectors[1..].iter().map(cosine).zip(SENTENCES).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (cosine, sentence) in ranked {
        println!("{cosine:.3} {sentence}");
    }
    Ok(())
}
