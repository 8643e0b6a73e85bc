//! Reads an opening once, and asks several questions after it in one batch:
//! `cargo run --release -p redpoll --example fork -- MODEL`.

use std::{collections::HashMap, env, error::Error};

use redpoll::{Conversation, Event, GenerateOptions, LoadOptions, Message, Model, Scheduler};

fn main() -> Result<(), Box<dyn Error>> {
    let model = Model::load(env::args().nth(1).ok_or("expected MODEL")?, &LoadOptions::default())?;
    let mut scheduler = Scheduler::new(&model, 0);
    let mut opening = Conversation::new(&model, [Message::system("Answer in one short sentence.")]);
    opening.prime(scheduler.runner())?;

    let mut questions = HashMap::new();
    for question in ["What is a finch?", "Where is Norway?", "Why is snow white?"] {
        let mut fork = opening.clone();
        fork.push(Message::user(question));
        questions
            .insert(scheduler.submit(fork.request(&GenerateOptions::default().max_tokens(60))?), question);
    }
    while !scheduler.is_idle() {
        scheduler.step(|id, event| match event {
            Event::Finished(Ok(reply)) => println!("{} {}", questions[&id], reply.text),
            Event::Finished(Err(error)) => eprintln!("{} {error}", questions[&id]),
            _ => {}
        });
    }
    Ok(())
}
