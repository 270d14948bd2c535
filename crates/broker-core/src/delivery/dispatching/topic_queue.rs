//! Each topic's queue: how far it reaches, and where each dispatcher stands in it.
//!
//! A queue is only an entry in this table, and is removed once none of its messages is needed.
//! Checkpoints are recorded lazily, so a crash may repeat a dispatch but never loses one.

use std::ops::Range;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mqtt_codec::{Topic, TopicBuf};
use segment_store::{Offset, Pins, QueueId};
use smallvec::SmallVec;

use super::record;
use crate::ids::{DispatcherId, history_topic_queue};
use crate::log::{Checkpoint, DispatchChange, Journal, StoredReader, TopicProgress};
use crate::reader::Reader;

/// The estimated heap size of a topic queue with one reader, besides its name.
const QUEUE_MEMORY_BYTES: usize = 200;

/// The id of a topic's queue. It differs from the equal filter's, since it holds QoS 0 too.
pub(crate) fn queue_of(topic: Topic<'_>) -> QueueId {
    QueueId::new(!QueueId::named(topic.as_str()).get())
}

/// One dispatcher's position in one topic queue.
#[derive(Debug)]
pub(crate) struct TopicReader {
    dispatcher: DispatcherId,
    /// This reader is never live, because a dispatcher takes only durable messages.
    pub(crate) reader: Reader,
    pub(crate) activity: Activity,
    /// Consecutive NACKs of the message at the checkpoint.
    pub(crate) nacks: u32,
    pub(crate) failures: u32,
    /// One of this many next messages has had a batch refused, or zero.
    pub(crate) suspects: u32,
    /// The most messages of this topic in its next batch. It shrinks when a batch fails, which may
    /// have been too large to arrive in time, and doubles with each batch that is taken.
    pub(crate) window: u32,
}

impl TopicReader {
    pub(crate) fn checkpoint(&self) -> Offset {
        self.reader.behind_at().expect("a dispatcher is never live")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    /// The dispatcher is not running, or no longer matches the topic. Its checkpoint is kept.
    Suspended,
    CaughtUp,
    /// The topic is leased, or waits in its dispatcher's schedule.
    Busy,
}

#[derive(Debug)]
pub(crate) struct TopicQueue {
    name: Option<TopicBuf>,
    start: Offset,
    end: Offset,
    posted_end: Offset,
    readers: SmallVec<[TopicReader; 1]>,
    has_unrecorded_progress: bool,
}

impl TopicQueue {
    pub(crate) fn name(&self) -> Option<&TopicBuf> {
        self.name.as_ref()
    }

    fn memory_bytes(&self) -> usize {
        QUEUE_MEMORY_BYTES + self.name().map_or(0, |name| name.as_str().len())
    }

    /// Every message of the queue from here on is still in the log.
    pub(crate) fn start(&self) -> Offset {
        self.start
    }

    pub(crate) fn end(&self) -> Offset {
        self.end
    }

    /// The lowest offset that a reader or an unexpired post needs. Posts below `horizon` expired.
    pub(crate) fn earliest(&self, horizon: Offset) -> Offset {
        let posts = (self.posted_end > horizon).then_some(horizon);
        let needed = self.readers.iter().map(|reader| reader.checkpoint()).chain(posts);
        needed.fold(self.end, Offset::min).max(self.start)
    }

    /// The dispatchers that read this topic's history, each with its queue there and what is left.
    pub(crate) fn rewound(&self) -> impl Iterator<Item = (DispatcherId, QueueId, Range<Offset>)> {
        self.readers().filter_map(|(id, reader)| {
            let range = reader.checkpoint()..reader.reader.rewound_below();
            let name = self.name().filter(|_| !range.is_empty())?;
            Some((id, history_topic_queue(name.as_topic()), range))
        })
    }

    /// Moves a reader back to `past.start`. Within `past` it reads the topic's history too.
    pub(crate) fn rewind(&mut self, dispatcher: DispatcherId, past: Range<Offset>) {
        self.end = self.end.max(past.end);
        if let Some(reader) = self.reader(dispatcher) {
            reader.reader.rewind(past.start, past.end);
            (reader.nacks, reader.failures, reader.suspects) = (0, 0, 0);
        }
    }

    pub(crate) fn add(&mut self, offset: Offset, is_posted: bool) {
        self.end = offset.next();
        if is_posted {
            self.posted_end = self.end;
        }
    }

    pub(crate) fn readers(&self) -> impl Iterator<Item = (DispatcherId, &TopicReader)> {
        self.readers.iter().map(|reader| (reader.dispatcher, reader))
    }

    pub(crate) fn reader(&mut self, dispatcher: DispatcherId) -> Option<&mut TopicReader> {
        self.readers.iter_mut().find(|reader| reader.dispatcher == dispatcher)
    }

    pub(crate) fn add_reader(
        &mut self,
        dispatcher: DispatcherId,
        checkpoint: Offset,
        activity: Activity,
    ) {
        let reader = Reader::behind(checkpoint);
        self.readers.push(TopicReader {
            dispatcher,
            reader,
            activity,
            nacks: 0,
            failures: 0,
            suspects: 0,
            window: u32::MAX,
        });
    }

    pub(crate) fn remove_reader(&mut self, dispatcher: DispatcherId) {
        self.readers.retain(|reader| reader.dispatcher != dispatcher);
    }

