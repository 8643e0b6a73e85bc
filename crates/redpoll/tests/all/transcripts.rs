//! Transcripts, against a runner that reads the same tokens in one call.

use std::ops::ControlFlow::{Break, Continue};

use redpoll::{Event, Output, Runner, Scheduler, Segment, Transcript};
use redpoll_testkit::{Rng, RwkvSpec, Version};

use crate::{
    support::{bits, open, run_on},
    text_support::{assert_same, letters, llama},
};

#[test]
fn a_transcript_has_read_every_token_once_however_its_replies_end() {
    for version in [Version::V4, Version::V7] {
        let model = open(RwkvSpec::new(version).build().file());
        let (mut scheduler, mut runner) = (Scheduler::new(&model, 1), Runner::new(&model, 1));
        let (mut transcript, mut tokens) = (Transcript::new(&model, None).unwrap(), Vec::new());
        let mut rng = Rng::new(1);
        for turn in 0..24 {
            let text = "x".repeat(if turn == 0 { 1 } else { [0, 1, 2, 300][rng.below(4)] });
            let options = letters(&model, [0, 1, 9][rng.below(3)]).stop("e").stop_token(b't'.into());
            let cancels = turn % 3 == 2;
            let (request, mut next) = transcript.request(&text, &options).unwrap();
            let on_event = |_: Event<'_>| if cancels { Break(()) } else { Continue(()) };
            let mut completion = scheduler.run(request, on_event).unwrap();
            next.record(&mut completion);
            transcript = next;

            tokens.extend(text.bytes().map(u32::from));
            if !cancels && !completion.tokens.is_empty() {
                assert_same(&completion, &model.generate(tokens.clone(), &options).unwrap());
            }
            tokens.extend(&completion.tokens);
            let flat = transcript.flat_state(&mut runner).unwrap();
            let mut state = model.new_state().unwrap();
            let outputs = runner.forward(&mut [Segment::new(&mut state, &tokens, Output::LastHidden)]);
            let hidden = bits(outputs.unwrap().get(0));
            assert_eq!(bits(&transcript.hidden(&mut runner).unwrap()), hidden, "turn {turn}");
            let mut expected = vec![0.0; flat.len()];
            state.export_flat(&mut expected).unwrap();
            assert_eq!(bits(&flat), bits(&expected), "turn {turn}");
        }
    }
}

#[test]
fn an_imported_state_needs_more_text() {
    let model = open(RwkvSpec::new(Version::V4).build().file());
    let mut runner = Runner::new(&model, 1);
    let flat = run_on(&mut runner, &[1, 2, 3]).state;
    let imported = Transcript::new(&model, Some(&flat)).unwrap();
    assert_eq!(bits(&imported.flat_state(&mut runner).unwrap()), bits(&flat));
    assert!(imported.hidden(&mut runner).is_err() && imported.request("", &letters(&model, 1)).is_err());
    assert!(Transcript::new(&model, Some(&flat[1..])).is_err() && Transcript::new(&llama(64), None).is_err());
}
