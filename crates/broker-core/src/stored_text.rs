//! Warning about stored messages whose topic or properties make subscribers disconnect.
//!
//! Such text is now refused, but format version 1 stored it. Those messages were acknowledged, so
//! they are kept and delivered. Each start scans the waiting messages in the background, until a
//! scan finds none and writes a `TextChecked` record.

use std::collections::BTreeMap;

use segment_store::{Offset, QueueId};

use crate::ids::RETAINED_QUEUE;
use crate::log::Record;
use crate::mqtt::State;
use crate::reader::{MAX_NAMED, TextFinding, TextScan};

/// Checks the wills at once, and starts the scan of the log.
pub(crate) fn start(state: &mut State) {
    let mut scan = TextScan::default();
    for (client, will) in state.wills.iter() {
        if let Err(cause) = will.message(state.cx.clock.now()).check_text() {
            let (client_id, topic) = (&client.client_id, will.topic.as_str());
            tracing::warn!(?client_id, ?topic, %cause, "a stored will has text that is now refused");
            scan.unnamed += 1;
        }
    }
    let mut starts = BTreeMap::<QueueId, Offset>::new();
    let mut add = |queue, start: Offset| {
        starts.entry(queue).and_modify(|known| *known = start.min(*known)).or_insert(start);
    };
    let mut readers = state.readers();
    for id in readers.ids() {
        let checkpoint =
            readers.get(id).and_then(|reader| reader.behind_at()).unwrap_or(Offset::MAX);
        for backlog in readers.backlogs(id, checkpoint) {
            add(backlog.queue, backlog.start);
        }
        for (queue, offset) in readers.unacknowledged(id) {
            scan.unread.push((queue, offset..offset.next()));
        }
    }
    scan.retained.extend(state.retained.iter().map(|(_, message)| message.offset));
    scan.retained.sort_unstable();
    scan.retained.first().into_iter().for_each(|first| add(RETAINED_QUEUE, *first));
    let end = state.cx.journal.durable();
    scan.unread.extend(starts.into_iter().map(|(queue, start)| (queue, start..end)));
    handle_run(state, scan);
}

/// Continues the scan after one run of it, or reports its findings if it is finished.
pub(crate) fn handle_run(state: &mut State, scan: TextScan) {
    if !scan.unread.is_empty() {
        return state.cx.fetches.start_text_scan(scan);
    }
    for TextFinding { topic, cause, is_retained } in scan.named.values() {
        if *is_retained {
            tracing::warn!(?topic, %cause, "a retained message has text that is now refused; delete it, or subscribers may disconnect");
        } else {
            tracing::warn!(?topic, %cause, "a queued message has text that is now refused; if its subscriber disconnects, drop that session");
        }
    }
    if scan.named.len() == MAX_NAMED && scan.unnamed > 0 {
        tracing::warn!(count = scan.unnamed, "more stored messages have text that is now refused");
    }
    if scan.named.is_empty() && scan.unnamed == 0 {
        state.is_text_checked = true;
        state.cx.journal.append(&Record::TextChecked);
    }
}
