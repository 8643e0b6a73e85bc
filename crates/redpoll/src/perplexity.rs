//! How well a model predicts a text, and how far it is from another model.

use redpoll_text::EncodeOptions;

use crate::{Error, ErrorKind, Model, Output, Result, Runner, Segment};

/// The window of a model with a context, unless that is shorter or another is asked for.
const DEFAULT_WINDOW: usize = 2048;
/// Tokens whose logits are held at once.
const CHUNK: usize = 128;

/// Means over the tokens that were predicted.
#[derive(Clone, Copy, Debug)]
pub struct Judgement {
    /// All the text's tokens, but the first if the model has no BOS.
    pub tokens: usize,
    /// The UTF-8 bytes of those tokens.
    pub bytes: usize,
    /// The model's negative log-likelihood, in nats.
    pub loss: f64,
    /// If there was a reference model.
    pub comparison: Option<Comparison>,
}

/// A model beside a reference.
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    /// The reference's negative log-likelihood, in nats.
    pub reference_loss: f64,
    /// KL(reference ‖ model), in nats.
    pub kl: f64,
    /// How often both have the same most likely token.
    pub top_agreement: f64,
}

/// Has the first runner's model predict `text`, beside the second's if there is one.
///
/// The text is read in windows of `window` tokens, each from a new state, which start with BOS or
/// else with the token before. RWKV's default is one window. `progress` gets the tokens done and in all.
pub fn judge(
    runner: &mut Runner,
    reference: Option<&mut Runner>,
    text: &str,
    window: Option<usize>,
    mut progress: impl FnMut(usize, usize),
) -> Result<Judgement> {
    let model = runner.model().clone();
    let (tokenizer, vocab) = (&model.tokenizer()?.0, model.info().vocab_size);
    let tokens =
        tokenizer.encode_with(text, EncodeOptions { bos: tokenizer.adds_bos(), parse_special: false })?;
    if tokens.len() < 2 {
        return Err(Error::invalid("the text is too short to have a token to predict"));
    }
    if let Some(reference) = &reference {
        check_same_tokens(&model, reference.model(), text)?;
    }
    let mut runners: Vec<_> = [runner].into_iter().chain(reference).collect();
    let context = runners.iter().filter_map(|runner| runner.model().info().context).min();
    let window = match (window, context) {
        (Some(0), _) => return Err(Error::invalid("the window must have at least one token")),
        (Some(window), Some(context)) if window > context => {
            return Err(Error::new(
                ErrorKind::ContextFull,
                format!("a window of {window} tokens does not fit in the context of {context}"),
            ));
        }
        (Some(window), _) => window,
        (None, context) => context.map_or(usize::MAX, |context| context.min(DEFAULT_WINDOW)),
    };

    let (targets, mut inputs) = (&tokens[1..], tokens[..tokens.len() - 1].to_vec());
    if let Some(bos) = tokenizer.bos().filter(|_| tokenizer.adds_bos()) {
        inputs.iter_mut().step_by(window).for_each(|first| *first = bos);
    }
    let (mut loss, mut sums, mut done) = (0.0, Comparison::default(), 0);
    for inputs in inputs.chunks(window) {
        let mut states =
            runners.iter().map(|runner| runner.model().new_state()).collect::<Result<Vec<_>>>()?;
        for inputs in inputs.chunks(CHUNK) {
            let logits = runners.iter_mut().zip(&mut states).map(|(runner, state)| {
                Ok(runner.forward(&mut [Segment::new(state, inputs, Output::AllLogits)])?.get(0))
            });
            let logits = logits.collect::<Result<Vec<_>>>()?;
            for (row, &target) in targets[done..][..inputs.len()].iter().enumerate() {
                let ours = Prediction::of(&logits[0][row * vocab..][..vocab]);
                loss += ours.loss(target);
                if let Some(logits) = logits.get(1) {
                    let theirs = Prediction::of(&logits[row * vocab..][..vocab]);
                    sums.reference_loss += theirs.loss(target);
                    sums.kl += theirs.kl(&ours);
                    sums.top_agreement += f64::from(theirs.top == ours.top);
                }
            }
            done += inputs.len();
            progress(done, targets.len());
        }
    }
    if !(loss + sums.kl).is_finite() {
        return Err(Error::new(ErrorKind::BadFile, "the logits are not finite: the weights may be damaged"));
    }
    let mean = |sum: f64| sum / done as f64;
    Ok(Judgement {
        tokens: done,
        bytes: tokens.windows(2).map(|pair| tokenizer.token_bytes_after(Some(pair[0]), pair[1]).len()).sum(),
        loss: mean(loss),
        comparison: (runners.len() > 1).then(|| Comparison {
            reference_loss: mean(sums.reference_loss),
            kl: mean(sums.kl),
            top_agreement: mean(sums.top_agreement),
        }),
    })
}

/// A reference with no tokenizer of its own is trusted to share the model's.
fn check_same_tokens(model: &Model, reference: &Model, text: &str) -> Result<()> {
    let (ours, theirs) = (model.info().vocab_size, reference.info().vocab_size);
    if ours != theirs {
        return Err(Error::invalid(format!(
            "the models have {ours} and {theirs} tokens, so they cannot be compared"
        )));
    }
    match reference.tokenizer() {
        Ok(other) if other.encode(text)? != model.tokenizer()?.encode(text)? => {
            Err(Error::invalid("the models tokenize the text differently, so they cannot be compared"))
        }
        _ => Ok(()),
    }
}

/// One row of logits, as a distribution.
struct Prediction<'a> {
    logits: &'a [f32],
    top: usize,
    /// `ln Σ eˡᵒᵍⁱᵗ`.
    log_total: f64,
}

impl<'a> Prediction<'a> {
    fn of(logits: &'a [f32]) -> Self {
        let top = (0..logits.len()).fold(0, |top, id| if logits[id] > logits[top] { id } else { top });
        let largest = f64::from(logits[top]);
        let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum();
        Self { logits, top, log_total: largest + total.ln() }
    }

    fn loss(&self, token: u32) -> f64 {
        self.log_total - f64::from(self.logits[token as usize])
    }

    /// KL(self ‖ other).
    fn kl(&self, other: &Self) -> f64 {
        let term = |(&ours, &theirs): (&f32, &f32)| {
            let log_p = f64::from(ours) - self.log_total;
            log_p.exp() * (log_p - (f64::from(theirs) - other.log_total))
        };
        self.logits.iter().zip(other.logits).map(term).sum()
    }
}
