//! A request of Anthropic's, whose messages are lists of blocks.

use redpoll::{GenerateOptions, Message, Role, Tool, ToolCall, ToolChoice};
use serde::Deserialize;

use crate::{
    api::{
        history::{join, last_of},
        reply::Order,
        sampling::{Effort, Thinking},
        tools::{self, Format},
    },
    incoming::{Content, Count, Schema, TextOr},
};

/// Claude Code opens its system prompt with such a block. It is not meant for the model, and since it
/// changes with each request, nothing after it could come from the cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
pub struct Request {
    system: Option<TextOr<Block>>,
    messages: Vec<Turn>,
    tools: Option<Vec<ClientTool>>,
    tool_choice: Option<Selection>,
    thinking: Option<ThinkingConfig>,
    #[serde(default)]
    output_config: OutputConfig,
    /// The earlier name of `output_config.format`.
    output_format: Option<Format>,
    #[serde(default)]
    pub stop_sequences: Vec<String>,
    #[serde(default)]
    stream: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a `role` and a `content`")]
struct Turn {
    role: Speaker,
    content: TextOr<Block>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Speaker {
    System,
    User,
    Assistant,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a block with a `type`")]
enum Block {
    Text { text: String },
    Thinking { thinking: String },
    RedactedThinking {},
    ToolUse { id: String, name: String, input: Schema },
    ToolResult { tool_use_id: String, content: Option<Content>, is_error: Option<bool> },
}

#[derive(Deserialize)]
#[serde(expecting = "a tool with a `name` and an `input_schema`")]
struct ClientTool {
    #[serde(rename = "type")]
    _kind: Option<ToolKind>,
    name: String,
    description: Option<String>,
    input_schema: Schema,
    strict: Option<bool>,
}

/// The other kinds run on Anthropic's servers, or have schemas that only its models know.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ToolKind {
    Custom,
}

impl From<ClientTool> for Tool {
    fn from(tool: ClientTool) -> Self {
        Self::new(tool.name, tool.description.unwrap_or_default(), tool.input_schema.0)
            .with_strict(tool.strict.unwrap_or(false))
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", expecting = "an object with a `type`")]
enum Selection {
    Auto { disable_parallel_tool_use: Option<bool> },
    Any { disable_parallel_tool_use: Option<bool> },
    Tool { name: String },
    None {},
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `type`")]
struct ThinkingConfig {
    #[serde(rename = "type")]
    mode: ThinkingMode,
    budget_tokens: Option<Count>,
    display: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ThinkingMode {
    Enabled,
    Disabled,
    /// The model decides.
    #[serde(alias = "between_tools")]
    Adaptive,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct OutputConfig {
    effort: Option<Effort>,
    format: Option<Format>,
}

impl Request {
    /// A client that has not asked for thinking expects its answer in the first block.
    pub fn shows_thinking(&self) -> bool {
        self.thinking.as_ref().is_some_and(|thinking| thinking.display.as_deref() != Some("omitted"))
    }

    pub fn into_order(self, options: GenerateOptions) -> Order {
        let mut messages = Vec::new();
        let system = self.system.map(|content| Turn { role: Speaker::System, content });
        for turn in system.into_iter().chain(self.messages) {
            turn.add_to(&mut messages);
        }
        let continues = messages.last().is_some_and(|last| last.role == Role::Assistant);

        let mut options = tools::offer(options, self.tools).continue_final_message(continues);
        options = tools::constrain(options, self.output_config.format.or(self.output_format));
        if let Some(selection) = self.tool_choice {
            options = selection.apply(options);
        }
        if let Some(config) = self.thinking {
            let is_on =
                (config.mode != ThinkingMode::Adaptive).then_some(config.mode == ThinkingMode::Enabled);
            let thinking =
                Thinking { is_on, effort: self.output_config.effort, budget: config.budget_tokens };
            options = thinking.apply(options);
        }
        Order::one(messages, options, self.stream)
    }
}

impl Selection {
    fn apply(self, options: GenerateOptions) -> GenerateOptions {
        let (choice, is_single) = match self {
            Self::Auto { disable_parallel_tool_use } => (ToolChoice::Auto, disable_parallel_tool_use),
            Self::Any { disable_parallel_tool_use } => (ToolChoice::Required, disable_parallel_tool_use),
            Self::Tool { name } => (ToolChoice::Named(name), None),
            Self::None {} => (ToolChoice::None, None),
        };
        options.tool_choice(choice).parallel_tool_calls(is_single.map(|is_single| !is_single))
    }
}

impl Turn {
    /// A tool's result is a message of its own. Other blocks join the last message if it has their role,
    /// since this API takes neighbouring turns of one role for one.
    fn add_to(self, messages: &mut Vec<Message>) {
        let role = match self.role {
            Speaker::System => Role::System,
            Speaker::User => Role::User,
            Speaker::Assistant => Role::Assistant,
        };
        for block in self.content.into_list(|text| Block::Text { text }) {
            match block {
                Block::Text { text } if role == Role::System && text.is_empty() => {}
                Block::Text { text } if role == Role::System && text.starts_with(BILLING_BLOCK) => {}
                Block::Text { text } => join(&mut last_of(messages, role).content, &text),
                Block::Thinking { thinking } => join(&mut last_of(messages, role).reasoning, &thinking),
                Block::RedactedThinking {} => {}
                Block::ToolUse { id, name, input } => {
                    last_of(messages, role).tool_calls.push(ToolCall::new(id, name, input.0));
                }
                Block::ToolResult { tool_use_id, content, is_error } => {
                    // Templates have no other way to tell the model.
                    let label = if is_error == Some(true) { "Error: " } else { "" };
                    messages.push(Message::tool(
                        tool_use_id,
                        format!("{label}{}", content.unwrap_or_default().0),
                    ));
                }
            }
        }
    }
}
