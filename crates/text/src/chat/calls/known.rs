//! The syntaxes that cannot be learnt from a template, because it writes no calls.

use super::{CallSyntax, Frame, Mark, Pairs};

const NAME: &str = r#"{"name": ""#;

impl CallSyntax {
    /// For a template with no tools. A model that was not trained on one form drifts between those that
    /// it has seen, so all the usual ones are taken. `usual` is the one that histories show.
    pub(in crate::chat) fn plain(usual: Frame) -> Self {
        let wrappers =
            [("```json\n", "\n```"), ("```\n", "\n```"), ("<tool_call>\n", "\n</tool_call>"), ("", "")];
        let mut frames: Vec<_> = (wrappers.into_iter())
            .flat_map(|(opener, closer)| {
                [Frame::around_each(opener, closer), Frame::around_list(opener, closer)]
            })
            .filter(|frame| frame.opener != usual.opener)
            .collect();
        frames.insert(0, usual);
        Self::json(frames)
    }

    /// RWKV's is a fenced block of JSON.
    pub(in crate::chat) fn fenced() -> Self {
        Self::plain(Frame::around_each("```json\n", "\n```").with_sign(r#"```json{"name""#))
    }

    /// Any other model's is a bare object.
    pub(in crate::chat) fn generic() -> Self {
        Self::plain(Frame::around_each("", ""))
    }

    /// The syntax that a prompt with tools asks for, or that its way to list them implies.
    pub(in crate::chat) fn implied_by(prompt: &str) -> Option<Self> {
        if prompt.contains("<tool_call>") && prompt.contains(r#""arguments""#) {
            // SmolLM3.
            let frame = Frame::around_each("<tool_call>\n", "\n</tool_call>");
            Some(Self::json(vec![frame.with_sign("<tool_call>")]))
        } else if prompt.contains("<|tool_call|>") {
            // Granite 3.
            Some(Self::json(vec![Frame::around_list("<|tool_call|>", "").with_sign("<|tool_call|>")]))
        } else {
            prompt.contains("List of tools: ").then(Self::lfm2)
        }
    }

    fn json(frames: Vec<Frame>) -> Self {
        let after_name = Mark::new(r#"", "arguments": "#).or_with("arguments", "parameters");
        Self { frames, after_name, pairs: None }
    }

    fn lfm2() -> Self {
        let frame = Frame {
            opener: Mark::new("<|tool_call_start|>["),
            between: Some(Mark::new("), ")),
            closer: Mark::new(")]<|tool_call_end|>"),
            sign: Some("<|tool_call_start|>".into()),
        };
        let pairs = Pairs {
            before_key: Mark::new(""),
            before_value: Mark::new("="),
            after_value: Mark::new(""),
            separator: Mark::new(", "),
            text: None,
        };
        Self { frames: vec![frame], after_name: Mark::new("("), pairs: Some(pairs) }
    }
}

impl Frame {
    /// Each call is a JSON object between `opener` and `closer`.
    fn around_each(opener: &str, closer: &str) -> Self {
        Self {
            opener: Mark::new(&format!("{opener}{NAME}")),
            between: Some(Mark::new(&format!("}}{closer}\n{opener}{NAME}"))),
            closer: Mark::new(&format!("}}{closer}")),
            sign: None,
        }
    }

    /// The calls are one JSON list between `opener` and `closer`.
    fn around_list(opener: &str, closer: &str) -> Self {
        Self {
            opener: Mark::new(&format!("{opener}[{NAME}")),
            between: Some(Mark::new(&format!("}}, {NAME}"))),
            closer: Mark::new(&format!("}}]{closer}")),
            sign: None,
        }
    }

    fn with_sign(self, sign: &str) -> Self {
        Self { sign: Some(sign.into()), ..self }
    }
}
