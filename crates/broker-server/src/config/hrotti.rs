//! Reads Hrotti's JSON file the way Go's decoder does: keys match in any letter case, `null`
//! changes nothing, and a repeated key is applied again. What Hrotti ignores gets a warning.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::num::NonZeroUsize;

use broker_runtime::auth::{self, ListedUser};
use broker_runtime::listener::ListenUrl;
use serde::Deserialize;
use serde::de::{self, MapAccess};
use serde_json::value::RawValue;
use toml::de::DeTable;
use tracing::Level;

use super::source::{ConfigError, Source};
use super::{Config, Listener};
use crate::logging::{Target, Targets};

const DEFAULT_QUEUE_DEPTH: Option<NonZeroUsize> = NonZeroUsize::new(100);
const DEFAULT_TARGETS: Targets = Targets {
    error: Target::Stderr,
    info: Target::Stdout,
    debug: Target::Discard,
    protocol: Target::Discard,
};

pub(super) fn read(config: &mut Config, source: &Source) -> Result<(), ConfigError> {
    config.listeners.clear();
    config.http = None;
    config.mqtt.max_queue_depth = DEFAULT_QUEUE_DEPTH;
    config.mqtt.announces_assigned_ids = true;
    config.log.targets = DEFAULT_TARGETS;

    for member in Member::root(source)?.members()? {
        match member.key().as_str() {
            "maxqueuedepth" => read_queue_depth(config, &member)?,
            "listeners" => read_listeners(config, &member)?,
            "logging" => read_logging(config, &member)?,
            "auth" => read_auth(config, &member)?,
            _ => member.ignore(config, "unknown key, ignored"),
        }
    }

    config.log.level = match config.log.targets {
        Targets { protocol: Target::Discard, debug: Target::Discard, .. } => Level::INFO,
        Targets { protocol: Target::Discard, .. } => Level::DEBUG,
        _ => Level::TRACE,
    };
    Ok(())
}

fn read_queue_depth(config: &mut Config, member: &Member<'_>) -> Result<(), ConfigError> {
    let depth: u32 = member.parse(&format!("a whole number from 1 to {}", u32::MAX))?;
    // Go cannot tell 0 from a key that was left out.
    if depth == 0 {
        member.ignore(config, "0 means the default");
    }
    config.mqtt.max_queue_depth = NonZeroUsize::new(depth as usize).or(DEFAULT_QUEUE_DEPTH);
    Ok(())
}

fn read_listeners(config: &mut Config, listeners: &Member<'_>) -> Result<(), ConfigError> {
    for listener in listeners.members()? {
        let mut url = None;
        for member in listener.members()? {
            if member.key() == "url" {
                let text: String = member.parse("a URL in quotes")?;
                let parsed: ListenUrl = text.parse().map_err(|cause| member.error(cause))?;
                Listener::from(parsed.clone()).tls_files().map_err(|cause| member.error(cause))?;
                url = Some(parsed.into_dual_stack());
            } else {
                member.ignore(config, "unknown key, ignored");
            }
        }
        let url = url.ok_or_else(|| listener.error("this listener has no \"url\""))?;
        let name = Some(listener.name.clone());
        if let Some(earlier) = config.listeners.iter_mut().find(|other| other.name == name) {
            earlier.url = url;
            listener.ignore(config, "this replaces an earlier listener of the same name");
        } else {
            config.listeners.push(Listener { name, ..url.into() });
        }
    }
    Ok(())
}

fn read_logging(config: &mut Config, logging: &Member<'_>) -> Result<(), ConfigError> {
    for member in logging.members()? {
        let targets = &mut config.log.targets;
        let (target, default) = match member.key().as_str() {
            "error" => (&mut targets.error, DEFAULT_TARGETS.error),
            "info" => (&mut targets.info, DEFAULT_TARGETS.info),
            "debug" => (&mut targets.debug, DEFAULT_TARGETS.debug),
            "protocol" => (&mut targets.protocol, DEFAULT_TARGETS.protocol),
            _ => {
                member.ignore(config, "unknown key, ignored");
                continue;
            }
        };
        match member.parse::<String>("a string").as_deref() {
            Ok("stdout") => *target = Target::Stdout,
            Ok("stderr") => *target = Target::Stderr,
            Ok("discard") => *target = Target::Discard,
            _ => {
                *target = default;
                member.ignore(config, "not stdout, stderr or discard, so the default applies");
            }
        }
    }
    Ok(())
}

