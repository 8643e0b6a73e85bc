//! Work that is shared or repeated is done once. These tests count tokens, and never time.

use redpoll::{CacheOptions, Conversation, Message, Request, Scheduler};
use redpoll_testkit::{RwkvSpec, Version};

use crate::text_support::{assert_same, finish_all, go_on, letters, models};

#[test]
fn requests_that_arrive_together_read_their_common_prefix_once() {
    for model in &models() {
        for has_cache in [false, true] {
            let document: String = ('a'..='z').cycle().take(700).collect();
            let prompts: Vec<_> = (0..8).map(|index| format!("{document} Question {index}?")).collect();
            let mut scheduler = Scheduler::new(model, 1);
            if has_cache {
                scheduler = scheduler.cache(&CacheOptions::default()).unwrap();
            }
            for prompt in &prompts {
                scheduler.submit(Request::new(model, &**prompt, &letters(model, 3)).unwrap());
            }
            let results: Vec<_> = finish_all(&mut scheduler).into_values().map(Result::unwrap).collect();
            let read: usize = results.iter().map(|result| result.prompt_tokens - result.cached_tokens).sum();
            assert!(read < 700 + 8 * 12, "{read} tokens were read");
            for (prompt, result) in prompts.iter().zip(&results) {
                assert_same(result, &model.generate(&**prompt, &letters(model, 3)).unwrap());
            }
        }
    }
}

#[test]
fn a_cache_folder_is_read_while_other_requests_go_on() {
    for model in &models() {
        let folder = tempfile::tempdir().unwrap();
        let cache = CacheOptions::default().memory_bytes(0).folder(folder.path());
        let request = |prompt, tokens| Request::new(model, prompt, &letters(model, tokens)).unwrap();
        let first = Scheduler::new(model, 1)
            .cache(&cache)
            .unwrap()
            .run(request("a stored prompt", 2), go_on)
            .unwrap();
        let mut scheduler = Scheduler::new(model, 1).cache(&cache).unwrap();
        scheduler.submit(request("z", 50));
        scheduler.step(|_, _| {});
        let id = scheduler.submit(request("a stored prompt", 2));
        scheduler.step(|_, _| {});
        assert_eq!((scheduler.running(), scheduler.last_step_rows()), (1, 1));
        let again = finish_all(&mut scheduler).remove(&id).unwrap().unwrap();
        assert_eq!(again.cached_tokens, again.prompt_tokens - 1);
        assert_same(&again, &first);
    }
}

#[test]
fn a_long_conversation_has_the_tokens_of_its_whole_text_even_after_undoing() {
    let world = crate::support::open(crate::text_support::scripted(&[4571, 0]).file());
    for model in [&world, &models()[0]] {
        for mut chat in
            [Conversation::new(model, [Message::system("Be brief.")]), Conversation::raw(model, "Log:")]
        {
            let mut scheduler = Scheduler::new(model, 1);
            let options = redpoll::GenerateOptions::default().max_tokens(2).temperature(0.0);
            for turn in 0..60 {
                if turn == 45 {
                    (0..20).for_each(|_| drop(chat.undo()));
                }
                chat.push(Message::user(format!(
                    "tell me, in a line or two, about the bird with the number {turn}"
                )));
                let request = chat.request(&options).unwrap();
                let text: String = chat.messages().iter().map(|message| &*message.content).collect();
                let whole = match chat.is_raw() {
                    true => Request::new(model, text, &options),
                    false => Request::new(model, chat.messages().to_vec(), &options),
                };
                assert_eq!(request.prompt_tokens(), whole.unwrap().prompt_tokens(), "turn {turn}");
                let mut reply = scheduler.run(request, go_on).unwrap();
                assert!(turn == 45 || reply.prompt_tokens - reply.cached_tokens < 150, "turn {turn}");
                chat.record(&mut reply);
            }
        }
    }
}

#[test]
fn a_conversation_that_outweighs_its_state_adds_nothing_to_the_cache_in_most_turns() {
    let model = crate::support::open(RwkvSpec { layers: 1, ..RwkvSpec::new(Version::V4) }.build().file());
    let mut scheduler = Scheduler::new(&model, 1).cache(&CacheOptions::default()).unwrap();
    let mut chat = Conversation::raw(&model, &"An opening. ".repeat(50));
    let mut sizes = Vec::new();
    for _ in 0..40 {
        chat.say(&mut scheduler, "And one more turn.", &letters(&model, 2), go_on).unwrap();
        sizes.push(scheduler.cache_bytes());
    }
    // The first turn, and the one that passes 1,024 tokens.
    sizes.dedup();
    assert_eq!(sizes.len(), 2, "{sizes:?}");
}
