//! A configuration file's text, and errors that point into it.

use std::path::{Path, PathBuf};
use std::{fmt, io};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigError {
    #[error("cannot read {}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{}:{line}: {}{cause}", path.display(), key_prefix(key))]
    Wrong { path: PathBuf, line: usize, key: String, cause: String },
}

fn key_prefix(key: &str) -> String {
    if key.is_empty() { String::new() } else { format!("{}: ", key.escape_debug()) }
}

pub(super) struct Source {
    path: PathBuf,
    text: String,
    line_ends: Vec<usize>,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self, ConfigError> {
        let text = broker_runtime::text::read(path)
            .map_err(|source| ConfigError::Unreadable { path: path.into(), source })?;
        Ok(Self::new(path.into(), text))
    }

    pub(super) fn new(path: PathBuf, text: String) -> Self {
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Self { path, text, line_ends }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    /// The folder that the file's relative paths start from.
    pub(super) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// The number, from 1, of the line that holds the byte at `offset`.
    pub(super) fn line_at(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|end| *end < offset) + 1
    }

    /// The number of the line on which `part`, a slice of the text, starts.
    pub(super) fn line_of(&self, part: &str) -> usize {
        self.line_at(part.as_ptr().addr().saturating_sub(self.text.as_ptr().addr()))
    }

    pub(super) fn line(&self, number: usize) -> &str {
        self.text.lines().nth(number.saturating_sub(1)).unwrap_or("")
    }

    /// Diagnoses a line pasted from a web page: a Markdown fence, or an unusual or invisible space
    /// outside strings and comments.
    pub(super) fn paste_fault(&self, line: usize) -> Option<String> {
        if self.line(line).trim_start().starts_with("```") {
            return Some("this line is a Markdown code fence; delete it".into());
        }
        let unquoted = self.line(line).split(['"', '\'']).step_by(2).flat_map(str::chars);
        unquoted.take_while(|character| *character != '#').find_map(|character| {
            let name = match character {
                '\u{a0}' | '\u{2007}' | '\u{202f}' => "a no-break space",
                '\u{200b}' | '\u{2060}' | '\u{feff}' => "a zero-width space",
                _ if character.is_whitespace() && !character.is_ascii() => "an unusual space",
                _ => return None,
            };
            Some(format!("this line has {name} (U+{:04X}); retype it", u32::from(character)))
        })
    }

    /// Names the usual causes of a syntax error in JSON, which `serde_json` reports only by place.
    pub(super) fn json_syntax_error(&self, error: &serde_json::Error) -> ConfigError {
        let (text, line) = (self.text(), error.line().max(1));
        let line_start: usize = text.split_inclusive('\n').take(line - 1).map(str::len).sum();
        let (before, rest) = text
            .split_at_checked(line_start + error.column().saturating_sub(1))
            .unwrap_or_default();
        let before = before.trim_end();
        let (line, cause) = if before.ends_with(',') && rest.starts_with(['}', ']']) {
            (self.line_at(before.len() - 1), "it allows no trailing comma".into())
        } else if ["//", "/*", "#"].iter().any(|mark| rest.starts_with(mark)) && !error.is_eof() {
            (line, "it allows no comments".into())
        } else if text.trim().is_empty() {
            (line, "the file is empty".into())
        } else {
            (line, self.paste_fault(line).unwrap_or_else(|| error.to_string()))
        };
        self.error(line, "", format!("not valid JSON: {cause}"))
    }

    /// `key` is empty when no key is to blame.
    pub(super) fn error(&self, line: usize, key: &str, cause: impl fmt::Display) -> ConfigError {
        let (path, key, cause) = (self.path.clone(), key.to_owned(), cause.to_string());
        ConfigError::Wrong { path, line, key, cause }
    }
}
