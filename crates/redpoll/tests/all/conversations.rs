//! Conversations: turns, forks, files and a full context.

use std::{fs, ops::ControlFlow};

use redpoll::{
    CacheOptions, Conversation, DType, ErrorKind, Event, FinishReason, LoadOptions, Message, Model, Request,
    Role, RoleNames, Runner, Scheduler, State,
};
use redpoll_testkit::{RwkvSpec, Version};

use crate::{
    support::{bits, open},
    text_support::{assert_same, finish_all, go_on, letters, llama, models},
};

fn start(model: &Model) -> Conversation {
    Conversation::new(model, [Message::system("Be brief. ".repeat(10))])
}

/// Says `text`, checks the reply against one computed from nothing, and returns the tokens that were read.
fn say(chat: &mut Conversation, scheduler: &mut Scheduler, text: &str) -> usize {
    let model = scheduler.runner().model().clone();
    let reply = chat.say(scheduler, text, &letters(&model, 6), go_on).unwrap();
    let (last, before) = chat.messages().split_last().unwrap();
    assert_eq!(last, &Message::assistant(&reply.text));
    assert_same(&reply, &model.generate(before.to_vec(), &letters(&model, 6)).unwrap());
    reply.prompt_tokens - reply.cached_tokens
}

fn flat(state: &State) -> Vec<u32> {
    let mut flat = vec![0.0; state.bytes() / 4];
    state.export_flat(&mut flat).unwrap();
    bits(&flat)
}

/// More than a reply and a turn take in these tests, and less than the opening.
const FEW: usize = 50;

#[test]
fn turns_forks_retries_and_resets_read_little_and_change_no_result() {
    for model in models() {
        let cached = Scheduler::new(&model, 1).cache(&CacheOptions::default()).unwrap();
        for mut scheduler in [Scheduler::new(&model, 1), cached] {
            let (mut chat, scheduler) = (start(&model), &mut scheduler);
            chat.prime(scheduler.runner()).unwrap();
            assert!(say(&mut chat, scheduler, "one") < FEW);
            let mut fork = chat.clone();
            assert!(say(&mut chat, scheduler, "two") < FEW && say(&mut fork, scheduler, "other") < FEW);
            assert_eq!(chat.undo().as_deref(), Some("two"));
            assert!(say(&mut chat, scheduler, "two") < 15 && say(&mut chat, scheduler, "three") < FEW);
            chat.reset();
            assert_eq!((chat.undo(), chat.messages().len()), (None, 1));
            assert!(say(&mut chat, scheduler, "anew") < FEW);
        }
    }
}

#[test]
fn a_cancelled_reply_is_kept_and_a_failed_turn_is_not() {
    for model in models() {
        let (mut chat, mut scheduler) = (start(&model), Scheduler::new(&model, 1));
        let at_text =
            |event: Event<'_>| if let Event::Text(_) = event { ControlFlow::Break(()) } else { go_on(event) };
        let reply = chat.say(&mut scheduler, "one", &letters(&model, 50), at_text).unwrap();
        assert_eq!((reply.finish_reason, chat.messages()[2].content.len()), (FinishReason::Cancelled, 1));
        assert!(chat.say(&mut scheduler, "bad", &letters(&model, 5).top_p(7.0), go_on).is_err());
        assert_eq!(chat.messages().len(), 3);
        assert!(say(&mut chat, &mut scheduler, "two") < FEW);
    }
}

#[test]
fn many_conversations_share_a_batch() {
    for model in models() {
        let (mut chats, mut scheduler) =
            ([start(&model), Conversation::new(&model, [])], Scheduler::new(&model, 1));
        for turn in ["one", "two"] {
            for chat in &mut chats {
                chat.push(Message::user(turn));
                scheduler.submit(chat.request(&letters(&model, 6)).unwrap());
            }
            for (chat, reply) in chats.iter_mut().zip(finish_all(&mut scheduler).into_values()) {
                let mut reply = reply.unwrap();
                assert_same(&reply, &model.generate(chat.messages().to_vec(), &letters(&model, 6)).unwrap());
                assert_eq!(reply.cached_tokens > 0, turn == "two");
                chat.record(&mut reply);
            }
        }
    }
}

