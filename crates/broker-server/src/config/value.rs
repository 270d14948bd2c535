//! The kinds of value in the TOML file: how each is read and checked, and how it is written.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use toml::de::DeValue;

use crate::listener::ListenError;

/// A value, or the cause of its refusal.
pub(super) type Checked<T> = Result<T, String>;

/// A value as the file has it.
pub(super) struct Value<'a> {
    pub(super) raw: &'a DeValue<'a>,
    /// Where relative paths start from.
    pub(super) folder: &'a Path,
}

impl Value<'_> {
    pub(super) fn text(&self) -> Checked<&str> {
        self.raw.as_str().ok_or_else(|| self.expected("a string in quotes"))
    }

    pub(super) fn boolean(&self) -> Checked<bool> {
        self.raw.as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub(super) fn endpoint<T: FromStr<Err = ListenError>>(&self) -> Checked<T> {
        self.text()?.parse().map_err(|error: ListenError| error.to_string())
    }

    pub(super) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Checked<T> {
        let text = self.text()?;
        let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        choice.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            format!("{text:?} is not one of {}", names.join(", "))
        })
    }

    pub(super) fn path(&self) -> Checked<PathBuf> {
        match self.text()? {
            "" => Err("the path is empty".into()),
            path if Path::new(path).starts_with("~") => {
                Err("only a shell expands ~; write the whole path".into())
            }
            path => Ok(self.folder.join(path)),
        }
    }

    /// Strings, each of which passes `check`.
    pub(super) fn list<T>(&self, check: fn(&str) -> Checked<T>) -> Checked<Vec<String>> {
        let items = self.raw.as_array().ok_or_else(|| self.expected("a list such as [\"a\"]"))?;
        let read = |raw| {
            let text = Value { raw, ..*self }.text()?.to_owned();
            check(&text).map(|_| text)
        };
        items.iter().map(|item| read(item.get_ref())).collect()
    }

    /// A table of strings.
    pub(super) fn pairs(&self) -> Checked<Vec<(String, String)>> {
        let kind = "a table such as { Name = \"value\" }";
        let table = self.raw.as_table().ok_or_else(|| self.expected(kind))?;
        let read = |name: &str, raw| Ok((name.into(), Value { raw, ..*self }.text()?.into()));
        table.iter().map(|(name, value)| read(name.get_ref(), value.get_ref())).collect()
    }

    /// A whole number from `least` to 65,535.
    pub(super) fn count(&self, least: u16) -> Checked<u16> {
        self.number(least.into()..=u16::MAX.into())
    }

    pub(super) fn number<T: TryFrom<u64>>(&self, range: RangeInclusive<u64>) -> Checked<T> {
        within(self.integer("a whole number without quotes")?, range, |number| number.to_string())
    }

    pub(super) fn size<T: TryFrom<u64>>(&self, range: RangeInclusive<u64>) -> Checked<T> {
        let kind = "a number of bytes or a size such as \"64MiB\"";
        let bytes = match self.raw.as_str() {
            Some(text) => {
                let size = text.trim().parse::<ByteSize>();
                Some(size.map_err(|_| format!("{text:?} is not {kind}"))?.as_u64())
            }
            None => self.integer(kind)?,
        };
        within(bytes, range, show_size)
    }

    pub(super) fn duration(&self, range: RangeInclusive<Duration>) -> Checked<Duration> {
        let kind = "a duration with its unit, such as \"30s\"";
        let text = self.raw.as_str().ok_or_else(|| self.expected(kind))?;
        let duration =
            humantime::parse_duration(text).map_err(|_| format!("{text:?} is not {kind}"))?;
        if !range.contains(&duration) {
            return Err(outside(range, show_duration));
        }
        Ok(duration)
    }

    /// `None` for `word`.
    pub(super) fn duration_or(
        &self,
        word: &str,
        range: RangeInclusive<Duration>,
    ) -> Checked<Option<Duration>> {
        match self.choice(&[(word, ())]) {
            Ok(()) => Ok(None),
            Err(_) => {
                self.duration(range).map(Some).map_err(|cause| format!("{cause}, or {word:?}"))
            }
        }
    }

    /// `None` for a number that no range holds.
    fn integer(&self, kind: &str) -> Checked<Option<u64>> {
        let integer = self.raw.as_integer().ok_or_else(|| self.expected(kind))?;
        Ok(u64::from_str_radix(integer.as_str(), integer.radix()).ok())
    }

    fn expected(&self, kind: &str) -> String {
        format!("expected {kind}, found {}", self.raw.type_str())
    }
}

fn within<T: TryFrom<u64>>(
    number: Option<u64>,
    range: RangeInclusive<u64>,
    show: fn(u64) -> String,
) -> Checked<T> {
    let number = number.filter(|number| range.contains(number));
    number.and_then(|number| number.try_into().ok()).ok_or_else(|| outside(range, show))
}

fn outside<T>(range: RangeInclusive<T>, show: fn(T) -> String) -> String {
    let (least, most) = range.into_inner();
    format!("must be from {} to {}", show(least), show(most))
}

/// Absolute, so that it means the same wherever it is saved.
pub(super) fn show_path(path: &Path) -> String {
    std::path::absolute(path).as_deref().unwrap_or(path).display().to_string()
}

/// An empty list is left out.
pub(super) fn show_list(list: &[String]) -> Option<toml::Value> {
    (!list.is_empty()).then(|| list.to_vec().into())
}

pub(super) fn show_size(bytes: u64) -> String {
    in_largest_unit(bytes.into(), "B", &[("KiB", 1024), ("MiB", 1024), ("GiB", 1024)])
}

pub(super) fn show_duration(duration: Duration) -> String {
    match duration.subsec_nanos() {
        0 => in_largest_unit(duration.as_secs().into(), "s", &[("m", 60), ("h", 60), ("d", 24)]),
        _ => in_largest_unit(duration.as_nanos(), "ns", &[("us", 1000), ("ms", 1000)]),
    }
}

/// Exact, unlike the libraries' own forms, which round sizes and count in months.
fn in_largest_unit<'a>(mut amount: u128, mut unit: &'a str, larger: &[(&'a str, u128)]) -> String {
    for &(next, factor) in larger {
        if amount == 0 || !amount.is_multiple_of(factor) {
            break;
        }
        (amount, unit) = (amount / factor, next);
    }
    format!("{amount}{unit}")
}

pub(super) fn show_choice<T: PartialEq>(choices: &[(&'static str, T)], chosen: T) -> &'static str {
    let choice = choices.iter().find(|(_, choice)| *choice == chosen);
    choice.expect("every choice has a name").0
}
