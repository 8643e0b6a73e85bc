//! Writing to terminals and pipes. A model's text never drives a terminal.

use std::{
    borrow::Cow,
    env,
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
    task::Poll,
};

use anyhow::Result;
use redpoll::{Completion, Stream, StreamEvent};
use serde::Serialize;
use serde_json::json;

pub const LIMIT_REACHED: &str = "The text was cut short by --max-tokens or the end of the context.";

/// What ends a line for a reader that follows Unicode, besides the control characters.
const LINE_ENDS: [char; 3] = ['\n', '\u{2028}', '\u{2029}'];

/// `text` with a visible stand-in for each control character but newline and tab.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| c.is_control() && c != '\n' && c != '\t';
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let picture = |c: char| char::from_u32(0x2400 + u32::from(c)).filter(|_| c < ' ');
    let shown = |c| if is_unsafe(c) { picture(c).unwrap_or(char::REPLACEMENT_CHARACTER) } else { c };
    // CRLF is common enough in models' text that marking it would only be noise.
    text.chars().filter(|&c| c != '\r').map(shown).collect()
}

/// Writes one line to stderr. Nothing can be done if that fails.
pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&message.to_string()).replace(LINE_ENDS, " "));
}

/// Writes one line to stdout.
pub fn print_line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(&text.to_string()).replace(LINE_ENDS, " "))
}

/// JSON that is one line to every reader, with its end.
pub fn json_line(value: &impl Serialize) -> String {
    let mut line = String::new();
    for c in serde_json::to_string(value).expect("every key is a string").chars() {
        // JSON lets DEL and the C1 controls through, and terminals obey them.
        if c.is_control() || LINE_ENDS.contains(&c) {
            line += &format!("\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    line + "\n"
}

/// Writes one line of JSON to stdout.
pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    io::stdout().write_all(json_line(value).as_bytes())
}

/// Counts and speeds, in one line.
pub fn timings(completion: &Completion) -> String {
    let Completion { prompt_tokens, cached_tokens, tokens, .. } = completion;
    let speed = |count: usize, time: std::time::Duration| match count {
        0 => String::new(),
        _ => format!(" at {:.1}/s", count as f64 / time.as_secs_f64().max(1e-9)),
    };
    let cached = if *cached_tokens > 0 { format!(" ({cached_tokens} cached)") } else { String::new() };
    let guesses = match completion.guesses_made {
        0 => String::new(),
        made => format!("; guessed: {} right of {made}", completion.guesses_kept),
    };
    format!(
        "prompt: {prompt_tokens} tokens{cached}{}; generated: {}{}{guesses}",
        speed(prompt_tokens - cached_tokens, completion.prompt_time),
        tokens.len(),
        // The first token comes with the prompt.
        speed(tokens.len().saturating_sub(1), completion.generation_time),
    )
}

/// Runs a request until it ends, `interrupted` is set or stdout is closed. The answer goes to stdout, with a line
/// of JSON for each tool call, and the reasoning to stderr, dimmed on a terminal.
pub fn show(stream: Stream, interrupted: &AtomicBool) -> Result<Completion> {
    let has_colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut answer = Printer::new(io::stdout(), false);
    // Losing the reasoning is no cause to lose the answer, so its errors are dropped.
    let mut reasoning = Printer::new(io::stderr(), has_colour);
    let mut call_end = "";
    loop {
        if interrupted.load(Ordering::Relaxed) {
            stream.cancel();
        }
        let Poll::Ready(Some(event)) = stream.poll() else { continue };
        match event {
            StreamEvent::Reasoning(text) => drop(reasoning.write(&text)),
            StreamEvent::Text(text) | StreamEvent::ToolArguments { piece: text, .. } => {
                drop(reasoning.end_line());
                answer.write(&text)?;
            }
            StreamEvent::ToolCall { name, .. } => {
                drop(reasoning.end_line());
                answer.write(call_end)?;
                answer.end_line()?;
                answer.write(&format!("{{\"name\": {}, \"arguments\": ", json!(name)))?;
                call_end = "}";
            }
            StreamEvent::Finished(result) => {
                drop(reasoning.end_line());
                answer.write(call_end)?;
                answer.end_line()?;
                return Ok(*result?);
            }
            _ => {}
        }
    }
}

struct Printer<W> {
    writer: W,
    is_terminal: bool,
    is_dim: bool,
    is_mid_line: bool,
}

impl<W: Write + IsTerminal> Printer<W> {
    fn new(writer: W, wants_dim: bool) -> Self {
        let is_terminal = writer.is_terminal();
        Self { writer, is_terminal, is_dim: wants_dim && is_terminal, is_mid_line: false }
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.is_mid_line = !text.ends_with('\n');
        let text = if self.is_terminal { printable(text) } else { text.into() };
        if self.is_dim {
            write!(self.writer, "\x1b[2m{text}\x1b[0m")?
        } else {
            write!(self.writer, "{text}")?
        }
        self.writer.flush()
    }

    fn end_line(&mut self) -> io::Result<()> {
        if self.is_mid_line { self.write("\n") } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_become_visible() {
        assert_eq!(super::printable("a\x1b[2J\x07\u{9b}\x7f\r\n\tb"), "a␛[2J␇\u{fffd}\u{fffd}\n\tb");
    }
}
