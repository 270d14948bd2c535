//! Rewinding a dispatcher into the history.
//!
//! A dispatcher has a checkpoint in each topic, so the history is first searched for its topics.
//! Each one that is found has its checkpoint moved back. What follows is an ordinary backlog, which
//! is counted and pinned. A search that a crash cuts short goes on at the next start.

use std::ops::Range;

use mqtt_codec::Topic;
use segment_store::Offset;

use crate::context::Context;
use crate::delivery::Dispatching;
use crate::event::Subject;
use crate::history::Coverage;
use crate::ids::DispatcherId;
use crate::log::{Definition, DispatchChange, Record, Replay, Selection, Topics};
use crate::mqtt::{self, State};
use crate::position::Position;
use crate::reader::TopicScan;

pub(crate) fn topics_of(definition: &Definition) -> Topics {
    Topics { filters: definition.filters.clone(), patterns: definition.patterns.clone() }
}

/// Begins a rewind, unless no history has any of the dispatcher's topics.
pub(crate) fn begin(state: &mut State, id: DispatcherId, position: Position) -> Coverage {
    let State { cx, dispatching: Dispatching { dispatchers, .. }, .. } = state;
    let Some(dispatcher) = dispatchers.get_mut(id) else { return Coverage::Nothing };
    let definition = &mut dispatcher.definition;
    let (replay, coverage) =
        cx.plan_replay(Some(&topics_of(definition)), position, cx.journal.next_offset());
    if coverage == Coverage::Nothing {
        return coverage;
    }
    if coverage != Coverage::Whole {
        cx.report_history_gap(Subject::dispatcher(&definition.name), coverage);
    }
    // New idempotency keys, or a consumer that remembers the old ones would ignore the rewind.
    definition.seed = definition.seed.wrapping_add(1);
    cx.journal.append(&Record::Dispatch(DispatchChange::Dispatcher(definition.clone())));
    cx.journal.append(&Record::Dispatch(DispatchChange::Rewinding(id, Some(replay.clone()))));
    dispatcher.schedule.pages.clear();
    dispatchers.apply_rewind(id, Some(replay));
    coverage
}

/// Starts the search of each rewind whose part of the log has become durable.
pub(crate) fn start_scans(cx: &mut Context, Dispatching { dispatchers, .. }: &mut Dispatching) {
    for id in std::mem::take(&mut dispatchers.to_scan) {
        let Some(dispatcher) = dispatchers.get(id) else { continue };
        let Some(Replay { range, since, .. }) = &dispatcher.rewind else { continue };
        if range.end > cx.journal.durable() {
            dispatchers.to_scan.insert(id);
            continue;
        }
        let (topics, seed) = (topics_of(&dispatcher.definition), dispatcher.definition.seed);
        let selection = cx.histories.select(Some(topics), *since..Selection::ALL_TIMES.end);
        let (unread, found, seen) = (range.clone(), Vec::new(), Default::default());
        let scan = TopicScan { dispatcher: id, seed, selection, unread, found, seen };
        cx.fetches.start_topic_scan(scan.into());
    }
}

/// Rewinds the topics that a search has found, and goes on with it.
pub(crate) fn handle_scan(state: &mut State, mut scan: Box<TopicScan>) {
    let (id, State { cx, dispatching, .. }) = (scan.dispatcher, &mut *state);
    let current =
        dispatching.dispatchers.get(id).filter(|found| found.definition.seed == scan.seed);
    let Some(dispatcher) = current else { return };
    let Some(mut replay) = dispatcher.rewind.clone() else { return };
    let (topics, name) = (topics_of(&dispatcher.definition), dispatcher.definition.name.clone());
    if let Some(left) = cx.histories.find_gap(Some(&topics), &mut replay, &cx.calendar) {
        cx.report_history_gap(Subject::dispatcher(&name), left);
    }
    for (topic, first) in std::mem::take(&mut scan.found) {
        if mqtt::lacks_memory_to_queue(state, topic.as_topic()) {
            mqtt::report_no_memory(&mut state.cx, "to rewind a dispatcher in any more topics");
            state.cx.report_history_gap(Subject::dispatcher(&name), Coverage::SomeTopics);
            scan.unread.start = scan.unread.end;
            break;
        }
        rewind_topic(state, id, topic.as_topic(), first..replay.range.end);
    }
    let State { cx, dispatching: Dispatching { dispatchers, .. }, .. } = state;
    let Some(dispatcher) = dispatchers.get_mut(id) else { return };
    replay.range.start = scan.unread.start;
    if replay.range.is_empty() {
        dispatcher.rewind = None;
        cx.journal.append(&Record::Dispatch(DispatchChange::Rewinding(id, None)));
        dispatchers.scheduled.insert(id);
    } else {
        dispatcher.rewind = Some(replay);
        cx.fetches.start_topic_scan(scan);
    }
}

fn rewind_topic(state: &mut State, id: DispatcherId, topic: Topic<'_>, past: Range<Offset>) {
    let State { cx: Context { journal, .. }, dispatching, router, .. } = state;
    let mut matching = Vec::new();
    router.dispatchers.collect(topic, &mut matching);
    let queue = dispatching.open_queue(journal, topic, &matching);
    let Dispatching { topics, dispatchers, .. } = dispatching;
    let Some(topic) = topics.get_mut(queue) else { return };
    topic.rewind(id, past);
    topic.record(queue, journal);
    for woken in topic.wake_readers() {
        dispatchers.schedule(woken, queue, journal.next_offset());
    }
}
