//! The formats of the TOML file's values: how each is read and checked, and how `check` prints it.
//!
//! An error about a value's type names the type alone, because the value may be a secret.

use std::marker::PhantomData;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use toml::Value;

pub(super) type Checked<T> = Result<T, String>;

/// One way of writing a setting in the file.
pub(super) trait Format {
    type Setting;

    fn read(value: &Value) -> Checked<Self::Setting>;

    /// `None` leaves the key out.
    fn show(setting: &Self::Setting) -> Option<Value>;

    /// Makes a relative path start from the file's folder.
    fn resolve(setting: Self::Setting, _folder: &Path) -> Self::Setting {
        setting
    }
}

/// A setting that serde has read in the format `F`.
pub(super) struct Parsed<F: Format>(pub(super) F::Setting);

impl<'de, F: Format> Deserialize<'de> for Parsed<F> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Only an overflowing number fails here, and serde's error would quote it.
        let value = Value::deserialize(deserializer).unwrap_or(Value::Integer(i64::MAX));
        F::read(&value).map(Self).map_err(D::Error::custom)
    }
}

impl Format for bool {
    type Setting = Self;

    fn read(value: &Value) -> Checked<Self> {
        value.as_bool().ok_or_else(|| expected("true or false", value))
    }

    fn show(setting: &Self) -> Option<Value> {
        Some((*setting).into())
    }
}

impl Format for PathBuf {
    type Setting = Self;

    fn read(value: &Value) -> Checked<Self> {
        match text(value)? {
            "" => Err("the path is empty".into()),
            path if Path::new(path).starts_with("~") => {
                Err("only a shell expands ~; write the whole path".into())
            }
            path => Ok(path.into()),
        }
    }

    /// Prints an absolute path, which means the same wherever the output is saved.
    fn show(path: &Self) -> Option<Value> {
        Some(path::absolute(path).as_ref().unwrap_or(path).display().to_string().into())
    }

    fn resolve(path: Self, folder: &Path) -> Self {
        folder.join(path)
    }
}

impl<F: Format> Format for Option<F> {
    type Setting = Option<F::Setting>;

    fn read(value: &Value) -> Checked<Self::Setting> {
        F::read(value).map(Some)
    }

    fn show(setting: &Self::Setting) -> Option<Value> {
        F::show(setting.as_ref()?)
    }

    fn resolve(setting: Self::Setting, folder: &Path) -> Self::Setting {
        setting.map(|setting| F::resolve(setting, folder))
    }
}

impl<F: Format> Format for Vec<F> {
    type Setting = Vec<F::Setting>;

    fn read(value: &Value) -> Checked<Self::Setting> {
        let items = value.as_array().ok_or_else(|| expected("a list such as [\"a\"]", value))?;
        items.iter().map(F::read).collect()
    }

    fn show(items: &Self::Setting) -> Option<Value> {
        items.iter().map(F::show).collect::<Option<_>>().map(Value::Array)
    }
}

/// As `F`, but not printed while it is false or empty.
pub(super) struct IfSet<F>(PhantomData<F>);

impl<F: Format<Setting: Default + PartialEq>> Format for IfSet<F> {
    type Setting = F::Setting;

    fn read(value: &Value) -> Checked<F::Setting> {
        F::read(value)
    }

    fn show(setting: &F::Setting) -> Option<Value> {
        F::show(setting).filter(|_| *setting != Default::default())
    }
}

pub(super) struct Count<T, const MIN: u64, const MAX: u64>(PhantomData<T>);

impl<T: Serialize + DeserializeOwned, const MIN: u64, const MAX: u64> Format
    for Count<T, MIN, MAX>
{
    type Setting = T;

    fn read(value: &Value) -> Checked<T> {
        let kind = "a whole number without quotes";
        let number = value.as_integer().ok_or_else(|| expected(kind, value))?;
        let is_in_range = u64::try_from(number).is_ok_and(|number| (MIN..=MAX).contains(&number));
        let setting = T::deserialize(value.clone()).ok().filter(|_| is_in_range);
        setting.ok_or_else(|| format!("must be from {MIN} to {MAX}"))
    }

    fn show(setting: &T) -> Option<Value> {
        Value::try_from(setting).ok()
    }
}

/// From `MIN` to `MAX` bytes, written as a number or with a unit, and kept in a `T`.
pub(super) struct Size<T, const MIN: u64, const MAX: u64>(PhantomData<T>);

impl<T: Serialize + DeserializeOwned, const MIN: u64, const MAX: u64> Format for Size<T, MIN, MAX> {
    type Setting = T;

    fn read(value: &Value) -> Checked<T> {
        let kind = "a number of bytes or a size such as \"64MiB\"";
        let bytes = match value {
            Value::Integer(bytes) => *bytes,
            Value::String(text) => match text.trim().parse::<ByteSize>() {
                Ok(size) => size.as_u64().try_into().unwrap_or(i64::MAX),
                Err(_) => return Err(format!("{text:?} is not {kind}")),
            },
            _ => return Err(expected(kind, value)),
        };
        Count::<T, MIN, MAX>::read(&bytes.into())
            .map_err(|_| format!("must be from {} to {}", show_size(MIN), show_size(MAX)))
    }

    fn show(setting: &T) -> Option<Value> {
        Some(show_size(Value::try_from(setting).ok()?.try_into().ok()?).into())
    }
}

/// A duration with its unit, from `MIN_MS` to `MAX_MS` milliseconds.
pub(super) struct Time<const MIN_MS: u64, const MAX_MS: u64>;

impl<const MIN_MS: u64, const MAX_MS: u64> Format for Time<MIN_MS, MAX_MS> {
    type Setting = Duration;

    fn read(value: &Value) -> Checked<Duration> {
        let kind = "a duration with its unit, such as \"30s\"";
        let text = value.as_str().ok_or_else(|| expected(kind, value))?;
        let [min, max] = [MIN_MS, MAX_MS].map(Duration::from_millis);
        match humantime::parse_duration(text) {
            Ok(duration) if (min..=max).contains(&duration) => Ok(duration),
            Ok(_) => Err(format!("must be from {} to {}", show_duration(min), show_duration(max))),
            Err(_) => Err(format!("{text:?} is not {kind}")),
        }
    }

    fn show(duration: &Duration) -> Option<Value> {
        Some(show_duration(*duration).into())
    }
}

pub(super) fn text(value: &Value) -> Checked<&str> {
    value.as_str().ok_or_else(|| expected("a string in quotes", value))
}

pub(super) fn expected(kind: &str, found: &Value) -> String {
    format!("expected {kind}, found {}", found.type_str())
}

fn show_size(bytes: u64) -> String {
    in_largest_unit(bytes.into(), "B", &[("KiB", 1024), ("MiB", 1024), ("GiB", 1024)])
}

pub(super) fn show_duration(duration: Duration) -> String {
    match duration.subsec_nanos() {
        0 => in_largest_unit(duration.as_secs().into(), "s", &[("m", 60), ("h", 60), ("d", 24)]),
        _ => in_largest_unit(duration.as_nanos(), "ns", &[("us", 1000), ("ms", 1000)]),
    }
}

/// Prints an amount exactly. `bytesize` would round it, and `humantime` would count in months.
fn in_largest_unit<'a>(mut amount: u128, mut unit: &'a str, larger: &[(&'a str, u128)]) -> String {
    for &(next, factor) in larger {
        if amount == 0 || !amount.is_multiple_of(factor) {
            break;
        }
        (amount, unit) = (amount / factor, next);
    }
    format!("{amount}{unit}")
}
