//! Text from files and pipes, however it was saved.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail};

/// The bytes of a file, or of stdin for `-`, without a byte-order mark. UTF-16 becomes UTF-8.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if path == "-" {
        io::stdin().read_to_end(&mut bytes).context("cannot read stdin")?;
    } else {
        bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    match &bytes[..] {
        [0xef, 0xbb, 0xbf, rest @ ..] => Ok(rest.into()),
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        _ => Ok(bytes),
    }
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Vec<u8>> {
    let (units, rest) = bytes.as_chunks();
    match String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>()) {
        Ok(text) if rest.is_empty() => Ok(text.into()),
        _ => bail!("the input starts as UTF-16, but is damaged"),
    }
}

/// The lines of a file, numbered from 1, without their ends: LF or CRLF, or CR in a file with no LF.
pub fn lines(file: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let end = if file.contains(&b'\n') { b'\n' } else { b'\r' };
    let lines = file.split_inclusive(move |&byte| byte == end).map(|line| {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        // Files that were joined each bring their own mark.
        line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)
    });
    (1..).zip(lines)
}

pub fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes)
        .map_err(|error| anyhow!("the text is not UTF-8 at byte {}", error.valid_up_to() + 1))
}

pub fn stdin_text() -> Result<String> {
    Ok(text(&read("-".as_ref())?)?.into())
}
