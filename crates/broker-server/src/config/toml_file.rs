//! Reads and writes Holdfast's own file. The first fault in the file is the one reported, except
//! that dispatchers and bridges are read last, since they refer to dead-letter queues.

mod bridges;

use std::fmt::Display;

use broker_connectors::dispatcher::Dispatcher;
use broker_core::History;
use serde::de::IntoDeserializer;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::checks::{check_dead_letter, check_dispatcher, check_listener};
use super::format::Checked;
use super::sections::{
    Auth, BridgeTable, Cluster, DeadLetterTable, DispatcherTable, HistoryTable, Http, Keys,
    ListenerTable, Log, Mqtt, Section, Storage,
};
use super::source::{ConfigError, Source};
use super::{Config, DeadLetterFile, Listener};
use crate::cluster::ClusterSettings;
use crate::logging::Targets;

type SerdeError = serde_path_to_error::Error<toml::de::Error>;

const SECTIONS: &str = "the sections are [storage], [mqtt], [log], [auth], [http], [cluster], \
                        [[listener]], [[history]], [[dispatcher]], [[dead_letter]] and [[bridge]]";

pub(super) fn read(config: &mut Config, source: &Source) -> Result<(), ConfigError> {
    let file = DeTable::parse(source.text()).map_err(|error| syntax_error(source, &error))?;
    let mut entries = Vec::from_iter(file.get_ref().iter().map(|(name, value)| Entry {
        source,
        name: name.get_ref(),
        line: source.line_at(name.span().start),
        value,
    }));
    entries.sort_by_key(|entry| (matches!(entry.name, "dispatcher" | "bridge"), entry.line));
    for entry in entries {
        let queues = &config.dead_letters;
        match entry.name {
            Storage::NAME => entry.read::<Storage>(config)?,
            Mqtt::NAME => entry.read::<Mqtt>(config)?,
            Auth::NAME => entry.read::<Auth>(config)?,
            Http::NAME => entry.read::<Http>(config)?,
            Log::NAME => {
                entry.read::<Log>(config)?;
                // Hrotti's targets would discard lines that this level asks for.
                if entry.value.get_ref().get("level").is_some() {
                    config.log.targets = Targets::default();
                }
            }
            Cluster::NAME => {
                let cluster = config.cluster.insert(ClusterSettings::default());
                entry.read::<Cluster>(cluster)?;
                cluster.check().map_err(|cause| entry.error(cause))?;
            }
            ListenerTable::NAME => {
                config.listeners =
                    entry.read_all::<ListenerTable>(Listener::default, check_listener)?;
            }
            HistoryTable::NAME => {
                config.mqtt.history = entry
                    .read_all::<HistoryTable>(|| History::new([]), |history, _| history.check())?;
            }
            DeadLetterTable::NAME => {
                config.dead_letters = entry
                    .read_all::<DeadLetterTable>(DeadLetterFile::default, check_dead_letter)?;
            }
            DispatcherTable::NAME => {
                config.dispatchers = entry.read_all::<DispatcherTable>(
                    || Dispatcher::new("", ""),
                    |dispatcher, earlier| check_dispatcher(dispatcher, earlier, queues),
                )?;
            }
            BridgeTable::NAME => config.bridges = bridges::read(entry, queues)?,
            name => return Err(entry.error(unknown_key(name, SECTIONS))),
        }
    }
    Ok(())
}

pub(super) fn write(config: &Config) -> String {
    let (mut config, mut blocks) = (config.clone(), Vec::new());
    // Print only an implied `false`. A printed `true` would stay in force once passwords are added.
    if config.auth.has_passwords() {
        config.auth.allow_anonymous.get_or_insert(false);
    }
    if config.log.targets != Targets::default() {
        blocks.push("# Hrotti's logging targets apply, and have no key in this format.\n".into());
    }
    if config.auth.listed.is_some() {
        blocks.push(
            "# Hrotti's users and their topics apply, and have no key in this format.\n".into(),
        );
    }
    let cluster = config.cluster.as_ref().map(|cluster| (Cluster::NAME, Cluster::show(cluster)));
    for (name, keys) in plain_sections(&config).into_iter().chain(cluster) {
        blocks.push(format!("[{name}]\n{}", lines(keys)));
    }
    blocks.extend(tables::<ListenerTable>(&config.listeners));
    blocks.extend(tables::<HistoryTable>(&config.mqtt.history));
    blocks.extend(tables::<DispatcherTable>(&config.dispatchers));
    blocks.extend(tables::<DeadLetterTable>(&config.dead_letters));
    blocks.extend(config.bridges.iter().flat_map(bridges::write));
    blocks.join("\n")
}

/// The keys whose values differ, among the `plain_sections`.
pub(super) fn differences(old: &Config, new: &Config) -> Vec<String> {
    let mut keys = Vec::new();
    for ((section, old), (_, new)) in plain_sections(old).into_iter().zip(plain_sections(new)) {
        let changed = old.iter().filter(|key| !new.contains(key));
        keys.extend(changed.map(|(key, _)| format!("{section}.{key}")));
    }
    keys
}

