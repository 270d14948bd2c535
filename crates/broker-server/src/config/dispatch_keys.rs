//! The keys of `[[dispatcher]]` and `[[dead_letter]]`.

use std::io;
use std::path::{self, PathBuf};
use std::time::Duration;

use anyhow::Context;
use broker_core::dispatch::Start;

use super::keys::{DAY, Key, Section, positive};
use super::value::{Checked, Value, show_choice, show_duration, show_list, show_path};
use crate::dispatcher::endpoint::{self, Endpoint, HIDDEN};
use crate::dispatcher::{self, AckBy, Dispatcher};

/// A dead-letter queue that writes a file. It has a `count` or an `interval`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DeadLetterFile {
    pub(crate) name: String,
    pub(crate) dir: PathBuf,
    pub(crate) count: Option<u32>,
    pub(crate) interval: Option<Duration>,
}

impl DeadLetterFile {
    /// Finds out whether `dir` is there or can be made, and leaves nothing behind.
    pub(super) fn check_dir(&self) -> anyhow::Result<()> {
        let probe = || -> io::Result<()> {
            let dir = path::absolute(&self.dir)?;
            match dir.ancestors().find(|own| own.symlink_metadata().is_ok()) {
                Some(nearest) if !dir.is_dir() => tempfile::tempdir_in(nearest).map(drop),
                _ => Ok(()),
            }
        };
        // The error's own text has the name of the probe in it.
        probe().map_err(|cause| io::Error::from(cause.kind())).with_context(|| {
            format!("the dead-letter queue {:?}: cannot create {}", self.name, self.dir.display())
        })
    }
}

const STARTS: &[(&str, Start)] = &[("earliest", Start::Earliest), ("latest", Start::Latest)];
const ACKS: &[(&str, AckBy)] = &[("body", AckBy::Body), ("status", AckBy::Status)];

pub(super) const DISPATCHER: Section<Dispatcher> = Section {
    name: "dispatcher",
    keys: &[
        Key {
            name: "name",
            read: |own, value| name(value).map(|name| own.name = name),
            show: |own| Some(own.name.as_str().into()),
        },
        Key {
            name: "url",
            read: |own, value| {
                own.url = value.text()?.into();
                own.url.parse::<Endpoint>().map(drop)
            },
            show: |own| Some(own.url.parse::<Endpoint>().ok()?.to_string().into()),
        },
        Key {
            name: "patterns",
            read: |own, value| value.list(dispatcher::pattern).map(|list| own.patterns = list),
            show: |own| show_list(&own.patterns),
        },
        Key {
            name: "filters",
            read: |own, value| value.list(dispatcher::filter).map(|list| own.filters = list),
            show: |own| show_list(&own.filters),
        },
        Key {
            name: "dead_letters",
            read: |own, value| {
                value.list(dispatcher::check_name).map(|list| own.dead_letters = list)
            },
            show: |own| show_list(&own.dead_letters),
        },
        Key {
            name: "start",
            read: |own, value| value.choice(STARTS).map(|start| own.start = start),
            show: |own| Some(show_choice(STARTS, own.start).into()),
        },
        Key {
            name: "attempts",
            read: |own, value| positive(value).map(|count| own.attempts = count.into()),
            show: |own| Some(own.attempts.get().into()),
        },
        Key {
            name: "concurrency",
            read: |own, value| positive(value).map(|count| own.concurrency = count.into()),
            show: |own| Some((own.concurrency.get() as i64).into()),
        },
        Key {
            name: "ack",
            read: |own, value| value.choice(ACKS).map(|ack| own.ack = ack),
            show: |own| Some(show_choice(ACKS, own.ack).into()),
        },
        Key {
            name: "timeout",
            read: |own, value| {
                value.duration(Duration::from_millis(1)..=DAY).map(|time| own.timeout = time)
            },
            show: |own| Some(show_duration(own.timeout).into()),
        },
        Key {
            name: "headers",
            read: |own, value| {
                own.headers = value.pairs()?;
                own.headers
                    .iter()
                    .try_for_each(|(name, text)| endpoint::header(name, text).map(drop))
            },
            show: |own| {
                let hidden = own.headers.iter().map(|(name, _)| (name.clone(), HIDDEN.into()));
                (!own.headers.is_empty()).then(|| toml::Table::from_iter(hidden).into())
            },
        },
        Key {
            name: "ca",
            read: |own, value| value.path().map(|path| own.ca = Some(path)),
            show: |own| own.ca.as_deref().map(|path| show_path(path).into()),
        },
    ],
};

pub(super) const DEAD_LETTER: Section<DeadLetterFile> = Section {
    name: "dead_letter",
    keys: &[
        Key {
            name: "name",
            read: |own, value| name(value).map(|name| own.name = name),
            show: |own| Some(own.name.as_str().into()),
        },
        Key {
            name: "dir",
            read: |own, value| value.path().map(|dir| own.dir = dir),
            show: |own| Some(show_path(&own.dir).into()),
        },
        Key {
            name: "count",
            read: |own, value| {
                value.number(1..=u32::MAX.into()).map(|count| own.count = Some(count))
            },
            show: |own| own.count.map(Into::into),
        },
        Key {
            name: "interval",
            read: |own, value| {
                let range = Duration::from_millis(1)..=DAY * 365;
                value.duration(range).map(|interval| own.interval = Some(interval))
            },
            show: |own| own.interval.map(|interval| show_duration(interval).into()),
        },
    ],
};

pub(super) fn check_dead_letter(queue: &DeadLetterFile, earlier: &[DeadLetterFile]) -> Checked<()> {
    let name = &queue.name;
    if earlier.iter().any(|other| other.name == *name) {
        Err(format!("there is another called {name:?}"))
    } else if queue.count.is_some() == queue.interval.is_some() {
        Err(format!("{name:?} needs either a count or an interval"))
    } else {
        Ok(())
    }
}

pub(super) fn check_dispatcher(
    dispatcher: &Dispatcher,
    earlier: &[Dispatcher],
    queues: &[DeadLetterFile],
) -> Checked<()> {
    let name = &dispatcher.name;
    let is_unknown = |wanted: &&String| queues.iter().all(|queue| queue.name != **wanted);
    if earlier.iter().any(|other| other.name == *name) {
        Err(format!("there is another called {name:?}"))
    } else if let Some(queue) = dispatcher.dead_letters.iter().find(is_unknown) {
        Err(format!("{name:?}: no [[dead_letter]] is called {queue:?}"))
    } else {
        dispatcher.check().map_err(|reason| format!("{name:?}: {reason}"))
    }
}

fn name(value: &Value<'_>) -> Checked<String> {
    let name = value.text()?;
    dispatcher::check_name(name).map(|()| name.into())
}
