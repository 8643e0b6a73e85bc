//! Short names for models, and suggestions for a name that is not known.

use redpoll_hub::Hub;

/// Each model comes from its publisher, or from llama.cpp's authors if the publisher has no open GGUF file.
pub const SHORT_NAMES: &[(&str, &str)] = &[
    ("gemma3:1b", "ggml-org/gemma-3-1b-it-GGUF:Q4_K_M"),
    ("lfm2:1.2b", "LiquidAI/LFM2-1.2B-GGUF:Q4_K_M"),
    ("qwen3:0.6b", "Qwen/Qwen3-0.6B-GGUF:Q8_0"),
    ("qwen3:1.7b", "Qwen/Qwen3-1.7B-GGUF:Q8_0"),
    ("qwen3:4b", "Qwen/Qwen3-4B-GGUF:Q4_K_M"),
    ("qwen3.5:0.8b", "Qwen/Qwen3.5-0.8B"),
    ("rwkv7:0.1b", "BlinkDL/rwkv7-g1/rwkv7-g1d-0.1b-20260129-ctx8192.pth"),
    ("rwkv7:0.4b", "BlinkDL/rwkv7-g1/rwkv7-g1d-0.4b-20260210-ctx8192.pth"),
    ("rwkv7:1.5b", "RWKV/RWKV7-G1l-1.5B-20261031"),
    ("rwkv7:2.9b", "RWKV/RWKV7-G1l-2.9B-20261031"),
    ("rwkv7:7.2b", "RWKV/RWKV7-G1l-7.2B-20261031"),
    ("smollm2:135m", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("smollm2:360m", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    ("smollm2:1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    ("smollm3:3b", "ggml-org/SmolLM3-3B-GGUF:Q4_K_M"),
];

/// The full name for a short one. Any other name is returned as it is.
pub fn expand(name: &str) -> &str {
    SHORT_NAMES.iter().find(|(short, _)| short.eq_ignore_ascii_case(name)).map_or(name, |(_, full)| full)
}

/// The end of a message, such as `; did you mean qwen3:0.6b?`, if any known name is near `typed`.
pub fn suggest(typed: &str, hub: &Hub) -> Option<String> {
    let stored =
        hub.stored().into_iter().filter(|model| model.is_whole).map(|model| model.source.to_string());
    let listed = SHORT_NAMES.iter().map(|&(short, full)| if typed.contains('/') { full } else { short });
    let near = nearest(typed, listed.map(String::from).chain(stored));
    (!near.is_empty()).then(|| format!("; did you mean {}?", near.join(" or ")))
}

/// Up to five names that `typed` is a slip for or a part of, nearest first.
fn nearest(typed: &str, known: impl Iterator<Item = String>) -> Vec<String> {
    let lowered = typed.to_lowercase();
    let family = |name: &str| name.split(':').next().unwrap_or_default().to_owned();
    let mut near = Vec::new();
    for name in known.filter(|name| name != typed) {
        let candidate = name.to_lowercase();
        let is_slip = strsim::osa_distance(&family(&lowered), &family(&candidate))
            <= family(&lowered).len().min(15) / 5;
        let is_part = lowered.len() >= 4 && candidate.contains(&lowered);
        if is_slip || is_part {
            near.push((strsim::osa_distance(&lowered, &candidate), name));
        }
    }
    near.sort();
    near.dedup();
    near.into_iter().take(5).map(|(_, name)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_stand_for_hub_names() {
        for (short, _) in SHORT_NAMES {
            assert!(expand(&short.to_uppercase()).parse::<redpoll_hub::Source>().is_ok(), "{short}");
        }
    }

    #[test]
    fn slips_and_parts_get_suggestions() {
        let near = |typed| {
            nearest(typed, ["qwen3:0.6b", "qwen3:4b", "Owner/Model-1B"].map(String::from).into_iter())
        };
        assert_eq!(near("qwen3:0.5b"), ["qwen3:0.6b", "qwen3:4b"]);
        assert_eq!(near("qwne3:4b"), ["qwen3:4b", "qwen3:0.6b"]);
        assert_eq!(near("owner/modle-1b"), ["Owner/Model-1B"]);
        assert_eq!(near("model-1b"), ["Owner/Model-1B"]);
        assert!(near("missing").is_empty());
    }
}
