//! `import-mmmq`: brings an mmmq data folder into the log, messages and checkpoints.
//!
//! The log keeps a mark for each topic: the source offset reached, and a fingerprint of the entries
//! before it. A later run checks every mark before it writes anything, and resumes from there.

mod entries;
mod folder;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use broker_connectors::dispatcher::{self, Dispatcher, random_seed};
use broker_connectors::envelope::Incoming;
use broker_core::dispatch::{Import, ImportMark, Receipt};
use broker_runtime::engine::Engine;
use mqtt_codec::{Topic, TopicBuf};

use self::entries::entries;
use self::folder::TopicFolder;
pub(crate) use self::folder::holds_mmmq_data;

/// Messages are appended in batches of about this size, with a wait for the disk after each.
const BATCH_BYTES: usize = 1 << 20;
/// Roughly what a message costs in the log besides its topic and content.
const RECORD_BYTES: usize = 64;

/// Called with a warning for each thing in the source that cannot be used.
pub(crate) type Warn<'a> = &'a mut dyn FnMut(fmt::Arguments<'_>);

/// An mmmq data folder. It is only ever read.
pub(crate) struct Source(Vec<TopicFolder>);

#[derive(Debug, Default)]
pub(crate) struct Summary {
    pub(crate) topics: usize,
    pub(crate) imported: u64,
    pub(crate) imported_before: u64,
    pub(crate) damaged: u64,
    /// Undamaged entries whose topic cannot be used.
    pub(crate) left_out: u64,
    pub(crate) dispatchers: BTreeSet<String>,
}

impl Source {
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let folders = folder::find_topics(root)?;
        ensure!(
            !folders.is_empty(),
            "{} holds no mmmq data: no file there is named like TOPIC/0000000000000000000.mmm",
            root.display()
        );
        Ok(Self(folders))
    }

    /// `dispatchers` are those of the source's `dispatchers.json`. As in mmmq, each starts at the
    /// tail of a topic in which it has no checkpoint, and gets every later message.
    pub(crate) fn import(
        &self,
        engine: &Engine,
        dispatchers: &[Dispatcher],
        warn: Warn<'_>,
    ) -> Result<Summary> {
        let mut summary = Summary::default();
        let mut topics = BTreeMap::new();
        for folder in &self.0 {
            let name = topic_name(folder)?;
            let topic = match name.as_deref().map(checked_topic) {
                Some(Ok(topic)) => topic,
                unusable => {
                    let (path, count) = (folder.path.display(), folder.count());
                    if let Some(Err(cause)) = unusable {
                        warn(format_args!("{path}: cannot use this topic's name: {cause}"));
                        summary.left_out += count;
                    } else if count > 0 {
                        warn(format_args!("{path}: all of its {count} entries are damaged"));
                        summary.damaged += count;
                    }
                    continue;
                }
            };
            let mark = engine.queues(|queues| queues.import_mark(topic))?;
            check_mark(folder, topic, mark)?;
            if let Some((_, other, _)) = topics.insert(name.clone(), (topic.to_buf(), folder, mark))
            {
                let (one, other) = (folder.path.display(), other.path.display());
                bail!("{one} and {other} both hold {:?}; nothing was imported", topic.as_str());
            }
        }

        summary.topics = topics.len();
        let mut importer = Importer { engine, warn, summary, unsynced_bytes: 0, syncing: None };
        for (topic, folder, mark) in topics.values() {
            importer.import_topic(topic, folder, *mark)?;
        }
        dispatchers.iter().try_for_each(|listed| dispatcher::declare(engine, listed))?;
        pollster::block_on(engine.durable(engine.queues(|queues| queues.receipt())?))?;
        Ok(importer.summary)
    }
}

/// Takes the topic's name from its first readable message. The folder's name is not reliable: it
/// may be at any depth, and a file system may have changed it.
fn topic_name(folder: &TopicFolder) -> Result<Option<String>> {
    for entry in entries(folder) {
        if let Ok(Ok(message)) = entry?.json.as_deref().map(Incoming::parse) {
            return Ok(Some(message.topic));
        }
    }
    Ok(None)
}