    /// Marks as busy the readers that have new messages, and returns their dispatchers.
    pub(crate) fn wake_readers(&mut self) -> SmallVec<[DispatcherId; 2]> {
        let mut woken = SmallVec::new();
        for reader in &mut self.readers {
            if reader.activity == Activity::CaughtUp && reader.checkpoint() < self.end {
                reader.activity = Activity::Busy;
                woken.push(reader.dispatcher);
            }
        }
        woken
    }

    pub(crate) fn record(&mut self, queue: QueueId, journal: &mut Journal) {
        self.has_unrecorded_progress = false;
        let Self { start, end, posted_end, .. } = *self;
        let name = self.name.clone();
        let checkpoints = self
            .readers()
            .map(|(dispatcher, reader)| Checkpoint { dispatcher, offset: reader.checkpoint() })
            .collect();
        let progress = TopicProgress { queue, name, start, end, posted_end, checkpoints };
        record(journal, DispatchChange::Topic(progress));
        for TopicReader { dispatcher, reader, .. } in &mut self.readers {
            reader.record_detour(StoredReader::Dispatcher(*dispatcher, queue), journal);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct TopicQueues {
    by_queue: IndexMap<QueueId, TopicQueue, RandomState>,
    with_unrecorded_progress: Vec<QueueId>,
    memory_bytes: usize,
}

impl TopicQueues {
    pub(crate) fn len(&self) -> usize {
        self.by_queue.len()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub(crate) fn get(&self, queue: QueueId) -> Option<&TopicQueue> {
        self.by_queue.get(&queue)
    }

    pub(crate) fn get_mut(&mut self, queue: QueueId) -> Option<&mut TopicQueue> {
        self.by_queue.get_mut(&queue)
    }

    pub(crate) fn at(&self, index: usize) -> Option<(QueueId, &TopicQueue)> {
        self.by_queue.get_index(index).map(|(queue, topic)| (*queue, topic))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &TopicQueue> {
        self.by_queue.values()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (QueueId, &mut TopicQueue)> {
        self.by_queue.iter_mut().map(|(queue, topic)| (*queue, topic))
    }

    /// Creates an empty queue. `readers` gives each dispatcher, and whether it is running.
    pub(crate) fn open(
        &mut self,
        journal: &mut Journal,
        queue: QueueId,
        name: Option<TopicBuf>,
        readers: impl Iterator<Item = (DispatcherId, bool)>,
    ) {
        let (start, posted_end, checkpoints) = (journal.next_offset(), Offset::ZERO, Vec::new());
        let empty = TopicProgress { queue, name, start, end: start, posted_end, checkpoints };
        let topic = self.insert(empty);
        for (dispatcher, is_running) in readers {
            let activity = if is_running { Activity::CaughtUp } else { Activity::Suspended };
            topic.add_reader(dispatcher, start, activity);
        }
        topic.record(queue, journal);
    }

    pub(crate) fn apply_end(&mut self, queue: QueueId) {
        self.memory_bytes -= self.by_queue.swap_remove(&queue).map_or(0, |old| old.memory_bytes());
    }

    pub(crate) fn note_progress(&mut self, queue: QueueId) {
        let Some(topic) = self.get_mut(queue) else { return };
        if !std::mem::replace(&mut topic.has_unrecorded_progress, true) {
            self.with_unrecorded_progress.push(queue);
        }
    }

    pub(crate) fn record_progress(&mut self, journal: &mut Journal) {
        for queue in self.with_unrecorded_progress.drain(..) {
            let Some(topic) = self.by_queue.get_mut(&queue) else { continue };
            if topic.has_unrecorded_progress {
                topic.record(queue, journal);
            }
        }
    }

    /// Writes and pins the queue at `index` for a snapshot, or ends it if none of it is needed.
    pub(crate) fn write_snapshot(
        &mut self,
        index: usize,
        horizon: Offset,
        journal: &mut Journal,
        pins: &mut Pins,
    ) {
        let Some((&queue, topic)) = self.by_queue.get_index_mut(index) else { return };
        topic.start = topic.earliest(horizon);
        if topic.start < topic.end
            || topic.rewound().next().is_some()
            || topic.readers.iter().any(|reader| reader.activity == Activity::Busy)
        {
            pins.keep_from(queue, topic.start);
            topic.rewound().for_each(|(_, history, range)| pins.keep_range(history, range));
            topic.record(queue, journal);
        } else {
            self.apply_end(queue);
            record(journal, DispatchChange::TopicEnded(queue));
        }
    }

    pub(crate) fn insert(&mut self, progress: TopicProgress) -> &mut TopicQueue {
        let TopicProgress { queue, name, start, end, posted_end, checkpoints } = progress;
        let readers = SmallVec::new();
        let mut topic =
            TopicQueue { name, start, end, posted_end, readers, has_unrecorded_progress: false };
        for Checkpoint { dispatcher, offset } in checkpoints {
            topic.add_reader(dispatcher, offset, Activity::Suspended);
        }
        self.memory_bytes += topic.memory_bytes();
        self.memory_bytes -= self.get(queue).map_or(0, TopicQueue::memory_bytes);
        self.by_queue.entry(queue).insert_entry(topic).into_mut()
    }
}
