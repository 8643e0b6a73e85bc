//! Streams an answer: `cargo run --release -p redpoll --example stream -- MODEL QUESTION`.

use std::{
    env,
    error::Error,
    io::{self, Write},
};

use redpoll::{Engine, EngineOptions, GenerateOptions, Message, Request, StreamEvent};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, name, question] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("expected MODEL QUESTION".into());
    };
    let engine = Engine::new(&EngineOptions::default())?;
    let model = engine.load(name)?;
    let request = Request::new(&model, Message::user(question), &GenerateOptions::default().max_tokens(200))?;

    // Leaving the loop early drops the stream, which cancels the request.
    for event in engine.submit(request) {
        match event {
            StreamEvent::Text(piece) => {
                write!(io::stdout(), "{piece}")?;
                io::stdout().flush()?;
            }
            StreamEvent::Finished(result) => {
                let completion = result?;
                eprintln!("\n{} tokens: {}", completion.tokens.len(), completion.finish_reason.as_str());
            }
            _ => {}
        }
    }
    Ok(())
}
