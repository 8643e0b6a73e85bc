//! A model, and the one text that it is writing.

use std::{ffi::c_char, path::Path, sync::Mutex};

use redpoll::{Event, GenerateOptions, LoadOptions, Model, Request, RequestId, Result, Scheduler, compat};

use crate::boundary::lock;

/// What `llama2_init` returns.
pub struct Context {
    model: Model,
    stream: Mutex<Stream>,
}

struct Stream {
    scheduler: Scheduler,
    /// The request of the current text, until it has finished.
    current: Option<RequestId>,
    /// The start of a character that the next tokens may finish.
    held: Vec<u8>,
    /// The C string that was last handed out.
    piece: Vec<u8>,
}

/// The arguments of `llama2_generate`.
pub(crate) struct Settings {
    pub max_tokens: i32,
    pub temperature: f32,
    pub top_p: f32,
    pub seed: i32,
}

impl Settings {
    /// Reads values out of range as llama2.c does.
    fn options(&self) -> GenerateOptions {
        let options = GenerateOptions::default()
            .max_tokens(usize::try_from(self.max_tokens).unwrap_or(usize::MAX))
            .temperature(if self.temperature < 0.0 { 0.0 } else { self.temperature })
            .top_p(self.top_p.clamp(0.0, 1.0))
            .seed(i64::from(self.seed).cast_unsigned());
        compat::sample_as_llama2c(options)
    }
}

impl Context {
    pub(crate) fn open(model: &Path, tokenizer: &Path) -> Result<Self> {
        // Keys and values in f16 move the logits enough to change what a seed draws.
        let options = LoadOptions::default().tokenizer(tokenizer).exact_cache(true);
        let model = Model::open(model, &options.gpu_layers(compat::gpu_layers_from_environment()?))?;
        // It would otherwise be read, and perhaps refused, at its first use.
        model.tokenizer()?;
        let stream = Stream {
            scheduler: Scheduler::new(&model, 0),
            current: None,
            held: Vec::new(),
            piece: Vec::new(),
        };
        Ok(Self { model, stream: Mutex::new(stream) })
    }

    pub(crate) fn encode(&self, text: &str, bos: bool, eos: bool) -> Result<Vec<u32>> {
        let tokenizer = self.model.tokenizer()?;
        let (bos, eos) = (tokenizer.bos().filter(|_| bos), tokenizer.eos().first().filter(|_| eos));
        Ok(bos.into_iter().chain(tokenizer.encode(text)?).chain(eos.copied()).collect())
    }

    /// Ends the current text, if there is one.
    pub(crate) fn abandon(&self) {
        lock(&self.stream).replace(None);
    }

    /// Starts a text. The work waits for [`next_piece`](Self::next_piece).
    pub(crate) fn start(&self, prompt: &str, settings: Settings) -> Result<()> {
        // llama2.c's stories are separated by BOS.
        let options =
            self.model.tokenizer()?.bos().into_iter().fold(settings.options(), GenerateOptions::stop_token);
        let request = Request::new(&self.model, self.encode(prompt, true, false)?, &options)?;
        lock(&self.stream).replace(Some(request));
        Ok(())
    }

    /// Runs the model until there is more text, or none will come. The string lasts until the next call.
    pub(crate) fn next_piece(&self) -> Result<Option<*const c_char>> {
        let Stream { scheduler, current, held, piece } = &mut *lock(&self.stream);
        let mut outcome = Ok(());
        piece.clear();
        while piece.is_empty() && current.is_some() {
            scheduler.step(|_, event| match event {
                Event::Token(token) => {
                    held.extend(token.bytes);
                    move_characters(held, piece);
                }
                Event::Finished(finished) => (*current, outcome) = (None, finished.map(drop)),
                _ => {}
            });
        }
        outcome?;
        Ok((!piece.is_empty()).then(|| {
            piece.push(0);
            piece.as_ptr().cast()
        }))
    }
}

impl Stream {
    fn replace(&mut self, request: Option<Request>) {
        if let Some(abandoned) = self.current.take() {
            self.scheduler.cancel(abandoned);
            // With nothing else to run, a step only frees what the request held.
            self.scheduler.step(|_, _| {});
        }
        self.held.clear();
        self.current = request.map(|request| self.scheduler.submit(request));
    }
}

/// Moves the whole characters of `held` to `piece`, and keeps only an unfinished one. Stray bytes are
/// dropped, as llama2.c drops them, where [`Event::Text`] would have U+FFFD. So are zero bytes, which
/// a C string cannot hold.
fn move_characters(held: &mut Vec<u8>, piece: &mut Vec<u8>) {
    let mut unfinished = 0;
    for chunk in held.utf8_chunks() {
        piece.extend(chunk.valid().bytes().filter(|&byte| byte != 0));
        unfinished = chunk.invalid().len();
    }
    // If those last bytes can start no character, the next call drops them.
    held.drain(..held.len() - unfinished);
}
