//! What each `tokenizer.ggml.pre` name stands for. The patterns are those of the models' own tokenizers.

use crate::{
    error::Parsed,
    tokenizer::words::{GPT2_WORDS, ONE_DIGIT},
};

pub struct Recipe {
    /// The first is the one written.
    pub names: &'static [&'static str],
    /// They cut the text into words, in turn.
    pub patterns: &'static [&'static str],
    pub nfc: bool,
    /// A word that is a token is taken whole.
    pub ignore_merges: bool,
    /// Files from before `add_bos_token` was written rely on this.
    pub adds_bos: bool,
}

const LLAMA3_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Llama 3's, with one digit at a time.
const QWEN2_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Qwen2's, with combining marks as letters.
const QWEN35_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// A word also ends where a capital follows a small letter.
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Tekken's, with English endings and up to three digits.
const GPT4O_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_IDEOGRAPHS: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
/// Most of the letters that have case.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}",
    r"\u{295}-\u{2af}\u{370}-\u{373}\u{376}-\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}",
    r"\u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\u{10c5}",
    r"\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}",
    r"\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\u{1f20}-\u{1f45}",
    r"\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\u{1f80}-\u{1fb4}",
    r"\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}",
    r"\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}-\u{2113}\u{2115}",
    r"\u{2119}-\u{211d}\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\u{2139}",
    r"\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}-\u{2184}\u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}",
    r"\u{2ceb}-\u{2cee}\u{2cf2}-\u{2cf3}\u{a640}-\u{a66d}\u{a680}-\u{a69b}\u{a722}-\u{a76f}",
    r"\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}\u{fb13}-\u{fb17}",
    r"\u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}",
    r"\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}]+",
);
const DEEPSEEK_SIGNS: &str =
    "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+";
const BLOOM_WORDS: &str = " ?[^(\\s|.,!?…。，、।۔،)]+";
const THREE_DIGITS: &str = "[0-9][0-9][0-9]";

const fn recipe(names: &'static [&'static str], patterns: &'static [&'static str]) -> Recipe {
    Recipe { names, patterns, nfc: false, ignore_merges: false, adds_bos: false }
}

const RECIPES: &[Recipe] = &[
    recipe(
        &[
            "gpt-2",
            "phi-2",
            "gigachat",
            "a.x-4.0",
            "mellum",
            "exaone4",
            "jais",
            "trillion",
            "granite-docling",
        ],
        &[GPT2_WORDS],
    ),
    Recipe { nfc: true, ..recipe(&["olmo", "mpt"], &[GPT2_WORDS]) },
    recipe(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
        &[ONE_DIGIT, GPT2_WORDS],
    ),
    Recipe {
        ignore_merges: true,
        adds_bos: true,
        ..recipe(
            &["llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "falcon-h1", "midm-2.0"],
            &[LLAMA3_WORDS],
        )
    },
    recipe(&["smaug-bpe", "dbrx", "chatglm-bpe"], &[LLAMA3_WORDS]),
    Recipe { nfc: true, ..recipe(&["qwen2", "deepseek-r1-qwen"], &[QWEN2_WORDS]) },
    recipe(&["stablelm2", "megrez", "kormo", "hunyuan", "solar-open"], &[QWEN2_WORDS]),
    recipe(&["qwen35"], &[QWEN35_WORDS]),
    Recipe { ignore_merges: true, adds_bos: true, ..recipe(&["tekken", "pixtral"], &[TEKKEN_WORDS]) },
    recipe(&["gpt-4o", "llama4", "kanana2"], &[GPT4O_WORDS]),
    recipe(
        &["deepseek-llm"],
        &["[\r\n]", DEEPSEEK_LETTERS, DEEPSEEK_SIGNS, r"\s+$", DEEPSEEK_IDEOGRAPHS, r"\p{N}+"],
    ),
    recipe(&["deepseek-coder"], &["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_IDEOGRAPHS, ONE_DIGIT]),
    recipe(&["falcon"], &[r"[\p{P}\$\+<=>\^~\|`]+", GPT2_WORDS, THREE_DIGITS]),
    recipe(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM_WORDS]),
    recipe(&["viking"], &[BLOOM_WORDS, ONE_DIGIT]),
    recipe(&["default"], &[r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, r"\p{N}+", THREE_DIGITS]),
];

impl Recipe {
    pub fn named(name: &str) -> Parsed<&'static Self> {
        RECIPES.iter().find(|recipe| recipe.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = RECIPES.iter().map(|recipe| recipe.names[0]).collect();
            format!(
                "the pre-tokenizer `{name}` is not supported ({} and their other names are); \
                 pass the model's tokenizer.json as --tokenizer",
                known.join(", ")
            )
        })
    }

    /// The recipe that cuts and merges so. NFC has a key of its own, and only decides between equals.
    pub fn describing(patterns: &[&str], ignore_merges: bool, nfc: bool) -> Parsed<&'static Self> {
        let cut_alike = RECIPES.iter().filter(|recipe| recipe.patterns == patterns);
        let merge_alike = cut_alike.filter(|recipe| recipe.ignore_merges == ignore_merges);
        let nearest = merge_alike.min_by_key(|recipe| recipe.nfc != nfc);
        nearest.ok_or_else(|| format!("no supported pre-tokenizer splits text by {patterns:?}"))
    }
}
