//! Reads the `dispatchers.json` of mmmq's later versions.
//!
//! Each entry becomes a dispatcher that behaves as it does there: it posts to `/mmmq/messages`, and
//! starts at the tail of a topic in which it has no checkpoint.

use std::net::Ipv6Addr;
use std::path::Path;

use broker_connectors::dispatcher::Dispatcher;
use broker_core::dispatch::Start;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::checks::check_dispatcher;
use super::format::Checked;
use super::source::{ConfigError, Source};

const ENTRY: &str = r#"{"consumerId": "orders", "host": "http://host:8081", "pattern": "order.*"}"#;
const HOST: &str = r#"write "host" as "http://HOST:PORT", with no path, query or user"#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Entry {
    consumer_id: String,
    host: Value,
    pattern: String,
}

/// The `host` object of early versions of the file. Later ones have a URL.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostParts {
    protocol: String,
    address: String,
    /// mmmq also takes the number in quotes.
    port: Value,
}

pub(crate) fn read_dispatchers(path: &Path) -> Result<Vec<Dispatcher>, ConfigError> {
    let source = Source::open(path)?;
    let entries: Vec<&RawValue> = serde_json::from_str(source.text()).map_err(|error| {
        if !error.is_data() {
            return source.json_syntax_error(&error);
        }
        let cause = format!("expected a list of entries, as in [{ENTRY}]");
        source.error(error.line().max(1), "", cause)
    })?;
    let mut dispatchers = Vec::new();
    for entry in entries {
        let line = source.line_of(entry.get());
        let dispatcher = read_entry(entry.get(), &dispatchers);
        dispatchers.push(dispatcher.map_err(|cause| source.error(line, "", cause))?);
    }
    Ok(dispatchers)
}

fn read_entry(json: &str, earlier: &[Dispatcher]) -> Checked<Dispatcher> {
    // Left alone, serde would also read a struct from an array.
    if !json.starts_with('{') {
        return Err(format!("expected an entry such as {ENTRY}"));
    }
    let Entry { consumer_id, host, pattern } = serde_json::from_str(json)
        .map_err(|error| format!("{}; an entry looks like {ENTRY}", without_place(&error)))?;
    let origin = origin(host).map_err(|cause| format!("{consumer_id:?}: {cause}"))?;
    let mut dispatcher = Dispatcher::new(consumer_id, origin + "/mmmq/messages");
    (dispatcher.patterns, dispatcher.start) = (vec![pattern], Start::Latest);
    check_dispatcher(&dispatcher, earlier, &[])?;
    Ok(dispatcher)
}

/// The scheme, host and port, and nothing more.
fn origin(host: Value) -> Checked<String> {
    let url = match host {
        Value::String(url) => url.trim().trim_end_matches('/').into(),
        Value::Object(_) => {
            let HostParts { protocol, address, port } =
                serde_json::from_value(host).map_err(|error| format!("in \"host\": {error}"))?;
            let port = port.as_str().map_or_else(|| port.to_string(), Into::into);
            if address.parse::<Ipv6Addr>().is_ok() {
                format!("{protocol}://[{address}]:{port}")
            } else {
                format!("{protocol}://{address}:{port}")
            }
        }
        _ => return Err(HOST.into()),
    };
    let is_bare = url.split_once("://").is_some_and(|(_, rest)| !rest.contains(['/', '?', '@']));
    if is_bare { Ok(url) } else { Err(HOST.into()) }
}

/// The error's text without its line and column, which count from the entry, not the file.
fn without_place(error: &serde_json::Error) -> String {
    let place = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&place).into()
}
