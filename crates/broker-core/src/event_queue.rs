//! Events on their way out, and the most recent ones.
//!
//! Code at any depth adds events here, and they are published once the packet or timer that caused
//! them has been handled in full. What can happen once for each message is summed, and what a client
//! can repeat at will has a budget. The events that a budget leaves out are counted in a later one.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::{Duration, SystemTime};

use crate::budget::Budget;
use crate::event::{ClientEvent, Detail, Request, Subject, Why};
use crate::ids::ConnectionId;

/// Refused logins have one such budget, and all other refusals share another.
const REFUSALS: Budget = Budget::new(50, 500);
const SUBSCRIPTIONS: Budget = Budget::new(20_000, 50_000);
/// An event counts once more against its budget for each so many bytes of a client's text.
const TEXT_BYTES_PER_COST: usize = 512;
const SUM_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SUMS: usize = 16_384;
const MAX_RECENT: usize = 4096;
const MAX_RECENT_TEXT_BYTES: usize = 1 << 20;

const TOO_MANY: Why = Why::new("events_left_out", "there were too many events to publish each");

#[derive(Debug)]
pub(crate) struct EventQueue {
    /// The events to publish, oldest first.
    pub(crate) pending: Vec<ClientEvent>,
    /// Drops and refused publishes since the last interval, by client, cause, and which of the two.
    sums: BTreeMap<(Subject, &'static str, bool), Detail>,
    since_sums: Duration,
    /// The connections that may have `unreported_drops`.
    pub(crate) slow_connections: Vec<ConnectionId>,
    logins: Budget,
    other_refusals: Budget,
    subscriptions: Budget,
    refusals_left_out: u64,
    others_left_out: u64,
    recent: VecDeque<ClientEvent>,
    recent_text_bytes: usize,
    /// How many events have left `recent`, which is the number of its first.
    forgotten: u64,
}

impl Default for EventQueue {
    fn default() -> Self {
        Self {
            pending: Vec::new(),
            sums: BTreeMap::new(),
            since_sums: Duration::ZERO,
            slow_connections: Vec::new(),
            logins: REFUSALS,
            other_refusals: REFUSALS,
            subscriptions: SUBSCRIPTIONS,
            refusals_left_out: 0,
            others_left_out: 0,
            recent: VecDeque::new(),
            recent_text_bytes: 0,
            forgotten: 0,
        }
    }
}

impl EventQueue {
    pub(crate) fn push(&mut self, event: ClientEvent) {
        let (budget, left_out, count) = match event.detail {
            Detail::Refused(Request::Connect, ..) => {
                (&mut self.logins, &mut self.refusals_left_out, 1)
            }
            Detail::Refused(.., count) => {
                (&mut self.other_refusals, &mut self.refusals_left_out, count)
            }
            Detail::Subscribed(..) | Detail::Unsubscribed(_) | Detail::HistoryGap(..) => {
                (&mut self.subscriptions, &mut self.others_left_out, 1)
            }
            _ => return self.pending.push(event),
        };
        if budget.spend((1 + event.text_bytes() / TEXT_BYTES_PER_COST) as u64) {
            self.pending.push(event);
        } else {
            *left_out += count;
        }
    }

    /// Adds to the next `dropped` event of this subject and cause.
    pub(crate) fn add_drops(&mut self, subject: Subject, why: Why, count: u64) {
        let has_room = self.sums.len() < MAX_SUMS;
        match self.sums.entry((subject, why.code, false)) {
            Entry::Occupied(sum) => add_to(sum.into_mut(), count),
            Entry::Vacant(sum) if has_room => _ = sum.insert(Detail::Dropped(why, count)),
            Entry::Vacant(_) => self.others_left_out += 1,
        }
    }

    /// Reports a refused publish at once if it is the interval's first of this subject and cause.
    /// Later ones are summed.
    pub(crate) fn add_refusal(
        &mut self,
        time: SystemTime,
        subject: Subject,
        why: Why,
        request: impl FnOnce() -> Request,
    ) {
        let has_room = self.sums.len() < MAX_SUMS;
        match self.sums.entry((subject, why.code, true)) {
            Entry::Occupied(sum) => match sum.into_mut() {
                sum @ Detail::Refused(.., 0) => *sum = Detail::Refused(request(), why, 1),
                sum => add_to(sum, 1),
            },
            Entry::Vacant(sum) if has_room => {
                let subject = sum.key().0.clone();
                sum.insert(Detail::Refused(Request::Any, why.clone(), 0));
                self.push(ClientEvent {
                    time,
                    subject,
                    detail: Detail::Refused(request(), why, 1),
                });
            }
            Entry::Vacant(_) => self.refusals_left_out += 1,
        }
    }

    /// Returns whether it is time for [`Self::close_sums`].
    pub(crate) fn tick(&mut self, elapsed: Duration) -> bool {
        for budget in [&mut self.logins, &mut self.other_refusals, &mut self.subscriptions] {
            budget.refill(elapsed);
        }
        self.since_sums += elapsed;
        self.since_sums >= SUM_INTERVAL
    }

    /// Turns all that has been counted into events.
    pub(crate) fn close_sums(&mut self, time: SystemTime) {
        self.since_sums = Duration::ZERO;
        for ((subject, ..), detail) in mem::take(&mut self.sums) {
            if !matches!(detail, Detail::Refused(.., 0)) {
                self.push(ClientEvent { time, subject, detail });
            }
        }
        let refusals = mem::take(&mut self.refusals_left_out);
        let others = mem::take(&mut self.others_left_out);
        let details = [
            (refusals > 0).then_some(Detail::Refused(Request::Any, TOO_MANY, refusals)),
            (others > 0).then_some(Detail::Dropped(TOO_MANY, others)),
        ];
        for detail in details.into_iter().flatten() {
            self.pending.push(ClientEvent { time, subject: Subject::default(), detail });
        }
    }

    pub(crate) fn remember(&mut self, event: ClientEvent) {
        self.recent_text_bytes += event.text_bytes();
        while (self.recent.len() >= MAX_RECENT || self.recent_text_bytes > MAX_RECENT_TEXT_BYTES)
            && let Some(oldest) = self.recent.pop_front()
        {
            self.recent_text_bytes -= oldest.text_bytes();
            self.forgotten += 1;
        }
        self.recent.push_back(event);
    }

    /// The remembered events with their numbers, newest first.
    pub(crate) fn recent(&self) -> impl Iterator<Item = (u64, &ClientEvent)> {
        let events = self.recent.iter().enumerate().rev();
        events.map(|(index, event)| (self.forgotten + index as u64, event))
    }
}

fn add_to(sum: &mut Detail, more: u64) {
    if let Detail::Refused(.., count) | Detail::Dropped(_, count) = sum {
        *count += more;
    }
}
