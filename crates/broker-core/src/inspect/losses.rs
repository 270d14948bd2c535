//! Explaining what may have been lost with damaged records.
//!
//! A lost record cannot be read, but the index may still know its queues, and the surviving records
//! say who those queues belong to. A record with no queue was a change of state.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use foldhash::HashMap;
use itertools::Itertools;
use segment_store::{Error, Finding, Inspection, Loss, Offset, QueueId};

use crate::ids::{RETAINED_QUEUE, SessionNumber};
use crate::log::{BridgeChange, DispatchChange, Record, SessionChange};

/// A line shows this many names, and counts the rest.
const NAMES_SHOWN: usize = 5;

const STATE: &str = "changes to sessions, subscriptions, QoS 2 exchanges, wills, groups or \
                     dispatchers: each may be undone, and messages may be delivered again";
const SUPERSEDED: &str = "changes of state that a later snapshot supersedes: at worst a session, \
                        subscription, will or retained message that they ended is back";

/// The owners of the queues that lost records.
#[derive(Default)]
struct Owners {
    queues: HashMap<QueueId, Owner>,
    /// The topic of each lost retained message, by offset, if it is known.
    retained: HashMap<Offset, Option<String>>,
    client_ids: HashMap<SessionNumber, String>,
}

enum Owner {
    Unknown,
    Filter(String, BTreeSet<Offset>),
    Topic(String),
    DeadLetters,
    History(String),
}

/// For each of `losses`, lines of text on what it may have cost. Pass all the losses of `log`.
pub fn explain_losses(log: &Inspection, losses: &[Loss]) -> Result<Vec<Vec<String>>, Error> {
    if losses.is_empty() {
        return Ok(Vec::new());
    }
    let mut owners = Owners::of(losses);
    log.scan(|finding| {
        if let Finding::Record(raw, _) = finding
            && raw.offset() >= log.replay_start()
            && let Some(record) = Record::decode(raw.body())
        {
            owners.learn(raw, &record);
        }
        ControlFlow::Continue(())
    })?;
    let whole_snapshot = log.snapshot().filter(|snapshot| {
        let mut lost = losses.iter().map(|loss| loss.corruption.offsets());
        lost.all(|lost| lost.end <= snapshot.start || snapshot.end <= lost.start)
    });
    let superseded_below = whole_snapshot.map_or(Offset::ZERO, |snapshot| snapshot.start);
    let explain = |loss| owners.explain(loss, log.replay_start(), superseded_below);
    Ok(losses.iter().map(explain).collect())
}

impl Owners {
    fn of(losses: &[Loss]) -> Self {
        let mut owners = Self::default();
        for &(offset, queue) in losses.iter().filter_map(|loss| loss.queues.as_ref()).flatten() {
            owners.queues.insert(queue, Owner::Unknown);
            if queue == RETAINED_QUEUE {
                owners.retained.insert(offset, None);
            }
        }
        owners
    }

    fn learn(&mut self, raw: segment_store::Record<'_>, record: &Record<'_>) {
        match record {
            Record::SessionOpened(number, client_id, _) => {
                self.client_ids.insert(*number, (*client_id).into());
            }
            Record::SessionEnded(number) => drop(self.client_ids.remove(number)),
            Record::Session(number, SessionChange::Subscribed(subscription)) => {
                self.learn_filter(subscription.filter.as_str(), Some(*number));
            }
            Record::Session(number, SessionChange::Unsubscribed(queue)) => {
                if let Some(Owner::Filter(_, sessions)) = self.queues.get_mut(queue) {
                    sessions.remove(&number.0);
                }
            }
            Record::Session(number, SessionChange::Narrowed(_, Some(feeds))) => {
                for feed in feeds {
                    let Some(scope) = &feed.scope else { continue };
                    self.learn_queue(feed.queue, scope.filter.as_str(), Some(*number));
                }
            }
            Record::Histories(histories) => {
                for history in histories {
                    let filters =
                        history.filters.iter().map(|(filter, _)| format!("{:?}", filter.as_str()));
                    let owner = Owner::History(filters.collect::<Vec<_>>().join(", "));
                    self.queues.entry(history.queue).and_modify(|known| *known = owner);
                }
            }
            Record::Group(group) => self.learn_filter(group.filter.as_str(), None),
            Record::Retained(topic, message) => {
                if let Some(name) = self.retained.get_mut(&message.offset) {
                    *name = Some(topic.as_str().into());
                }
            }
            Record::Dispatch(DispatchChange::Topic(progress)) => {
                let name = progress.name.as_ref();
                let owner =
                    name.map_or(Owner::DeadLetters, |name| Owner::Topic(name.as_str().into()));
                self.queues.entry(progress.queue).and_modify(|known| *known = owner);
            }
            Record::Dispatch(DispatchChange::Letters(queue, _)) => self.learn_letters(*queue),
            Record::Dispatch(DispatchChange::DeadLetter(_) | DispatchChange::DeadMessage(_))
            | Record::Forbidden(_)
            | Record::Skipped(_)
            | Record::Bridge(BridgeChange::DeadLetter(..)) => {
                raw.queues().for_each(|queue| self.learn_letters(queue));
            }
            _ => {}
        }
    }