#[test]
fn a_saved_conversation_goes_on_without_being_read_again() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("模型 é Загрузки");
    for model in models() {
        let (mut chat, mut scheduler) = (start(&model), Scheduler::new(&model, 1));
        chat.save(&path).unwrap();
        assert_eq!(Conversation::load(&model, &path).unwrap().messages(), chat.messages());
        say(&mut chat, &mut scheduler, "one \"\u{0}\n🦢");
        chat.save(&path).unwrap();
        let mut loaded = Conversation::load(&model, &path).unwrap();
        assert_eq!(loaded.messages(), chat.messages());
        assert!(say(&mut loaded, &mut Scheduler::new(&model, 1), "two") < FEW);
        loaded.reset();
        assert_eq!(loaded.messages(), start(&model).messages());
    }
}

#[test]
fn a_file_that_does_not_fit_is_refused() {
    let (file, folder) = (RwkvSpec::new(Version::V7).build().file(), tempfile::tempdir().unwrap());
    let (model, path) = (open(&file), folder.path().join("chat"));
    let refusal = |model: &Model| Conversation::load(model, &path).unwrap_err().kind();
    start(&model).save(&path).unwrap();
    let quantized = Model::open(&file, &LoadOptions::default().quant(DType::Q8_0)).unwrap();
    assert_eq!(refusal(&quantized), ErrorKind::InvalidArgument);

    let mut bytes = fs::read(&path).unwrap();
    let letter = bytes.windows(5).position(|word| word == b"brief").unwrap();
    bytes[letter] = b'g';
    fs::write(&path, bytes).unwrap();
    assert_eq!(refusal(&model), ErrorKind::BadFile);
    model.new_state().unwrap().save(&path).unwrap();
    assert_eq!(refusal(&model), ErrorKind::BadFile);
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_keeps_the_system_turn() {
    let model = llama(300);
    let (mut chat, mut scheduler) = (start(&model), Scheduler::new(&model, 1));
    for turn in 0..12 {
        say(&mut chat, &mut scheduler, &format!("turn {turn}"));
        assert_eq!(chat.messages()[0].role, Role::System);
        assert_eq!(chat.messages()[1], Message::user(format!("turn {}", chat.dropped_turns())));
    }
    let before = chat.messages().to_vec();
    let error = chat.say(&mut scheduler, "x".repeat(200), &letters(&model, 6), go_on).unwrap_err();
    assert!(chat.dropped_turns() >= 6 && error.kind() == ErrorKind::ContextFull && chat.messages() == before);
}

#[test]
fn a_raw_conversation_goes_on_from_flat_floats_and_its_state_has_no_stop_text() {
    let [model, _] = models();
    let after = |text: &str| {
        let mut state = model.new_state().unwrap();
        Runner::new(&model, 1).eval(&mut state, &text.bytes().map(u32::from).collect::<Vec<_>>()).unwrap();
        state
    };
    let mut imported = model.new_state().unwrap();
    imported
        .import_flat(&flat(&after("Before. ")).into_iter().map(f32::from_bits).collect::<Vec<_>>())
        .unwrap();
    let mut chat = Conversation::raw(&model, "Opening. ").after(imported).unwrap();

    let mut scheduler = Scheduler::new(&model, 1).cache(&CacheOptions::default()).unwrap();
    let (mut text, folder) = ("Before. Opening. ".to_owned(), tempfile::tempdir().unwrap());
    for turn in ["One: ", "Two: "] {
        text += turn;
        let whole = model.generate(text.as_str(), &letters(&model, 9)).unwrap().text;
        let options = letters(&model, 9).stop(&whole[5..8]);
        let reply = chat.say(&mut scheduler, turn, &options, go_on).unwrap();
        assert_same(&reply, &model.generate(text.as_str(), &options).unwrap());
        text += &reply.text;
        assert_eq!(flat(&chat.state(scheduler.runner()).unwrap()), flat(&after(&text)));
        chat.save(folder.path().join("chat")).unwrap();
        chat = Conversation::load(&model, folder.path().join("chat")).unwrap();
    }
    assert_eq!(scheduler.cache_bytes(), 0);
}

#[test]
fn role_names_shape_the_prompt() {
    let options = LoadOptions::default().role_names(RoleNames::new("Bob", "Alice"));
    let model = Model::open(RwkvSpec::new(Version::V4).build().file(), &options).unwrap();
    let request = Request::new(&model, Message::user("Hi"), &Default::default()).unwrap();
    assert_eq!(model.tokenizer().unwrap().decode(request.prompt_tokens()), "Bob: Hi\n\nAlice:");
}