/// Checks that `folder` begins with what an earlier import read.
fn check_mark(folder: &TopicFolder, topic: Topic<'_>, mark: Option<ImportMark>) -> Result<()> {
    let Some(mark) = mark else { return Ok(()) };
    for entry in entries(folder) {
        match entry?.mark {
            found if found == mark => return Ok(()),
            found if found.position >= mark.position => break,
            _ => {}
        }
    }
    bail!(
        "{:?} was imported before, and {} does not begin with the same messages: it is another \
         source, an older copy, or has been damaged since; nothing was imported",
        topic.as_str(),
        folder.path.display()
    )
}

struct Importer<'a> {
    engine: &'a Engine,
    warn: Warn<'a>,
    summary: Summary,
    unsynced_bytes: usize,
    syncing: Option<Receipt>,
}

/// Consecutive messages of a topic.
#[derive(Default)]
struct Batch {
    /// Each message's offset in the source.
    offsets: Vec<u64>,
    contents: Vec<String>,
    bytes: usize,
    /// The mark of the last new entry, even if that entry is damaged.
    mark: Option<ImportMark>,
}

impl Importer<'_> {
    fn import_topic(
        &mut self,
        topic: &TopicBuf,
        folder: &TopicFolder,
        mark: Option<ImportMark>,
    ) -> Result<()> {
        let start = mark.map_or(0, |mark| mark.position);
        let mut checkpoints = folder.checkpoints(self.warn)?;
        self.summary.dispatchers.extend(checkpoints.iter().map(|(name, _)| name.clone()));
        // A checkpoint before `start` was set by an earlier import.
        checkpoints.retain(|(_, offset)| *offset >= start);
        folder.warn_of_gaps(self.warn);

        let mut batch = Batch::default();
        for entry in entries(folder) {
            let entry = entry?;
            let (path, offset) = (entry.segment.display(), entry.offset);
            let is_new = offset >= start;
            match entry.json.as_deref().map(Incoming::parse) {
                Ok(Ok(message)) if message.topic != topic.as_str() => {
                    let other = message.topic;
                    (self.warn)(format_args!(
                        "{path}: entry {offset} is of another topic, {other:?}"
                    ));
                    self.summary.left_out += 1;
                }
                Ok(Ok(message)) if is_new => {
                    batch.bytes += message.topic.len() + message.content.len() + RECORD_BYTES;
                    batch.offsets.push(offset);
                    batch.contents.push(message.content.into());
                }
                Ok(Ok(_)) => self.summary.imported_before += 1,
                Ok(Err(cause)) => self.skip(format_args!("{path}: entry {offset}"), &cause),
                Err(cause) => self.skip(format_args!("{path}: entry {offset}"), cause),
            }
            batch.mark = is_new.then_some(entry.mark);
            if batch.bytes >= BATCH_BYTES {
                self.write(topic, std::mem::take(&mut batch), &checkpoints)?;
            }
        }
        self.write(topic, batch, &checkpoints)
    }

    fn skip(&mut self, entry: fmt::Arguments<'_>, cause: &dyn fmt::Display) {
        (self.warn)(format_args!("{entry} is damaged: {cause}"));
        self.summary.damaged += 1;
    }

    fn write(
        &mut self,
        topic: &TopicBuf,
        batch: Batch,
        checkpoints: &[(String, u64)],
    ) -> Result<()> {
        let Some(mark) = batch.mark else { return Ok(()) };
        let payloads = Vec::from_iter(batch.contents.iter().map(String::as_bytes));
        let checkpoints = Vec::from_iter(checkpoints.iter().map(|(name, next)| {
            (name.as_str(), batch.offsets.partition_point(|offset| offset < next))
        }));
        let mut import = Import::new(topic.as_topic(), &payloads, mark);
        import.checkpoints = &checkpoints;
        let is_full = self.engine.is_running() && !self.engine.is_ready();
        ensure!(!is_full, "storage is full; make room and run this again, and it will go on");
        let seed = random_seed();
        let receipt = self.engine.queues(|queues| {
            queues.import(&import, seed);
            queues.receipt()
        })?;
        self.summary.imported += payloads.len() as u64;

        self.unsynced_bytes += batch.bytes;
        if self.unsynced_bytes >= BATCH_BYTES {
            self.unsynced_bytes = 0;
            if let Some(earlier) = self.syncing.replace(receipt) {
                pollster::block_on(self.engine.durable(earlier)).context("cannot write the log")?;
            }
        }
        Ok(())
    }
}

fn checked_topic(name: &str) -> Result<Topic<'_>> {
    let topic = Topic::new(name)?;
    mqtt_codec::check_text(name)?;
    Ok(topic)
}
