//! Rewinding a dispatcher into the history.
//!
//! A dispatcher has a checkpoint in each topic, so the history is first searched for its topics.
//! Each one that is found has its checkpoint moved back. What follows is an ordinary backlog, which
//! is counted and pinned. A search that a crash cuts short goes on at the next start.

use std::ops::Range;

use mqtt_codec::Topic;
use segment_store::Offset;

use crate::context::Context;
use crate::delivery::{Dispatcher, Dispatching, TopicQueue};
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
    let State { cx, dispatching, .. } = state;
    let Some(Dispatcher { definition, .. }) = dispatching.dispatchers.get(id) else {
        return Coverage::Nothing;
    };
    let (replay, coverage) =
        cx.plan_replay(Some(&topics_of(definition)), position, cx.journal.next_offset());
    if coverage == Coverage::Nothing {
        return coverage;
    }
    if coverage != Coverage::Whole {
        cx.report_history_gap(Subject::dispatcher(&definition.name), coverage);
    }
    dispatching.provenances.note_rewind(&mut cx.journal, id, replay.range.clone());
    start_over(cx, dispatching, id, Some(replay));
    coverage
}

/// Sends again what the dispatcher has finished within `lost`: from its topic queues as far as they
/// still reach back, and from the history.
pub(super) fn resend(state: &mut State, id: DispatcherId, lost: Range<Offset>) -> Coverage {
    let State { cx, dispatching, .. } = state;
    let Some(Dispatcher { definition, rewind, .. }) = dispatching.dispatchers.get(id) else {
        return Coverage::Nothing;
    };
    // This search takes the place of any that is under way.
    let from = rewind.as_ref().map_or(lost.start, |search| search.range.start.min(lost.start));
    let (replay, coverage) =
        cx.plan_replay(Some(&topics_of(definition)), Position::Offset(from.get()), lost.end);
    let coverage = if cx.has_topic_index { coverage } else { Coverage::Nothing };
    start_over(cx, dispatching, id, (coverage != Coverage::Nothing).then_some(replay));

    let Dispatching { topics, dispatchers, .. } = dispatching;
    for (queue, topic) in topics.iter_mut() {
        let start = topic.start().max(lost.start);
        let Some(past) = finished_part(topic, id, start..lost.end) else { continue };
        topic.rewind(id, past);
        topic.record(queue, &mut cx.journal);
        for woken in topic.wake_readers() {
            dispatchers.schedule(woken, queue, cx.journal.next_offset());
        }
    }
    coverage
}

/// The part of `range` that a dispatcher has been through in `topic`, if any.
fn finished_part(
    topic: &mut TopicQueue,
    id: DispatcherId,
    range: Range<Offset>,
) -> Option<Range<Offset>> {
    let reader = topic.reader(id)?;
    let end = reader.checkpoint().max(reader.reader.rewound_below()).min(range.end);
    (range.start < end).then_some(range.start..end)
}

/// Makes the turns under way stale, and has the history searched for the topics in `replay`.
fn start_over(
    cx: &mut Context,
    Dispatching { dispatchers, .. }: &mut Dispatching,
    id: DispatcherId,
    replay: Option<Replay>,
) {
    let Some(Dispatcher { definition, schedule, .. }) = dispatchers.get_mut(id) else { return };
    // New idempotency keys, or a consumer that remembers the old ones would ignore the rewind.
    definition.seed = definition.seed.wrapping_add(1);
    cx.journal.append(&Record::Dispatch(DispatchChange::Dispatcher(definition.clone())));
    cx.journal.append(&Record::Dispatch(DispatchChange::Rewinding(id, replay.clone())));
    schedule.pages.clear();
    dispatchers.apply_rewind(id, replay);
}

/// Starts the search of each rewind whose part of the log has become durable.
pub(crate) fn start_scans(cx: &mut Context, Dispatching { dispatchers, .. }: &mut Dispatching) {
    for id in std::mem::take(&mut dispatchers.to_scan) {
        let Some(dispatcher) = dispatchers.get(id) else { continue };
        let Some(Replay { range, since, .. }) = &dispatcher.rewind else { continue };
        // A rewind records its new seed at `range.end`. No key may be made from that until it is
        // durable, or the next rewind after a crash would make the same keys.
        if range.end >= cx.journal.durable() {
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
    let Dispatching { topics, dispatchers, provenances, .. } = dispatching;
    let Some(topic) = topics.get_mut(queue) else { return };
    // A resend leaves the backlog as it is, so that the two can be told apart.
    let is_resend = provenances.get(id).is_some_and(|known| known.resent_below == past.end);
    let past = if is_resend { finished_part(topic, id, past) } else { Some(past) };
    let Some(past) = past else { return };
    topic.rewind(id, past);
    topic.record(queue, journal);
    for woken in topic.wake_readers() {
        dispatchers.schedule(woken, queue, journal.next_offset());
    }
}
