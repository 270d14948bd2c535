//! The histories of a run, and the readers that replay them, are rewound, and have messages skipped.

use std::time::Duration;

use broker_core::History;
use broker_core::access::Login;
use fastrand::Rng;
use mqtt_codec::{QoS, Version};

use super::{Action, Behaviour, FILTERS, LEVELS, LONGEST_WAIT_SECS, Plan, some_of};
use crate::chance::Chance;
use crate::model::covers;
use crate::report::Count;

/// The one user to whom the access rules may forbid a filter.
pub(crate) const GUEST: &str = "guest";

const CRASH_TRIGGERS: [Count; 5] = [
    Count::ReplayedDeliveries,
    Count::SessionRewinds,
    Count::GroupRewinds,
    Count::DispatcherRewinds,
    Count::Skips,
];

#[derive(Debug, Clone)]
pub(crate) struct HistoryPlan {
    /// The filter of the dispatcher that starts in the history.
    pub(crate) dispatcher: &'static str,
    /// The filter that the rules forbid [`GUEST`] to read, some of the time.
    pub(crate) secret: &'static str,
    /// Whether the wall clock is right throughout, so that the model knows each message's date.
    pub(crate) is_clock_right: bool,
    pub(crate) rewinds_one_in: u32,
    pub(crate) skips_one_in: u32,
}

/// A client's only subscription, which it makes again on each connection.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reading {
    pub(crate) filter: &'static str,
    pub(crate) qos: QoS,
    pub(crate) kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain,
    /// To `$replay/POSITION/FILTER`.
    ReplayByPrefix,
    /// With the user property `replay-from`.
    ReplayByProperty,
    Shared,
}

impl Reading {
    pub(crate) fn shared_filter(self) -> String {
        format!("$share/z/{}", self.filter)
    }
}

impl Plan {
    pub(super) fn with_history(mut self, rng: &mut Rng) -> Self {
        let is_limited = rng.bool();
        let message_bytes = self.max_payload_bytes as u64 + 200;
        let is_used = |filter: &&str| self.topics.iter().any(|topic| covers(filter, topic));
        let used = Vec::from_iter(FILTERS.into_iter().filter(is_used));
        for _ in 0..rng.pick(&[1, 1, 2]) {
            let mut filters = some_of(rng, &used);
            filters.truncate(2);
            let mut history = history(&filters);
            if is_limited {
                let keep_secs = rng.pick(&[None, Some(3), Some(LONGEST_WAIT_SECS.into())]);
                history.keep = keep_secs.map(Duration::from_secs);
                history.max_bytes = rng.pick(&[None, Some(8), Some(40)]).map(|n| n * message_bytes);
            }
            self.settings.history.push(history);
        }
        let kept = self.settings.history.iter().flat_map(|history| &history.filters);
        let is_kept = |topic| kept.clone().any(|filter| covers(filter.as_str(), topic));
        let meets_history =
            |filter: &&str| self.topics.iter().any(|topic| covers(filter, topic) && is_kept(topic));
        let filters = Vec::from_iter(FILTERS.into_iter().filter(meets_history));

        for _ in 0..rng.u8(1..4) {
            self.clients.push(Behaviour::reader(rng, &filters));
        }
        let (filter, qos) = (rng.pick(&filters), rng.pick(&LEVELS[1..]));
        for _ in 0..rng.u8(..3) {
            let reading = Some(Reading { filter, qos, kind: Kind::Shared });
            let mut member = Behaviour { reading, ..Behaviour::reader(rng, &filters) };
            member.login = Login::Unchecked;
            member.keep_session();
            self.clients.push(member);
        }

        let is_clock_right = rng.one_in(3);
        if is_clock_right {
            use Action::{WallClockAdvances, WallClockIsSet, WallClockRewinds};
            let steps = [WallClockAdvances, WallClockIsSet, WallClockRewinds];
            self.weights.retain(|(action, _)| !steps.contains(action));
            self.sets_clock_one_in = 0;
        }
        self.weights.push((Action::OperatorActs, rng.pick(&[60, 200])));
        if rng.one_in(3) {
            self.crash_after = Some(rng.pick(&CRASH_TRIGGERS));
        }
        self.history = Some(HistoryPlan {
            dispatcher: rng.pick(&filters),
            secret: rng.pick(&FILTERS[1..]),
            is_clock_right,
            rewinds_one_in: rng.pick(&[0, 1, 1, 5]),
            skips_one_in: rng.pick(&[0, 1, 5]),
        });
        self
    }
}

impl Behaviour {
    fn reader(rng: &mut Rng, filters: &[&'static str]) -> Self {
        let any = Self::new(rng, false);
        let kinds = [Kind::Plain, Kind::ReplayByPrefix, Kind::ReplayByProperty];
        let kind = rng.pick(&kinds[..if any.version == Version::V5 { 3 } else { 2 }]);
        Self {
            reading: Some(Reading { filter: rng.pick(filters), qos: rng.pick(&LEVELS), kind }),
            login: if rng.one_in(3) { Login::User(GUEST.into()) } else { any.login.clone() },
            filters: Vec::new(),
            resubscribes_one_in: 0,
            limits_packets_one_in: 0,
            ..any
        }
    }
}

pub(super) fn history(filters: &[&str]) -> History {
    History::new(filters.iter().map(|filter| filter.parse().expect("the filter is valid")))
}
