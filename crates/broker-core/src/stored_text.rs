//! Naming the messages of an earlier release that have text which subscribers disconnect for.
//!
//! Such text is refused on its way in, but format version 1 stored it. Those messages were
//! acknowledged, so they are kept and delivered. Each start reads what waits in the log, in the
//! background, and names them in the log. Once a start finds none, a record says that none need look again.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use mqtt_codec::{DisallowedCharacter, check_text};
use segment_store::{Offset, QueueId};

use crate::fetch::Found;
use crate::message::Message;
use crate::record::Record;
use crate::retained;
use crate::state::State;
use crate::{Persistence, PersistenceError};

/// One run reads about this much, so that other reads get their turn.
const BYTES_PER_RUN: usize = 4 << 20;
/// What starting a read counts as.
const BYTES_PER_READ: usize = 4 << 10;
/// The messages that are named. The rest are counted.
const MAX_NAMED: usize = 100;

/// A search of the messages that waited in the log at the start.
#[derive(Debug, Default)]
pub(crate) struct TextScan {
    unread: Vec<(QueueId, Range<Offset>)>,
    /// The retained messages, in order. Their queue also has those that have been replaced.
    retained: Vec<Offset>,
    named: BTreeMap<Offset, Finding>,
    unnamed: u64,
}

#[derive(Debug)]
struct Finding {
    topic: String,
    cause: DisallowedCharacter,
    is_retained: bool,
}

/// Names the wills at once, and starts the scan of the log.
pub(crate) fn start(state: &mut State) {
    let mut scan = TextScan::default();
    for (client, will) in state.wills.iter() {
        if let Err(cause) = check(&will.message(state.clock.now())) {
            let (client_id, topic) = (&client.client_id, will.topic.as_str());
            tracing::warn!(?client_id, ?topic, %cause, "a stored will has text that is now refused");
            scan.unnamed += 1;
        }
    }
    let mut starts = BTreeMap::<QueueId, Offset>::new();
    let mut add = |queue, start: Offset| {
        starts.entry(queue).and_modify(|known| *known = start.min(*known)).or_insert(start);
    };
    for session in state.sessions.iter() {
        let backlogs = state
            .router
            .backlogs(session.subscriptions(), session.position.checkpoint(&state.journal));
        backlogs.iter().for_each(|backlog| add(backlog.queue, backlog.start));
        let in_flight = session.inflight.iter().filter_map(|delivery| delivery.source.location());
        scan.unread.extend(in_flight.map(|(queue, offset)| (queue, offset..offset.next())));
    }
    for queue in (0..state.groups.len()).filter_map(|index| state.groups.queue_at(index)) {
        let Some(group) = state.groups.get(queue) else { continue };
        add(queue, group.unsettled().next().unwrap_or(group.position.checkpoint(&state.journal)));
    }
    scan.retained.extend(state.retained.iter().map(|(_, message)| message.offset));
    scan.retained.sort_unstable();
    scan.retained.first().into_iter().for_each(|first| add(retained::QUEUE, *first));
    let end = state.journal.durable();
    scan.unread.extend(starts.into_iter().map(|(queue, start)| (queue, start..end)));
    handle_run(state, scan);
}

/// Has the scan go on, or reports what it has found.
pub(crate) fn handle_run(state: &mut State, scan: TextScan) {
    if !scan.unread.is_empty() {
        return state.fetches.start_text_scan(scan);
    }
    for Finding { topic, cause, is_retained } in scan.named.values() {
        if *is_retained {
            tracing::warn!(?topic, %cause, "a retained message has text that is now refused; delete it, or subscribers may be thrown off");
        } else {
            tracing::warn!(?topic, %cause, "a queued message has text that is now refused; if its subscriber is thrown off, drop that session");
        }
    }
    if scan.named.len() == MAX_NAMED && scan.unnamed > 0 {
        tracing::warn!(count = scan.unnamed, "more stored messages have text that is now refused");
    }
    if scan.named.is_empty() && scan.unnamed == 0 {
        state.is_text_checked = true;
        state.journal.append(&Record::TextChecked);
    }
}

impl TextScan {
    /// Goes on for a bounded while, which may wait for the disk.
    pub(crate) fn run(&mut self, persistence: &dyn Persistence) -> Result<(), PersistenceError> {
        let mut bytes = 0;
        while bytes < BYTES_PER_RUN
            && let Some((queue, range)) = self.unread.pop()
        {
            bytes += BYTES_PER_READ;
            persistence.read(&[queue], range.clone(), &mut |found| {
                // Damage is reported by the reader that it costs.
                let Ok(record) = found else { return ControlFlow::Continue(()) };
                Found::new(record).into_iter().for_each(|found| self.look_at(queue, found));
                bytes += record.as_bytes().len();
                if bytes < BYTES_PER_RUN {
                    return ControlFlow::Continue(());
                }
                self.unread.push((queue, record.offset().next()..range.end));
                ControlFlow::Break(())
            })?;
        }
        Ok(())
    }

    fn look_at(&mut self, queue: QueueId, found: Found<'_>) {
        let (offset, message) = (found.record.offset(), found.stored.message);
        let Err(cause) = check(&message) else { return };
        let is_retained = self.retained.binary_search(&offset).is_ok();
        if (queue == retained::QUEUE && !is_retained) || self.named.contains_key(&offset) {
            return;
        }
        if self.named.len() < MAX_NAMED {
            self.named.insert(
                offset,
                Finding { topic: message.topic.as_str().into(), cause, is_retained },
            );
        } else {
            self.unnamed += 1;
        }
    }
}

fn check(message: &Message<'_>) -> Result<(), DisallowedCharacter> {
    check_text(message.topic.as_str()).and(message.properties.check_text())
}
