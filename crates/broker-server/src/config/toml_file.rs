//! Reads and writes Holdfast's own file. The first fault in the file is the one reported, except
//! that dispatchers and bridges come last, since they refer to dead-letter queues.

use std::fmt::Display;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::auth_keys::{LISTENER, check_listener};
use super::bridge_keys::{BRIDGE, check_bridge};
use super::cluster_keys::{CLUSTER, NEEDED};
use super::dispatch_keys::{DEAD_LETTER, DISPATCHER, check_dead_letter, check_dispatcher};
use super::keys::{SECTIONS, Section};
use super::source::{ConfigError, Source};
use super::value::{Checked, Value};
use super::{Config, DeadLetterFile, Listener};
use crate::Dispatcher;
use crate::bridge::Bridge;
use crate::cluster::ClusterSettings;
use crate::logging::Targets;

pub(super) fn read(config: &mut Config, source: &Source) -> Result<(), ConfigError> {
    let file = DeTable::parse(source.text()).map_err(|error| syntax_error(source, &error))?;
    let mut sections = entries(source, "", file.get_ref());
    sections.sort_by_key(|(name, _)| [DISPATCHER.name, BRIDGE.name].contains(name));
    for (name, entry) in sections {
        if let Some(section) = SECTIONS.iter().find(|section| section.name == name) {
            read_section(config, section, entry.table(name)?, source)?;
        } else if name == LISTENER.name {
            let blank = Listener::default();
            config.listeners = read_tables(&entry, &LISTENER, &blank, &["url"], check_listener)?;
        } else if name == DEAD_LETTER.name {
            let (blank, needed) = (DeadLetterFile::default(), ["name", "dir"]);
            config.dead_letters =
                read_tables(&entry, &DEAD_LETTER, &blank, &needed, check_dead_letter)?;
        } else if name == DISPATCHER.name {
            let (blank, needed) = (Dispatcher::new("", ""), ["name", "url"]);
            config.dispatchers =
                read_tables(&entry, &DISPATCHER, &blank, &needed, |own, earlier| {
                    check_dispatcher(own, earlier, &config.dead_letters)
                })?;
        } else if name == BRIDGE.name {
            let (blank, needed) = (Bridge::new("", ""), ["name", "url"]);
            config.bridges = read_tables(&entry, &BRIDGE, &blank, &needed, |own, earlier| {
                check_bridge(own, earlier, &config.dead_letters)
            })?;
        } else if name == CLUSTER.name {
            let mut cluster = ClusterSettings::default();
            read_whole(&mut cluster, &CLUSTER, entry.table(name)?, &NEEDED, source, entry.line)?;
            cluster.check().map_err(|cause| entry.error(cause))?;
            config.cluster = Some(cluster);
        } else {
            let sections = SECTIONS.map(|section| format!("[{}]", section.name)).join(", ");
            let hint = format!(
                "the sections are {sections}, [{}], [[{}]], [[{}]], [[{}]] and [[{}]]",
                CLUSTER.name, LISTENER.name, DISPATCHER.name, DEAD_LETTER.name, BRIDGE.name
            );
            return Err(entry.unknown(name, &hint));
        }
    }
    Ok(())
}

pub(super) fn write(config: &Config) -> String {
    let mut blocks = Vec::new();
    if config.log.targets != Targets::default() {
        blocks.push("# Hrotti's logging targets apply, and have no key in this format.\n".into());
    }
    if config.auth.listed.is_some() {
        blocks.push(
            "# Hrotti's users and their topics apply, and have no key in this format.\n".into(),
        );
    }
    for section in &SECTIONS {
        blocks.push(format!("[{}]\n{}", section.name, show_section(config, section)));
    }
    let cluster = config.cluster.as_ref().map(|own| show_section(own, &CLUSTER));
    blocks.extend(cluster.map(|keys| format!("[{}]\n{keys}", CLUSTER.name)));
    blocks.extend(show_tables(&config.listeners, &LISTENER));
    blocks.extend(show_tables(&config.dispatchers, &DISPATCHER));
    blocks.extend(show_tables(&config.dead_letters, &DEAD_LETTER));
    blocks.extend(show_tables(&config.bridges, &BRIDGE));
    blocks.join("\n")
}

/// The keys of plain sections whose values differ.
pub(super) fn differences(old: &Config, new: &Config) -> Vec<String> {
    let keys =
        SECTIONS.iter().flat_map(|section| section.keys.iter().map(|key| (section.name, key)));
    keys.filter(|(_, key)| (key.show)(old) != (key.show)(new))
        .map(|(section, key)| format!("{section}.{}", key.name))
        .collect()
}

fn show_tables<T>(tables: &[T], section: &Section<T>) -> impl Iterator<Item = String> {
    tables.iter().map(|table| format!("[[{}]]\n{}", section.name, show_section(table, section)))
}

fn show_section<T>(settings: &T, section: &Section<T>) -> String {
    (section.keys.iter())
        .filter_map(|key| Some(format!("{} = {}\n", key.name, (key.show)(settings)?)))
        .collect()
}