/// The sections that every configuration has exactly one of.
fn plain_sections(config: &Config) -> [(&'static str, Keys); 5] {
    [
        (Storage::NAME, Storage::show(config)),
        (Mqtt::NAME, Mqtt::show(config)),
        (Log::NAME, Log::show(config)),
        (Auth::NAME, Auth::show(config)),
        (Http::NAME, Http::show(config)),
    ]
}

fn tables<S: Section>(all: &[S::Settings]) -> impl Iterator<Item = String> {
    all.iter().map(|settings| format!("[[{}]]\n{}", S::NAME, lines(S::show(settings))))
}

fn lines(keys: Keys) -> String {
    keys.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?))).collect()
}

/// A top-level name and its value, with their place in the file.
#[derive(Clone, Copy)]
struct Entry<'a> {
    source: &'a Source,
    name: &'a str,
    line: usize,
    value: &'a Spanned<DeValue<'a>>,
}

impl Entry<'_> {
    /// Overwrites the `settings` that this table mentions.
    fn read<S: Section>(self, settings: &mut S::Settings) -> Result<(), ConfigError> {
        if !self.value.get_ref().is_table() {
            return Err(self.error(format!("write this as [{}]", self.name)));
        }
        let table = serde_path_to_error::deserialize(self.value.clone().into_deserializer());
        let table: S = table.map_err(|error| self.explain(&error, S::show(settings)))?;
        table.apply(settings, self.source.folder());
        Ok(())
    }

    /// Reads each `[[table]]` over its defaults, and checks it against those before it.
    fn read_all<S: Section>(
        self,
        defaults: fn() -> S::Settings,
        check: impl Fn(&S::Settings, &[S::Settings]) -> Checked<()>,
    ) -> Result<Vec<S::Settings>, ConfigError> {
        let mut all = Vec::new();
        for table in self.tables()? {
            let mut settings = defaults();
            table.read::<S>(&mut settings)?;
            check(&settings, &all).map_err(|cause| table.error(cause))?;
            all.push(settings);
        }
        Ok(all)
    }

    /// Each `[[table]]` of this name.
    fn tables(self) -> Result<Vec<Self>, ConfigError> {
        let tables = self.value.get_ref().as_array();
        let Some(tables) = tables.filter(|all| all.iter().all(|item| item.get_ref().is_table()))
        else {
            let hint = format!("write each {0} as [[{0}]], with two pairs of brackets", self.name);
            return Err(self.error(hint));
        };
        let line = |value: &Spanned<_>| self.source.line_at(value.span().start);
        Ok(tables.iter().map(|value| Self { line: line(value), value, ..self }).collect())
    }

    /// Rewords serde's error about this table, and adds its line and key.
    fn explain(self, error: &SerdeError, keys: Keys) -> ConfigError {
        let keys = Vec::from_iter(keys.iter().map(|key| key.0));
        let message = error.inner().message();
        let (key, cause) = match error.path().iter().next().map(ToString::to_string) {
            Some(key) if keys.contains(&key.as_str()) => (key, message.into()),
            Some(key) => {
                let cause = unknown_key(&key, &format!("this section has {}", keys.join(", ")));
                (key, cause)
            }
            // The only error with no key in its path is of the form "missing field `url`".
            None => (message.split('`').skip(1).take(1).collect(), "this key is missing".into()),
        };
        let line = error.inner().span().map_or(self.line, |span| self.source.line_at(span.start));
        self.source.error(line, &format!("{}.{key}", self.name), cause)
    }

    fn error(self, cause: impl Display) -> ConfigError {
        self.source.error(self.line, self.name, cause)
    }
}

/// Names the section that `key` belongs in, or else gives `hint`.
fn unknown_key(key: &str, hint: &str) -> String {
    let sections = plain_sections(&Config::default());
    match sections.iter().find(|(_, keys)| keys.iter().any(|(name, _)| *name == key)) {
        Some((section, _)) => format!("unknown key here; it belongs in [{section}], and {hint}"),
        None => format!("unknown key; {hint}"),
    }
}

fn syntax_error(source: &Source, error: &toml::de::Error) -> ConfigError {
    if source.text().trim_start().starts_with('{') {
        return source.error(1, "", "this is JSON, not TOML; Hrotti's file is read with -conf");
    }
    let line = source.line_at(error.span().map_or(0, |span| span.start));
    let assignment = source.line(line).split_once('=');
    // If the line's `=` is missing, the text before a later `=` may be part of a secret.
    let is_key =
        |text: &&str| text.bytes().all(|byte| byte.is_ascii_alphabetic() || b"._".contains(&byte));
    let key = assignment.map(|(key, _)| key.trim()).filter(is_key);
    let mut cause = source.paste_fault(line).unwrap_or_else(|| error.message().into());
    if is_mosquittos(source, line) {
        cause += "; if this is Mosquitto's file, docs/mosquitto.md has its settings against ours";
    }
    source.error(line, key.unwrap_or(""), format!("not valid TOML: {cause}"))
}

/// Whether `line` is `option value`, in a file that has no line of TOML.
fn is_mosquittos(source: &Source, line: usize) -> bool {
    let is_option = |line: &str| {
        line.trim().split_once([' ', '\t']).is_some_and(|(name, value)| {
            name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
                && !value.trim_start().starts_with('=')
        })
    };
    let is_blank = |line: &str| line.trim().is_empty() || line.trim().starts_with('#');
    is_option(source.line(line))
        && source.text().lines().all(|line| is_blank(line) || is_option(line))
}
