//! Which chat template a model gets, and where its turns end.

use redpoll_text::{ChatTemplate, EncodeOptions, TextSettings, Thinking, Tokenizer as Tables};

use crate::{Error, Message, Result, RoleNames};

/// llama.cpp's names for two templates. A GGUF file or an option may give one in place of a source.
pub const RWKV: &str = "rwkv-world";
pub const CHATML: &str = "chatml";

const CHATML_SOURCE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Makes `source` the model's only template.
pub fn replace(settings: &mut TextSettings, source: &str) {
    settings.chat_template = Some(source.into());
    settings.tool_template = None;
}

pub fn choose(settings: &TextSettings, names: Option<&RoleNames>) -> Option<Result<ChatTemplate>> {
    let source = settings.chat_template.as_deref();
    if names.is_some() || source == Some(RWKV) {
        return Some(Ok(ChatTemplate::rwkv(names.cloned().unwrap_or_default())));
    }
    let source = match (source, &settings.tool_template) {
        (None, _) => return None,
        (Some(CHATML), _) => CHATML_SOURCE.into(),
        (Some(name), _) if !name.contains("{{") && !name.contains("{%") => {
            let message =
                format!("the chat template {:?} is not Jinja, `{CHATML}` or `{RWKV}`", format!("{name:.60}"));
            return Some(Err(Error::invalid(message)));
        }
        (Some(source), None) => source.into(),
        (Some(source), Some(for_tools)) => either(for_tools, source),
    };
    Some(ChatTemplate::jinja(&source).map_err(Error::from))
}

/// Whether its end of text is ChatML's, which shows that it was tuned to chat.
pub fn is_chatml(tables: &Tables) -> bool {
    let end = tables.eos().first().and_then(|&id| tables.control_name(id));
    end == Some("<|im_end|>") && tables.control_id("<|im_start|>").is_some()
}

/// One template that is the first when there are tools, and otherwise the second.
fn either(for_tools: &str, otherwise: &str) -> String {
    // Jinja drops a source's last newline.
    let [for_tools, otherwise] =
        [for_tools, otherwise].map(|source| source.strip_suffix('\n').unwrap_or(source));
    format!("{{% if tools %}}\n{for_tools}{{%+ else %}}\n{otherwise}{{%+ endif %}}")
}

/// The control token that the template writes after an answer. Files often do not list it as an end.
pub fn turn_end(template: &ChatTemplate, tables: &Tables) -> Option<u32> {
    const ANSWER: &str = "Probe answer.";
    let messages = [Message::user("Hi"), Message::assistant(ANSWER), Message::user("Bye")];
    let prompt = template.prompt(tables, &messages, Thinking::Unspecified).ok()?;
    let (_, after) = prompt.text.split_once(ANSWER)?;
    let tokens =
        tables.encode_with(after.trim_start(), EncodeOptions { bos: false, parse_special: true }).ok()?;
    tokens.first().copied().filter(|&id| tables.control_name(id).is_some())
}
