//! The search behind jq's `test`, `match`, `capture`, `scan`, `split` and `sub`.
//!
//! One search cannot be interrupted, and may take as long as the text's length times the compiled
//! expression's. So the longer the text, the smaller the expression must be.

use std::cell::RefCell;
use std::rc::Rc;

use jaq_core::{Cv, Error, ValR, ValT};
use jaq_std::ValT as _;
use regex_lite::{Captures, Regex, RegexBuilder};

use super::meter::{self, Metered};
use super::value::Value;

/// The most that a text's size times a compiled expression's may be, both in bytes.
const MAX_WORK: u64 = 1 << 32;
const MAX_COMPILED_BYTES: u64 = 256 << 10;
const MAX_PATTERN_BYTES: usize = 4 << 10;
/// A search keeps the bounds of every group for every state.
const MAX_GROUPS: usize = 64;
const CACHED_EXPRESSIONS: usize = 8;

/// The pattern, its flags, and the size that it had to fit.
type Key = (String, String, usize);

thread_local! {
    static COMPILED: RefCell<Vec<(Key, Rc<Regex>)>> = const { RefCell::new(Vec::new()) };
}

/// What a search gives: an array of groups for each match, the texts between matches, or both.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Yield {
    Matches,
    Gaps,
    Both,
}

pub(super) fn apply((mut context, input): Cv<'_, Metered>, wanted: Yield) -> ValR<Value> {
    let (flags, pattern) = (context.pop_var(), context.pop_var());
    let (flags, text) = (as_str(&flags)?, as_str(&input)?);
    let regex = compile(as_str(&pattern)?, flags, text.len()).map_err(Error::str)?;
    let is_slow = text.len() > 1 << 10;
    let look = || is_slow.then(meter::look);
    look();
    let found = regex.captures_iter(text).inspect(|_| _ = look());
    let found = found.filter(|groups| !(flags.contains('n') && groups[0].is_empty()));
    let (mut parts, mut end, mut end_chars) = (Vec::new(), 0, 0);
    for groups in found.take(if flags.contains('g') { usize::MAX } else { 1 }) {
        let whole = groups.get(0).expect("a match has itself as a group");
        let gap = &text[end..whole.start()];
        let start_chars = end_chars + gap.chars().count();
        parts.extend((wanted != Yield::Matches).then(|| Value::text(gap.as_bytes())));
        if wanted != Yield::Gaps {
            parts.push(describe(&regex, &groups, text, start_chars)?);
        }
        (end, end_chars) = (whole.end(), start_chars + whole.as_str().chars().count());
    }
    look();
    parts.extend((wanted != Yield::Matches).then(|| Value::text(&text.as_bytes()[end..])));
    Ok(parts.into_iter().collect())
}

/// The groups that took part in a match, which begins `start_chars` into `text`.
fn describe(regex: &Regex, groups: &Captures<'_>, text: &str, start_chars: usize) -> ValR<Value> {
    let start = groups.get(0).map_or(0, |whole| whole.start());
    let named = groups.iter().zip(regex.capture_names());
    let objects = named.filter_map(|(group, name)| {
        let group = group?;
        let fields = [
            ("offset", Value::from(start_chars + text[start..group.start()].chars().count())),
            ("length", Value::from(group.as_str().chars().count())),
            ("string", Value::text(group.as_str().as_bytes())),
        ];
        let name = name.map(|name| ("name", Value::text(name.as_bytes())));
        let fields = fields.into_iter().chain(name);
        Some(Value::from_map(fields.map(|(key, value)| (Value::text(key.as_bytes()), value))))
    });
    objects.collect()
}

fn as_str(value: &Value) -> Result<&str, Error<Value>> {
    str::from_utf8(value.try_as_utf8_bytes()?).map_err(Error::str)
}

fn compile(pattern: &str, flags: &str, text_bytes: usize) -> Result<Rc<Regex>, String> {
    if let Some(flag) = flags.chars().find(|flag| !"gnimslxp".contains(*flag)) {
        return Err(format!("{flag:?} is not a flag of regular expressions"));
    } else if pattern.len() + flags.len() > MAX_PATTERN_BYTES {
        return Err("the regular expression is longer than 4 KiB".into());
    }
    let max_bytes = (MAX_WORK / (text_bytes as u64).next_power_of_two()).min(MAX_COMPILED_BYTES);
    let key = (pattern.to_owned(), flags.to_owned(), max_bytes as usize);
    COMPILED.with_borrow_mut(|compiled| {
        if let Some((_, regex)) = compiled.iter().find(|(known, _)| *known == key) {
            return Ok(regex.clone());
        }
        let regex = RegexBuilder::new(pattern)
            .case_insensitive(flags.contains('i'))
            .multi_line(flags.contains(['m', 'p']))
            .dot_matches_new_line(flags.contains(['s', 'p']))
            .swap_greed(flags.contains('l'))
            .ignore_whitespace(flags.contains('x'))
            .size_limit(key.2)
            .build()
            .map_err(|cause| {
                format!("cannot use the regular expression on {text_bytes} bytes: {cause}")
            })?;
        if regex.captures_len() > MAX_GROUPS {
            return Err(format!("the regular expression has more than {MAX_GROUPS} groups"));
        }
        let regex = Rc::new(regex);
        compiled.truncate(CACHED_EXPRESSIONS - 1);
        compiled.insert(0, (key, regex.clone()));
        Ok(regex)
    })
}
