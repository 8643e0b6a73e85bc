//! Streams an answer: `cargo run --release -p redpoll --example stream -- MODEL QUESTION`.

use std::{
    env,
    error::Error,
    io::{self, Write},
    ops::ControlFlow,
};

use redpoll::{Event, GenerateOptions, LoadOptions, Message, Model, Request, Scheduler};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, name, question] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("expected MODEL QUESTION".into());
    };
    let model = Model::load(name, &LoadOptions::default())?;
    let request = Request::new(&model, Message::user(question), &GenerateOptions::default().max_tokens(200))?;

    let mut stdout = io::stdout();
    let completion = Scheduler::new(&model, 0).run(request, |event| match event {
        // Breaking cancels the request.
        Event::Text(piece) if write!(stdout, "{piece}").and(stdout.flush()).is_err() => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    })?;
    eprintln!("\n{} tokens: {}", completion.tokens.len(), completion.finish_reason.as_str());
    Ok(())
}
