//! The filters that a transform may call: jaq's, less those that reach outside the message, and
//! with metered versions of those that could run for long without a step.

use jaq_core::load::parse::Def;
use jaq_core::native::{self, Fun, bome, unary, v};
use jaq_core::{Error, RunPtr, ValR};
use jaq_json::{Num, Val};
use jaq_std::ValT as _;

use super::meter::{self, Metered};
use super::value::Value;
use super::{json, line_protocol, regex};

/// These read the environment or the time zone's file, write to the log, or stop the process. The
/// last two loop as often as their argument says.
const LEFT_OUT: &[&str] = &[
    "env",
    "localtime",
    "strflocaltime",
    "debug",
    "debug_empty",
    "stderr",
    "stderr_empty",
    "halt",
    "halt_error",
    "jn",
    "yn",
];

/// jaq defines these in jq. They are in most programs, and far faster in Rust.
const MADE_NATIVE: &[(&str, usize)] = &[("null", 0), ("true", 0), ("false", 0), ("split", 1)];

/// The last two definitions hide jaq's own filters, which do not check their formats.
const DEFINITIONS: &str = r#"
    def @csv: map(if isstring then "\"\(split("\"") | join("\"\""))\"" elif . == null then "" end) | join(",");
    def @lp: tostring | escape_line_protocol;
    def strftime($format): jaq_strftime($format | time_format);
    def strptime($format): jaq_strptime($format | time_format);
    def jaq_strftime(format): strftime(format);
    def jaq_strptime(format): strptime(format);
"#;

const MAX_TIME_FORMAT_BYTES: usize = 1 << 10;

pub(super) fn definitions() -> impl Iterator<Item = Def<&'static str>> {
    let own = jaq_core::load::parse(DEFINITIONS, |parser| parser.defs()).expect("they are valid");
    let is_kept = |def: &Def<&str>| {
        !LEFT_OUT.contains(&def.name) && !MADE_NATIVE.contains(&(def.name, def.args.len()))
    };
    jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs()).filter(is_kept).chain(own)
}

pub(super) fn functions() -> impl Iterator<Item = Fun<Metered>> {
    let own: [(_, _, RunPtr<Metered>); 17] = [
        ("null", v(0), |_| bome(Ok(Value::new(Val::Null)))),
        ("true", v(0), |_| bome(Ok(true.into()))),
        ("false", v(0), |_| bome(Ok(false.into()))),
        ("split", v(1), |cv| unary(cv, split)),
        ("length", v(0), |cv| bome(length(cv.1))),
        ("has", v(1), |cv| unary(cv, has)),
        ("contains", v(1), |cv| unary(cv, |a, b| Ok(contains(a.as_val(), b.as_val()).into()))),
        ("indices", v(1), |cv| unary(cv, |whole, part| indices(&whole, &part))),
        ("bsearch", v(1), |cv| unary(cv, search)),
        ("tojson", v(0), |cv| bome(Ok(cv.1.to_string().into()))),
        ("fromjson", v(0), |cv| bome(from_json(&cv.1))),
        ("matches", v(2), |cv| bome(regex::apply(cv, regex::Yield::Matches))),
        ("split_matches", v(2), |cv| bome(regex::apply(cv, regex::Yield::Both))),
        ("split_", v(2), |cv| bome(regex::apply(cv, regex::Yield::Gaps))),
        ("time_format", v(0), |cv| bome(check_time_format(cv.1))),
        ("line_protocol", v(0), |cv| bome(made_text(line_protocol::line(cv.1.as_val())))),
        ("escape_line_protocol", v(0), |cv| bome(made_text(line_protocol::name(cv.1.as_val())))),
    ];
    let replaced = own.each_ref().map(|(name, ..)| *name);
    let kept = jaq_core::funs::<Metered>().chain(jaq_std::funs());
    let kept = kept.filter(move |(name, ..)| !LEFT_OUT.contains(name) && !replaced.contains(name));
    let renamed = kept.map(|(name, arguments, function)| match name {
        "strftime" => ("jaq_strftime", arguments, function),
        "strptime" => ("jaq_strptime", arguments, function),
        _ => (name, arguments, function),
    });
    renamed.chain(own.into_iter().map(native::run::<Metered>))
}

fn made_text(outcome: Result<String, String>) -> ValR<Value> {
    outcome.map(Value::from).map_err(Error::str)
}