    fn learn_filter(&mut self, filter: &str, session: Option<SessionNumber>) {
        self.learn_queue(QueueId::named(filter), filter, session);
    }

    fn learn_queue(&mut self, queue: QueueId, filter: &str, session: Option<SessionNumber>) {
        let Some(owner) = self.queues.get_mut(&queue) else { return };
        let session = session.map(|number| number.0);
        match owner {
            Owner::Filter(_, sessions) => sessions.extend(session),
            _ => *owner = Owner::Filter(filter.into(), session.into_iter().collect()),
        }
    }

    fn learn_letters(&mut self, queue: QueueId) {
        self.queues.entry(queue).and_modify(|owner| *owner = Owner::DeadLetters);
    }

    fn explain(&self, loss: &Loss, replay_start: Offset, superseded_below: Offset) -> Vec<String> {
        let lost = loss.corruption.offsets();
        let replayed = lost.start.max(replay_start)..lost.end;
        let postings = loss.queues.as_deref().unwrap_or_default();
        let mut by_queue = BTreeMap::<QueueId, Vec<Offset>>::new();
        for &(offset, queue) in postings {
            by_queue.entry(queue).or_default().push(offset);
        }
        let mut lines = Vec::new();
        for (queue, offsets) in &by_queue {
            if *queue == RETAINED_QUEUE {
                lines.extend(self.explain_retained(offsets, replay_start));
            } else {
                lines.extend(self.explain_queue(*queue, offsets.len(), !replayed.is_empty()));
            }
        }
        if loss.queues.is_none() {
            lines.push("messages of any kind: no index is left to say whose".into());
        }
        let messages = postings.iter().map(|(offset, _)| offset).dedup();
        let messages = messages.filter(|offset| replayed.contains(offset)).count() as u64;
        if messages < replayed.end.get().saturating_sub(replayed.start.get()) {
            lines.push(if lost.end <= superseded_below { SUPERSEDED } else { STATE }.into());
        }
        lines
    }

    fn explain_queue(&self, queue: QueueId, count: usize, is_replayed: bool) -> Option<String> {
        let messages = if count == 1 { "1 message".into() } else { format!("{count} messages") };
        match &self.queues[&queue] {
            Owner::Filter(filter, sessions) => {
                let client_ids =
                    sessions.iter().filter_map(|n| self.client_ids.get(&SessionNumber(*n)));
                let sessions =
                    list(client_ids).map(|names| format!(", to which {names} subscribed"));
                let sessions = sessions.unwrap_or_default();
                Some(format!("{messages} for the filter {filter:?}{sessions}"))
            }
            Owner::Topic(topic) => Some(format!("{messages} in the queue of the topic {topic:?}")),
            Owner::History(filters) => Some(format!("{messages} in the history of {filters}")),
            Owner::DeadLetters => Some(format!("{messages} among the dead letters")),
            // Before the snapshot, a queue with no known owner had no reader, so nothing is lost.
            Owner::Unknown => is_replayed.then(|| format!("{messages} in the queue {queue}")),
        }
    }

    fn explain_retained(&self, offsets: &[Offset], replay_start: Offset) -> Vec<String> {
        let topic = |offset| self.retained.get(offset).and_then(Option::as_ref);
        let named = list(offsets.iter().filter_map(topic));
        let has_unnamed =
            offsets.iter().any(|offset| *offset >= replay_start && topic(offset).is_none());
        let unnamed =
            "recent changes to retained messages: a topic may have an older value, or none";
        let named = named.map(|topics| format!("the retained message of {topics}"));
        named.into_iter().chain(has_unnamed.then(|| unnamed.into())).collect()
    }
}

/// Joins names, quoted because they are users' text. Returns `None` if there are none.
fn list<'a>(mut names: impl Iterator<Item = &'a String>) -> Option<String> {
    let shown = names.by_ref().take(NAMES_SHOWN).map(|name| format!("{name:?}")).join(", ");
    match names.count() {
        0 => (!shown.is_empty()).then_some(shown),
        more => Some(format!("{shown} and {more} more")),
    }
}
