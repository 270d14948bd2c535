//! Where the next message is in each queue of a session that has many subscriptions.
//!
//! Reading all its queues for every page would cost time in proportion to their number. So a page
//! reads only those that come first, and then seeks the next message of each queue that it used.
//!
//! Every queue in which the session is owed a message is listed, at or before that message. The
//! list lasts as long as the connection, and is told of each message left in the log meanwhile.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashSet;
use segment_store::{Offset, QueueId};

use super::Stretch;
use crate::log::Page;
use crate::routing::{QueueBacklog, Router};
use crate::subscription::Subscriptions;

/// Up to this many queues are read together, whether or not each has anything for the page.
const FEW_QUEUES: usize = 16;
/// The most queues in one read, which bounds the time spent on it under the broker's lock.
const MAX_QUEUES: usize = 256;

#[derive(Debug)]
pub(crate) struct Cursors {
    order: BTreeSet<Entry>,
    listed: HashSet<QueueId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    at: Offset,
    /// Whether the queue's next record may be later than `at`.
    is_guess: bool,
    queue: QueueId,
}

#[derive(Debug)]
pub(crate) enum Plan {
    Scan(Stretch),
    /// Find each queue's first record in its range, for [`Cursors::handle_seek`].
    Seek(Vec<(QueueId, Range<Offset>)>),
}

impl Cursors {
    /// Returns `None` for a session with too few subscriptions to need cursors.
    pub(crate) fn new(
        router: &Router,
        subscriptions: &Subscriptions,
        checkpoint: Offset,
    ) -> Option<Box<Self>> {
        if subscriptions.len() <= FEW_QUEUES {
            return None;
        }
        let backlogs = router.backlogs(subscriptions, checkpoint);
        let listed = backlogs.iter().map(|backlog| backlog.queue).collect();
        let guess = |&QueueBacklog { queue, start, .. }| Entry { at: start, is_guess: true, queue };
        Some(Box::new(Self { order: backlogs.iter().map(guess).collect(), listed }))
    }

    /// Notes that the message at `at`, which names `queues`, was left in the log for the session.
    pub(crate) fn note_waiting(
        &mut self,
        subscriptions: &Subscriptions,
        queues: &[QueueId],
        at: Offset,
    ) {
        for &queue in queues {
            if subscriptions.feed(queue).is_some() && self.listed.insert(queue) {
                self.order.insert(Entry { at, is_guess: false, queue });
            }
        }
    }

    /// Plans the read of up to `room` messages. Returns `None` if the session has caught up.
    pub(crate) fn plan(
        &mut self,
        router: &Router,
        subscriptions: &Subscriptions,
        checkpoint: Offset,
        room: usize,
    ) -> Option<Plan> {
        let count = room.clamp(FEW_QUEUES, MAX_QUEUES);
        let backlog = |queue, from| router.backlog(&subscriptions.feed(queue)?, from);
        let mut front = Vec::new();
        while front.len() <= count
            && let Some(entry @ Entry { at, queue, .. }) = self.order.pop_first()
        {
            match backlog(queue, checkpoint.max(at)) {
                Some(owed) if owed.start == at => front.push((entry, owed)),
                Some(owed) => {
                    self.order.insert(Entry { at: owed.start, is_guess: true, queue });
                }
                None => _ = self.listed.remove(&queue),
            }
        }
        self.order.extend(front.iter().map(|(entry, _)| *entry));

        let start = front.first()?.0.at;
        if front.len() > count && front[..count].iter().any(|(entry, _)| entry.is_guess) {
            let guesses = front.into_iter().filter(|(entry, _)| entry.is_guess);
            return Some(Plan::Seek(guesses.map(|(entry, owed)| (entry.queue, owed)).collect()));
        }
        // A queue is left out until its subscription starts, since it may have older records.
        let has_started = |queue: &QueueId| {
            subscriptions.feed(*queue).is_some_and(|feed| feed.span.start <= start)
        };
        let queues = front.iter().take(count).map(|(entry, _)| entry.queue).take_while(has_started);
        let queues: Vec<_> = queues.collect();
        // If an omitted queue's cursor is also at `start`, still read that one record.
        let end =
            front.get(queues.len()).map_or(Offset::MAX, |(entry, _)| entry.at.max(start.next()));
        Some(Plan::Scan(Stretch { queues, range: start..end }))
    }

    /// Moves the cursors to the offsets that a seek has found.
    pub(crate) fn handle_seek(&mut self, sought: &[(QueueId, Range<Offset>)], page: &Page) {
        for (&(queue, ref range), (at, _)) in sought.iter().zip(page.messages()) {
            if self.order.remove(&Entry { at: range.start, is_guess: true, queue }) {
                self.order.insert(Entry { at, is_guess: at == range.end, queue });
            }
        }
    }
}
