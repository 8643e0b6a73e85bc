//! A conversation that remembers its turns, and what the model made of them.

mod file;
mod settled;

use std::{fmt, ops::ControlFlow, sync::Arc};

use self::settled::Settled;
use crate::{
    Completion, Error, ErrorKind, Event, GenerateOptions, Message, Model, Output, Prompt, Request, Result,
    Role, Runner, Scheduler, Segment, State, Tool, ToolCall, generate::Snapshot,
};

/// Turns, and the model's state after them, so that a follow-up reads at most the last reply and the
/// new turn. Cloning forks the conversation, and copies no state.
///
/// ```
/// use std::ops::ControlFlow::Continue;
/// use redpoll::{Conversation, GenerateOptions, Message, Scheduler};
/// # let file = redpoll_testkit::RwkvSpec::new(redpoll_testkit::Version::V7).build().file();
/// # let model = redpoll::Model::open(&file, &Default::default())?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("chat.state");
///
/// let (mut scheduler, options) = (Scheduler::new(&model, 0), GenerateOptions::default().max_tokens(8));
/// let mut chat = Conversation::new(&model, [Message::system("Be brief.")]);
/// chat.say(&mut scheduler, "Name a bird.", &options, |_| Continue(()))?;
/// chat.save(&path)?;
///
/// let mut later = Conversation::load(&model, &path)?;
/// let reply = later.say(&mut scheduler, "And another?", &options, |_| Continue(()))?;
/// assert!(reply.cached_tokens > 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Conversation {
    model: Model,
    is_raw: bool,
    messages: Vec<Message>,
    /// How many of the messages are the opening.
    opening: usize,
    dropped_turns: usize,
    /// Those that the last request showed, which are part of what the states have read.
    tools: Vec<Tool>,
    /// What comes before the messages, if not the model's initial state.
    origin: Option<Arc<State>>,
    /// Both of these only save time: a snapshot is used if its tokens start the prompt.
    primed: Option<Arc<Snapshot>>,
    recent: Vec<Arc<Snapshot>>,
    settled: Option<Arc<Settled>>,
}

impl Conversation {
    /// A conversation in the model's chat template. Its `opening`, such as a system message or example
    /// turns, is never reset, undone or dropped.
    pub fn new(model: &Model, opening: impl IntoIterator<Item = Message>) -> Self {
        let messages: Vec<_> = opening.into_iter().collect();
        Self {
            model: model.clone(),
            is_raw: false,
            opening: messages.len(),
            messages,
            dropped_turns: 0,
            tools: Vec::new(),
            origin: None,
            primed: None,
            recent: Vec::new(),
            settled: None,
        }
    }

    /// One growing text with no template: `opening`, then each turn and reply as it is.
    pub fn raw(model: &Model, opening: &str) -> Self {
        Self { is_raw: true, ..Self::new(model, (!opening.is_empty()).then(|| Message::system(opening))) }
    }

    /// Reads the turns after `state` instead of the model's initial state. It may be one imported from
    /// librwkv. Such a conversation does not use a scheduler's cache.
    pub fn after(self, state: State) -> Result<Self> {
        if !state.model.is(&self.model) {
            return Err(Error::invalid("the state belongs to another model"));
        }
        Ok(Self { origin: Some(Arc::new(state)), primed: None, recent: Vec::new(), settled: None, ..self })
    }

    /// The opening and the turns. Replies are kept without their reasoning.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Whether it was made with [`raw`](Self::raw).
    pub fn is_raw(&self) -> bool {
        self.is_raw
    }

    /// How many turns have been dropped to fit a Llama's context.
    pub fn dropped_turns(&self) -> usize {
        self.dropped_turns
    }

    /// Adds a user's turn, and generates and adds the reply, as [`Scheduler::run`] does. A cancelled
    /// reply is kept as far as it got. After an error, the conversation is as it was.
    pub fn say(
        &mut self,
        scheduler: &mut Scheduler,
        text: impl Into<String>,
        options: &GenerateOptions,
        on_event: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        self.push(Message::user(text));
        self.reply(scheduler, options, on_event).inspect_err(|_| drop(self.messages.pop()))
    }

