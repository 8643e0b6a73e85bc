//! Names from users and servers. Each is checked before it becomes part of a path.

use std::{fmt, str::FromStr};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::Error;

pub const DEFAULT_REVISION: &str = "main";

/// A repository, or one file in it: `OWNER/REPO[@REVISION][/FILE]`, or `OWNER/REPO[@REVISION]:TYPE` for
/// the GGUF file of a weight type.
///
/// A slash in a revision is written `%2F`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub(crate) repo: String,
    pub(crate) revision: String,
    pub(crate) file: Option<String>,
    /// The weight type, in capitals.
    pub(crate) tag: Option<String>,
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).ok_or_else(|| Error::BadName(text.into()))
    }
}

fn parse(text: &str) -> Option<Source> {
    // Ollama's users write the hub's short host name first.
    let mut parts = text.strip_prefix("hf.co/").unwrap_or(text).splitn(3, '/');
    let (owner, name) = (parts.next()?, parts.next()?);
    let file = parts.next().filter(|file| !file.is_empty());
    let (name, tag) = name.split_once(':').map_or((name, None), |(name, tag)| (name, Some(tag)));
    let (name, revision) = name.split_once('@').unwrap_or((name, DEFAULT_REVISION));
    let revision = percent_decode_str(revision).decode_utf8().ok()?;
    (is_repo_part(owner)
        && is_repo_part(name)
        && is_relative_path(&revision)
        && file.is_none_or(is_relative_path)
        && tag.is_none_or(|tag| file.is_none() && is_repo_part(tag)))
    .then(|| Source {
        repo: format!("{owner}/{name}"),
        revision: revision.into(),
        file: file.map(String::from),
        tag: tag.map(str::to_ascii_uppercase).filter(|tag| tag != "LATEST"),
    })
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.repo)?;
        if self.revision != DEFAULT_REVISION {
            write!(formatter, "@{}", url_segment(&self.revision))?;
        }
        self.tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))?;
        self.file.iter().try_for_each(|file| write!(formatter, "/{file}"))
    }
}

/// The hub's own rule. `--` would be ambiguous in the cache, where it stands for the slash.
fn is_repo_part(part: &str) -> bool {
    (1..=96).contains(&part.len())
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !part.starts_with(['.', '-'])
        && !part.ends_with(['.', '-'])
        && !part.contains("--")
        && !part.contains("..")
}

/// Whether joining `path` to a folder stays inside it, on every system. Windows ignores a name's
/// trailing dots and spaces, and reads `\` and `:` as separators.
pub fn is_relative_path(path: &str) -> bool {
    !path.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && path.split('/').all(|part| !part.is_empty() && !part.ends_with(['.', ' ']))
}

pub fn is_commit(text: &str) -> bool {
    text.len() == 40 && is_hash(text)
}

/// Whether `text` is a SHA-1 or SHA-256 in lower-case hexadecimal.
pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn url_segment(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    utf8_percent_encode(text, RESERVED).to_string()
}
