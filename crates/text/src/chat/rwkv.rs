//! RWKV's prompt format, from RWKV-LM's `RWKV7-G1x-templates.txt`.

use super::{Message, Role, Thinking};

/// The words that open each turn of an RWKV conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoleNames {
    /// `System` by default.
    pub system: String,
    /// `User` by default.
    pub user: String,
    /// `Assistant` by default.
    pub assistant: String,
    /// What follows a name; `:` by default.
    pub separator: String,
}

impl Default for RoleNames {
    fn default() -> Self {
        Self::new("User", "Assistant")
    }
}

impl RoleNames {
    /// Other names for the two speakers, such as Raven's `Bob` and `Alice`.
    pub fn new(user: impl Into<String>, assistant: impl Into<String>) -> Self {
        Self {
            system: "System".into(),
            user: user.into(),
            assistant: assistant.into(),
            separator: ":".into(),
        }
    }

    /// Fills `{user}`, `{bot}`, `{answer}` (the same as `{bot}`) and `{interface}` (the separator) in a
    /// raw prompt. Other braces stay.
    pub fn fill_placeholders(&self, raw: &str) -> String {
        let values = [
            ("user}", &self.user),
            ("bot}", &self.assistant),
            ("answer}", &self.assistant),
            ("interface}", &self.separator),
        ];
        let mut parts = raw.split('{');
        let mut filled = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let known =
                values.iter().find_map(|(name, value)| Some([value.as_str(), part.strip_prefix(name)?]));
            filled.extend(known.unwrap_or(["{", part]));
        }
        filled
    }

    /// A turn ends where the model starts another. A blank line alone is only a new paragraph.
    pub fn stop_strings(&self) -> Vec<String> {
        let openings = [Role::User, Role::System, Role::Assistant].map(|role| self.opening(role));
        openings
            .iter()
            .filter(|opening| !opening.is_empty())
            .map(|opening| format!("\n\n{opening}"))
            .collect()
    }

    fn opening(&self, role: Role) -> String {
        let name = match role {
            Role::System => &self.system,
            Role::User | Role::Tool => &self.user,
            Role::Assistant => &self.assistant,
        };
        format!("{name}{}", self.separator)
    }

    pub(super) fn render(&self, messages: &[Message], reply: Option<Thinking>) -> String {
        let mut text = String::new();
        for Message { role, content, .. } in messages {
            let mut lines: Vec<&str> = content.trim().lines().collect();
            // Blank lines separate turns, so only the model may write them.
            lines.retain(|line| *role == Role::Assistant || !line.is_empty());
            if *role != Role::System || !lines.is_empty() {
                text += &format!("{} {}\n\n", self.opening(*role), lines.join("\n"));
            }
        }
        if let Some(thinking) = reply {
            text += &self.opening(Role::Assistant);
            // The last `>` is left to the model, because it shares a token with what follows.
            text += match thinking {
                Thinking::Unspecified => "",
                Thinking::On => " <think",
                Thinking::Off => " <think></think",
            };
        }
        text
    }
}
