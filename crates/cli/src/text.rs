//! The arguments that say how text reaches a model.

use std::path::PathBuf;

use anyhow::{Result, bail};
use redpoll::{LoadOptions, Message, Model, Prompt, RoleNames};

use crate::{model::ModelArgs, output::note};

#[derive(clap::Args)]
pub struct TokenizerArg {
    /// Use this tokenizer instead of the model's own
    #[arg(long, value_name = "world|bytes|PATH")]
    pub tokenizer: Option<PathBuf>,
}

impl TokenizerArg {
    pub fn options(&self, model: &ModelArgs) -> LoadOptions {
        self.tokenizer.iter().fold(model.options(), |options, name| options.tokenizer(name))
    }

    /// Loads a model that is to read text.
    pub fn load(&self, model: &ModelArgs, names: Option<RoleNames>) -> Result<Model> {
        model.load_with(
            &names.into_iter().fold(self.options(model), |options, names| options.role_names(names)),
        )
    }
}

// How messages become tokens.
#[derive(clap::Args)]
pub struct LanguageArgs {
    #[command(flatten)]
    tokenizer: TokenizerArg,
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
    pub fn apply(&self, mut options: LoadOptions) -> Result<LoadOptions> {
        if let Some(name) = &self.tokenizer.tokenizer {
            options = options.tokenizer(name);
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
    language: LanguageArgs,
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
    pub fn load(&mut self, model: &ModelArgs) -> Result<Model> {
        let model = model.load_with(&self.language.apply(model.options())?)?;
        if !model.has_chat_template()? && !self.raw && self.system.is_none() {
            note("The model has no chat template, so it continues the text, as with --raw.");
            self.raw = true;
        }
        Ok(model)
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