fn split(text: Value, separator: Value) -> ValR<Value> {
    match (text.is_utf8_str(), separator.is_utf8_str()) {
        (true, true) => text / separator,
        (true, false) => Err(Error::typ(separator, "a string")),
        (false, _) => Err(Error::typ(text, "a string")),
    }
}

fn length(value: Value) -> ValR<Value> {
    Ok(match value.as_val() {
        Val::Null => 0usize.into(),
        Val::Bool(_) => return Err(Error::str(format_args!("{value} has no length"))),
        Val::Num(_) if value < Value::from(0usize) => return -value,
        Val::Num(_) => value,
        Val::TStr(text) | Val::BStr(text) => {
            value.tick();
            String::from_utf8_lossy(text).chars().count().into()
        }
        Val::Arr(items) => items.len().into(),
        Val::Obj(map) => map.len().into(),
    })
}

fn has(whole: Value, key: Value) -> ValR<Value> {
    key.tick();
    Ok(Value::from(match (whole.as_val(), key.as_val()) {
        (Val::Null, _) => false,
        (Val::Obj(map), key) => map.contains_key(key),
        (Val::Arr(items), Val::Num(Num::Int(at))) => (0..items.len() as isize).contains(at),
        _ => return Err(Error::index(whole, key)),
    }))
}

fn contains(whole: &Val, part: &Val) -> bool {
    meter::tick(0);
    match (whole, part) {
        (Val::TStr(whole), Val::TStr(part)) => {
            meter::tick(whole.len() + part.len());
            String::from_utf8_lossy(whole).contains(&*String::from_utf8_lossy(part))
        }
        (Val::Arr(whole), Val::Arr(parts)) => {
            parts.iter().all(|part| whole.iter().any(|item| contains(item, part)))
        }
        (Val::Obj(whole), Val::Obj(parts)) => parts.iter().all(|(key, part)| {
            meter::tick(key.as_bytes().map_or(0, <[u8]>::len));
            whole.get(key).is_some_and(|value| contains(value, part))
        }),
        _ => whole == part,
    }
}

/// Where `part` occurs in `whole`: a string in a string, or an item or a run of them in an array.
pub(super) fn indices(whole: &Value, part: &Value) -> ValR<Value> {
    let at = |(index, is_found): (usize, bool)| {
        part.tick();
        is_found.then(|| Value::from(index))
    };
    Ok(match (whole.as_val(), part.as_val()) {
        (Val::TStr(text), Val::TStr(sought)) => {
            let starts = (0..text.len()).filter(|&byte| text[byte] & 0xc0 != 0x80);
            let found = starts.map(|start| !sought.is_empty() && text[start..].starts_with(sought));
            found.enumerate().filter_map(at).collect()
        }
        (Val::Arr(items), Val::Arr(run)) => {
            let found =
                (0..items.len()).map(|start| !run.is_empty() && items[start..].starts_with(run));
            found.enumerate().filter_map(at).collect()
        }
        (Val::Arr(items), sought) => {
            items.iter().map(|item| item == sought).enumerate().filter_map(at).collect()
        }
        (Val::Null, _) => whole.clone(),
        _ => return Err(Error::index(whole.clone(), part.clone())),
    })
}

fn search(sorted: Value, sought: Value) -> ValR<Value> {
    let Val::Arr(items) = sorted.as_val() else { return Err(Error::typ(sorted, "an array")) };
    sought.tick();
    let found = items.binary_search(sought.as_val());
    Ok(found.map_or_else(|before| -1 - before as isize, |at| at as isize).into())
}

fn from_json(text: &Value) -> ValR<Value> {
    json::parse(text.try_as_utf8_bytes()?)
        .map_err(|cause| Error::str(format_args!("{} {cause}", json::abridge(text.as_val(), 80))))
}

/// `%Q` looks a time zone up in the system's files, and a long format makes a far longer text.
fn check_time_format(format: Value) -> ValR<Value> {
    let bytes = format.try_as_utf8_bytes()?;
    let names_zone = bytes
        .split(|byte| *byte == b'%')
        .skip(1)
        .any(|directive| directive.iter().find(|byte| byte.is_ascii_alphabetic()) == Some(&b'Q'));
    if names_zone || bytes.len() > MAX_TIME_FORMAT_BYTES {
        return Err(Error::str("a time's format may not have %Q, or be longer than 1 KiB"));
    }
    Ok(format)
}
