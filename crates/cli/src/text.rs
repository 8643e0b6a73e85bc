//! The arguments that say how text reaches a model.

use std::path::PathBuf;

use anyhow::{Result, bail};
use redpoll::{
    EngineOptions, GenerateOptions, LoadOptions, Message, Model, ModelKind, Prompt, Request, RoleNames,
};
use serde_json::{Map, Value};

use crate::{
    input::Input,
    model::{Loaded, ModelArgs},
    output::note,
};

#[derive(clap::Args)]
pub struct TokenizerArg {
    /// Use this tokenizer instead of the model's own
    #[arg(long, value_name = "world|bytes|PATH")]
    pub tokenizer: Option<PathBuf>,
}

impl TokenizerArg {
    pub fn apply(&self, options: LoadOptions) -> LoadOptions {
        match &self.tokenizer {
            Some(name) => options.tokenizer(name),
            None => options,
        }
    }

    /// Loads a model that is to read plain text.
    pub fn load(&self, model: &ModelArgs) -> Result<Loaded> {
        Loaded::new(&model.model, &model.budgeted(self.apply(model.options()))?)
    }
}

// How messages become tokens.
#[derive(clap::Args)]
pub struct LanguageArgs {
    #[command(flatten)]
    tokenizer: TokenizerArg,
    /// Use the Jinja chat template in this file instead of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The user's name in RWKV's template [default: User]
    #[arg(long, value_name = "NAME")]
    user_name: Option<String>,
    /// The model's name in RWKV's template [default: Assistant]
    #[arg(long, value_name = "NAME")]
    assistant_name: Option<String>,
    /// The name of system messages in RWKV's template [default: System]
    #[arg(long, value_name = "NAME")]
    system_name: Option<String>,
    /// What follows a name in RWKV's template [default: :]
    #[arg(long, value_name = "TEXT")]
    name_separator: Option<String>,
}

impl LanguageArgs {
    pub fn apply(&self, options: LoadOptions) -> Result<LoadOptions> {
        let mut options = self.tokenizer.apply(options);
        if let Some(path) = &self.chat_template {
            options = options.chat_template(Input::read(path)?.text_with_lf()?);
        }
        if let Some(names) = self.role_names() {
            options = options.role_names(names);
        }
        Ok(options)
    }

    /// `None` if all are left as they are.
    fn role_names(&self) -> Option<RoleNames> {
        let mut names = RoleNames::default();
        let given = [&self.user_name, &self.assistant_name, &self.system_name, &self.name_separator];
        let fields = [&mut names.user, &mut names.assistant, &mut names.system, &mut names.separator];
        for (field, given) in fields.into_iter().zip(given) {
            if let Some(given) = given {
                field.clone_from(given);
            }
        }
        given.iter().any(|name| name.is_some()).then_some(names)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Prompt")]
pub struct PromptArgs {
    #[command(flatten)]
    pub language: LanguageArgs,
    /// Continue the text as it is, without the chat template
    #[arg(long)]
    pub raw: bool,
    /// Fill {user}, {bot}, {answer} and {interface} in raw text with the role names and separator
    #[arg(long, requires = "raw")]
    placeholders: bool,
    /// Open with this system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
}

impl PromptArgs {
    /// Turns `raw` on for a model that can take nothing else.
    pub fn load(&mut self, model: &ModelArgs, options: &EngineOptions) -> Result<Loaded> {
        let loaded = Loaded::new(&model.model, options)?;
        if loaded.model.kind() != ModelKind::Chat {
            // The engine's refusal says what the model is for.
            loaded.model.new_state()?;
        }
        if !loaded.model.has_chat_template()? && !self.raw && self.system.is_none() {
            note("The model has no chat template, so it continues the text, as with --raw.");
            self.raw = true;
        }
        Ok(loaded)
    }

    /// Puts `fields` over `options`. A negative prompt has placeholders too.
    pub fn options_over(
        &self,
        options: GenerateOptions,
        mut fields: Map<String, Value>,
    ) -> Result<GenerateOptions> {
        if let Some(Value::String(text)) = fields.get_mut("negative_prompt") {
            *text = self.filled(text);
        }
        Ok(options.with_json(&fields.into())?)
    }

    /// Fails if `options` can suit no prompt, whatever other options come with it.
    pub fn check(&self, model: &Model, options: &GenerateOptions) -> Result<()> {
        const NEED_OTHERS: [&str; 5] =
            ["cfg_scale", "negative_prompt", "tool_choice", "allowed_tools", "continue_final_message"];
        match Request::new(model, self.wrap("?"), options) {
            Err(error) if !error.field().is_some_and(|field| NEED_OTHERS.contains(&field)) => {
                Err(error.into())
            }
            _ => Ok(()),
        }
    }

    /// The messages before the user's first.
    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(Message::system).collect()
    }

    pub fn filled(&self, text: &str) -> String {
        if self.placeholders {
            self.language.role_names().unwrap_or_default().fill_placeholders(text)
        } else {
            text.into()
        }
    }

    /// The prompt that the user's text makes.
    pub fn wrap(&self, text: &str) -> Prompt {
        if self.raw {
            self.filled(text).into()
        } else {
            [self.opening(), vec![Message::user(text)]].concat().into()
        }
    }

    /// As `wrap`, but an empty message is surely a mistake.
    pub fn prompt(&self, text: &str) -> Result<Prompt> {
        if text.trim().is_empty() && !self.raw {
            bail!("the prompt is empty");
        }
        Ok(self.wrap(text))
    }
}