fn read_section<T>(
    settings: &mut T,
    section: &Section<T>,
    table: &DeTable<'_>,
    source: &Source,
) -> Result<(), ConfigError> {
    for (name, entry) in entries(source, &format!("{}.", section.name), table) {
        if let Some(key) = section.keys.iter().find(|key| key.name == name) {
            let value = Value { raw: entry.value, folder: source.folder() };
            (key.read)(settings, &value).map_err(|cause| entry.error(cause))?;
        } else {
            let names: Vec<_> = section.keys.iter().map(|key| key.name).collect();
            return Err(entry.unknown(name, &format!("this section has {}", names.join(", "))));
        }
    }
    Ok(())
}

/// Reads the table that starts at `line`, which must have the keys `needed`.
fn read_whole<T>(
    settings: &mut T,
    section: &Section<T>,
    table: &DeTable<'_>,
    needed: &[&str],
    source: &Source,
    line: usize,
) -> Result<(), ConfigError> {
    read_section(settings, section, table, source)?;
    needed.iter().find(|key| !table.contains_key(**key)).map_or(Ok(()), |key| {
        Err(source.error(line, &format!("{}.{key}", section.name), "this key is missing"))
    })
}

/// Reads each `[[table]]` over a copy of `blank`, and checks it against those before it.
fn read_tables<T: Clone>(
    entry: &Entry<'_>,
    section: &Section<T>,
    blank: &T,
    needed: &[&str],
    check: impl Fn(&T, &[T]) -> Checked<()>,
) -> Result<Vec<T>, ConfigError> {
    let (source, name) = (entry.source, section.name);
    let shape =
        || entry.error(format!("write each {name} as [[{name}]], with two pairs of brackets"));
    let mut all = Vec::new();
    for item in entry.value.as_array().ok_or_else(shape)?.iter() {
        let table = item.get_ref().as_table().ok_or_else(shape)?;
        let (mut settings, line) = (blank.clone(), source.line_at(item.span().start));
        read_whole(&mut settings, section, table, needed, source, line)?;
        check(&settings, &all).map_err(|cause| source.error(line, name, cause))?;
        all.push(settings);
    }
    Ok(all)
}

/// A key and its value, with their place in the file.
struct Entry<'a> {
    source: &'a Source,
    line: usize,
    /// The key with its section, as in `mqtt.max_inflight`.
    path: String,
    value: &'a DeValue<'a>,
}

/// A table's entries in the order of the file.
fn entries<'a>(
    source: &'a Source,
    prefix: &str,
    table: &'a DeTable<'a>,
) -> Vec<(&'a str, Entry<'a>)> {
    let mut entries = Vec::new();
    for (key, value) in table {
        let (name, line) = (key.get_ref().as_ref(), source.line_at(key.span().start));
        let (path, value) = (format!("{prefix}{name}"), Spanned::get_ref(value));
        entries.push((name, Entry { source, line, path, value }));
    }
    entries.sort_by_key(|(_, entry)| entry.line);
    entries
}

impl Entry<'_> {
    fn error(&self, cause: impl Display) -> ConfigError {
        self.source.error(self.line, &self.path, cause)
    }

    fn table(&self, name: &str) -> Result<&DeTable<'_>, ConfigError> {
        self.value.as_table().ok_or_else(|| self.error(format!("write this as [{name}]")))
    }

    /// Says where the key belongs, if anywhere, and otherwise gives `hint`.
    fn unknown(&self, name: &str, hint: &str) -> ConfigError {
        match SECTIONS.iter().find(|section| section.keys.iter().any(|key| key.name == name)) {
            Some(home) => self.error(format!("unknown key here; it belongs in [{}]", home.name)),
            None => self.error(format!("unknown key; {hint}")),
        }
    }
}

fn syntax_error(source: &Source, error: &toml::de::Error) -> ConfigError {
    if source.text().trim_start().starts_with('{') {
        return source.error(1, "", "this is JSON, not TOML; Hrotti's file is read with -conf");
    }
    let line = source.line_at(error.span().map_or(0, |span| span.start));
    let assignment = source.line(line).split_once('=');
    // On a line that lacks its own `=`, what comes before one may be part of a secret.
    let is_key =
        |text: &&str| text.bytes().all(|own| own.is_ascii_alphabetic() || b"._".contains(&own));
    let key = assignment.map(|(key, _)| key.trim()).filter(is_key);
    let mut cause = source.odd_space(line).unwrap_or_else(|| error.message().into());
    if is_mosquittos(source, line) {
        cause += "; if this is Mosquitto's file, docs/mosquitto.md has its settings against ours";
    }
    source.error(line, key.unwrap_or(""), format!("not valid TOML: {cause}"))
}

/// Whether `line` is `option value`, in a file that has no line of TOML.
fn is_mosquittos(source: &Source, line: usize) -> bool {
    let is_option = |line: &str| {
        line.trim().split_once([' ', '\t']).is_some_and(|(name, value)| {
            name.bytes().all(|own| own.is_ascii_lowercase() || own == b'_')
                && !value.trim_start().starts_with('=')
        })
    };
    let is_blank = |line: &str| line.trim().is_empty() || line.trim().starts_with('#');
    is_option(source.line(line)) && source.text().lines().all(|own| is_blank(own) || is_option(own))
}