    /// As [`say`](Self::say), but with no new turn: for after the results of tools have been
    /// [pushed](Self::push).
    pub fn reply(
        &mut self,
        scheduler: &mut Scheduler,
        options: &GenerateOptions,
        on_event: impl FnMut(Event<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let mut next = self.clone();
        let mut completion = scheduler.run(next.request(options)?, on_event)?;
        next.record(&mut completion);
        *self = next;
        Ok(completion)
    }

    /// Adds a message, without generating anything.
    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// The request for a reply, to [`submit`](Scheduler::submit) among others and then
    /// [`record`](Self::record).
    ///
    /// If a Llama's context has no room for the reply, or for a quarter of the context if that is less,
    /// the oldest turns are dropped until half is free. The opening, system messages and the last turn stay.
    pub fn request(&mut self, options: &GenerateOptions) -> Result<Request> {
        let context = self.model.info().context.unwrap_or(usize::MAX);
        let mut room = options.token_limit(!self.is_raw).min(context / 4);
        // A copy of the conversation, made only once a turn has to go.
        let mut fitted: Option<Self> = None;
        loop {
            let request = fitted.as_ref().unwrap_or(self).request_as_it_is(options);
            let is_crowded = match &request {
                Ok(request) => self.start_position() + request.prompt_tokens().len() > context - room,
                Err(error) => error.kind() == ErrorKind::ContextFull,
            };
            if is_crowded && fitted.get_or_insert_with(|| self.clone()).drop_oldest_turn() {
                // Dropping a turn changes all that follows, so it should not be needed again soon.
                room = context / 2;
                continue;
            }
            let request = request?;
            if let Some(fitted) = fitted {
                *self = fitted;
            }
            self.tools = options.offered_tools().into();
            return Ok(request);
        }
    }

    /// Adds the reply to its [`request`](Self::request), and takes over the states that came with it. A call
    /// that was cut short is left out.
    pub fn record(&mut self, completion: &mut Completion) {
        let is_whole = |call: &&ToolCall| serde_json::from_str::<serde_json::Value>(&call.arguments).is_ok();
        let calls = completion.tool_calls.iter().filter(is_whole).cloned();
        self.messages.push(Message::assistant(&completion.text).with_tool_calls(calls));
        let origin = self.origin.as_ref().map(Arc::as_ptr);
        let snapshots: Vec<_> = (completion.snapshots.drain(..))
            .filter(|new| new.state.model.is(&self.model) && new.origin.as_ref().map(Arc::as_ptr) == origin)
            .collect();
        if !snapshots.is_empty() {
            self.recent = snapshots;
        }
        // This only saves time, and the next request reports whatever went wrong.
        let _ = self.settle();
    }

    /// Removes the last user's turn and its reply, and returns that turn's text. To retry, say it again.
    pub fn undo(&mut self) -> Option<String> {
        let start = self.turn_starts().next_back()?;
        self.settled.take_if(|settled| settled.checked_with > start);
        self.messages.drain(start..).next().map(|message| message.content)
    }

    /// Goes back to the opening.
    pub fn reset(&mut self) {
        self.messages.truncate(self.opening);
        self.recent.clear();
        self.settled = None;
        self.dropped_turns = 0;
    }

    /// Reads the opening now and keeps the result, so that no fork, reset or dropped turn reads it again.
    pub fn prime(&mut self, runner: &mut Runner) -> Result<()> {
        let mut tokens = self.tokens_of(&self.messages[..self.opening])?;
        // The last token may merge with what follows it.
        tokens.pop();
        let state = self.state_after(runner, &tokens)?;
        self.primed = Some(Arc::new(Snapshot { origin: self.origin.clone(), tokens, state }));
        Ok(())
    }

    /// The model's state after every message. It has read no stop string, and misses no token.
    pub fn state(&self, runner: &mut Runner) -> Result<State> {
        self.state_after(runner, &self.tokens_of(&self.messages)?)
    }

    fn state_after(&self, runner: &mut Runner, tokens: &[u32]) -> Result<State> {
        let (read, mut state) = match self.best_start(tokens) {
            Some(start) => (start.tokens.len(), start.state.clone()),
            None => (0, self.model.new_state()?),
        };
        if read < tokens.len() {
            runner.forward(&mut [Segment::new(&mut state, &tokens[read..], Output::Nothing)])?;
        }
        Ok(state)
    }

    /// The snapshot that has read the most of `tokens`, or else the origin.
    fn best_start(&self, tokens: &[u32]) -> Option<Arc<Snapshot>> {
        let usable = self.primed.iter().chain(&self.recent).filter(|known| tokens.starts_with(&known.tokens));
        usable.max_by_key(|known| known.tokens.len()).cloned().or_else(|| {
            let state = State::clone(self.origin.as_ref()?);
            Some(Arc::new(Snapshot { origin: self.origin.clone(), tokens: Vec::new(), state }))
        })
    }

    fn start_position(&self) -> usize {
        self.origin.as_ref().map_or(0, |origin| origin.position())
    }

    /// The tokens of `messages`, with no reply opened.
    fn tokens_of(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let language = self.model.language()?;
        match messages {
            [] => Ok(Vec::new()),
            _ if self.is_raw => language.encode_raw(&joined(messages), self.start_position() == 0),
            _ => Ok(language.template()?.with_tools(&self.tools).history(&language.tokenizer.0, messages)?),
        }
    }

    fn request_as_it_is(&self, options: &GenerateOptions) -> Result<Request> {
        // Tools and a negative prompt are written with the first messages.
        let is_plain = options.offered_tools().is_empty() && options.steering()?.is_none();
        let settled = self.settled.as_ref().filter(|_| is_plain);
        let messages = &self.messages[settled.map_or(0, |settled| settled.messages)..];
        let prompt = match self.is_raw {
            true if self.start_position() > 0 => Prompt::Tokens(self.tokens_of(messages)?),
            true => Prompt::Text(joined(messages)),
            false => Prompt::Messages(messages.into()),
        };
        let mut request = Request::new(&self.model, prompt, options)?;
        if let Some(settled) = settled {
            request.replace_start(self.start_marks(request.prompt_tokens())?, &settled.tokens);
        }
        let start = self.best_start(request.prompt.shared_tokens());
        request.go_on_from(start)?;
        Ok(request)
    }

    fn turn_starts(&self) -> impl DoubleEndedIterator<Item = usize> {
        (self.opening..self.messages.len()).filter(|&index| self.messages[index].role == Role::User)
    }

    /// Returns whether there was one to drop.
    fn drop_oldest_turn(&mut self) -> bool {
        let Some(end) = self.turn_starts().nth(1) else { return false };
        self.messages.extract_if(self.opening..end, |message| message.role != Role::System).for_each(drop);
        self.dropped_turns += 1;
        true
    }
}

fn joined(messages: &[Message]) -> String {
    messages.iter().map(|message| message.content.as_str()).collect()
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation").field("messages", &self.messages).finish_non_exhaustive()
    }
}
