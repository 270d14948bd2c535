//! Reads the `dispatchers.json` of mmmq's later versions.
//!
//! Each entry becomes a dispatcher that behaves as it does there: it posts to `/mmmq/messages`, and
//! starts at the tail of a topic in which it has no checkpoint.

use std::net::Ipv6Addr;
use std::path::Path;

use broker_core::dispatch::Start;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::dispatch_keys::check_dispatcher;
use super::source::{ConfigError, Source};
use super::value::Checked;
use crate::Dispatcher;
use crate::http::POST_PATHS;

const ENTRY: &str = r#"{"consumerId": "orders", "host": "http://host:8081", "pattern": "order.*"}"#;
const HOST: &str = r#"write "host" as "http://HOST:PORT", with no path, query or user"#;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Entry {
    consumer_id: String,
    host: serde_json::Value,
    pattern: String,
}

/// A host as the first versions of the file have it. Later ones have a URL.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostParts {
    protocol: String,
    address: String,
    port: u16,
}

pub(crate) fn read_dispatchers(path: &Path) -> Result<Vec<Dispatcher>, ConfigError> {
    let source = Source::open(path)?;
    let entries: Vec<&RawValue> = serde_json::from_str(source.text()).map_err(|error| {
        let cause = if error.is_data() {
            format!("expected a list of entries, as in [{ENTRY}]")
        } else {
            let cause = source.odd_space(error.line()).unwrap_or_else(|| without_place(&error));
            format!("not valid JSON: {cause}")
        };
        source.error(error.line().max(1), "", cause)
    })?;
    let mut dispatchers = Vec::new();
    for entry in entries {
        let line = source.line_at(entry.get().as_ptr().addr() - source.text().as_ptr().addr());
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
    let origin = origin(host).ok_or_else(|| format!("{consumer_id:?}: {HOST}"))?;
    let mut dispatcher = Dispatcher::new(consumer_id, origin + POST_PATHS[1]);
    (dispatcher.patterns, dispatcher.start) = (vec![pattern], Start::Latest);
    check_dispatcher(&dispatcher, earlier, &[])?;
    Ok(dispatcher)
}

/// The scheme, host and port, unless `host` is anything more or else.
fn origin(host: serde_json::Value) -> Option<String> {
    let url = match host.as_str() {
        Some(url) => url.trim().trim_end_matches('/').into(),
        None => match serde_json::from_value(host).ok()? {
            HostParts { protocol, address, port } if address.parse::<Ipv6Addr>().is_ok() => {
                format!("{protocol}://[{address}]:{port}")
            }
            HostParts { protocol, address, port } => format!("{protocol}://{address}:{port}"),
        },
    };
    (!url.split_once("://")?.1.contains(['/', '?', '@'])).then_some(url)
}

/// The error's own line and column count from the start of the entry, not of the file.
fn without_place(error: &serde_json::Error) -> String {
    let place = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&place).into()
}