/// A section with neither anonymous access nor users lets nobody in, as in MqttBrokerCore.
fn read_auth(config: &mut Config, auth: &Member<'_>) -> Result<(), ConfigError> {
    let (mut is_open, mut users) = (false, config.auth.listed.take().unwrap_or_default());
    for member in auth.members()? {
        match member.key().as_str() {
            "allowanonymous" => is_open = member.parse("true or false")?,
            "allowed" => users = read_users(config, &member)?,
            _ => return Err(member.error("unknown key, which may be meant to shut somebody out")),
        }
    }
    if is_open && !users.is_empty() {
        return Err(auth.error("allowAnonymous cannot be combined with allowed users"));
    }
    if !is_open && users.is_empty() {
        auth.ignore(config, "this allows nobody to connect");
    }
    config.auth.allow_anonymous = is_open.then_some(true);
    config.auth.listed = (!is_open).then_some(users);
    Ok(())
}

fn read_users(config: &mut Config, allowed: &Member<'_>) -> Result<Vec<ListedUser>, ConfigError> {
    let (mut users, mut names) = (Vec::new(), HashSet::new());
    for (index, value) in allowed.parse::<Vec<_>>("a list")?.into_iter().enumerate() {
        let path = format!("{}[{index}]", allowed.path);
        let entry = Member { source: allowed.source, name: String::new(), path, value };
        let mut user = ListedUser::default();
        for member in entry.members()? {
            match member.key().as_str() {
                "username" => user.name = member.parse("a string")?,
                "password" => user.password = member.parse("a string")?,
                "pubtopics" => user.publishes = read_filters(&member)?,
                "subtopics" => user.reads = read_filters(&member)?,
                _ => member.ignore(config, "unknown key, ignored"),
            }
        }
        if user.name.is_empty() || user.password.is_empty() {
            return Err(entry.error("a user needs a username and a password"));
        }
        if !names.insert(user.name.clone()) {
            return Err(entry.error(format!("there is another user called {:?}", user.name)));
        }
        users.push(user);
    }
    Ok(users)
}

fn read_filters(member: &Member<'_>) -> Result<Vec<String>, ConfigError> {
    let filters: Vec<String> = member.parse("a list of strings")?;
    for filter in &filters {
        auth::check_rule(filter).map_err(|cause| member.error(cause))?;
    }
    Ok(filters)
}

fn syntax_error(source: &Source, error: &serde_json::Error) -> ConfigError {
    if DeTable::parse(source.text()).is_ok() {
        return source.error(1, "", "this is TOML, not Hrotti's JSON; it is read with --config");
    }
    source.json_syntax_error(error)
}

/// An unparsed JSON value. It borrows from the file's text, so its address gives its line.
struct Member<'a> {
    source: &'a Source,
    name: String,
    /// The names that lead here, as in `listeners.ws.url`.
    path: String,
    value: &'a RawValue,
}

impl<'a> Member<'a> {
    fn root(source: &'a Source) -> Result<Self, ConfigError> {
        let text = if source.text().trim().is_empty() { "{}" } else { source.text() };
        let value = serde_json::from_str(text).map_err(|error| syntax_error(source, &error))?;
        Ok(Self { source, name: String::new(), path: String::new(), value })
    }

    fn key(&self) -> String {
        self.name.to_lowercase()
    }

    /// This object's members in the order of the file, except those that are `null`.
    fn members(&self) -> Result<Vec<Self>, ConfigError> {
        let Object(members) = self.parse("an object in braces")?;
        let dot = if self.path.is_empty() { "" } else { "." };
        let present = members.into_iter().filter(|(_, value)| value.get() != "null");
        Ok(present
            .map(|(name, value)| {
                let path = format!("{}{dot}{name}", self.path);
                Self { source: self.source, name, path, value }
            })
            .collect())
    }

    /// The error leaves the value out, since it may be a password.
    fn parse<T: Deserialize<'a>>(&self, kind: &str) -> Result<T, ConfigError> {
        serde_json::from_str(self.value.get()).map_err(|_| self.error(format!("expected {kind}")))
    }

    fn error(&self, cause: impl Display) -> ConfigError {
        self.source.error(self.source.line_of(self.value.get()), &self.path, cause)
    }

    fn ignore(&self, config: &mut Config, why: &str) {
        config.ignored.push(self.error(why).to_string());
    }
}

/// A JSON object that keeps its order and its repeated keys, as no map would.
struct Object<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: de::Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'a> de::Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
