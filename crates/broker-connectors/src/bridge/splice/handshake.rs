//! Finding out whether the remote session is still this store's, and keeping it recognisable.
//!
//! No message or acknowledgement goes out before the verdict. If the session has changed, both sides
//! forget the QoS 2 packet ids that they held, so what was on its way is repeated and not lost. The
//! new token is placed only after that, so a connection that finds it has nothing left to undo.

use std::time::{Duration, Instant};

use broker_core::dispatch::Markers;
use mqtt_client::Error;
use mqtt_codec::{QoS, SubAck, SubscribeOptions, Version};

use super::inbound::Inbound;
use super::marker::{self, Finding, Probe};
use super::requests::{Request, Requests};
use super::{Commit, Ends, Shared};
use crate::dispatcher::random_seed;

/// The token is replaced once this many messages have crossed, or any have and it is this old. A
/// backup that is newer than the token passes for the session itself.
pub(super) const TOKEN_MESSAGES: u64 = 256;
pub(super) const TOKEN_AGE: Duration = Duration::from_secs(60);
/// Some brokers hang up on a subscription that they forbid. One that has done so this many times, and
/// has never taken a marker, is offered them only once in so many connections.
const HANGUPS_BEFORE_GIVING_UP: u32 = 3;
const CONNECTIONS_BETWEEN_OFFERS: u32 = 16;

pub(super) struct Handshake {
    step: Step,
    uses_markers: bool,
    is_raised: bool,
    is_open: bool,
    /// When the token was drawn, and how many messages had crossed by then.
    drawn: (Instant, u64),
    deadline: Option<Instant>,
}

enum Step {
    Start,
    /// The probe is sent once it is on record.
    Recording(Probe, Commit),
    Probing(Probe),
    /// The core may still be forgetting packet ids.
    Judged,
    /// The new token is placed once it is on record.
    Drawn(Commit),
    Placed,
}

/// Why the packet ids in the remote session cannot be trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Change {
    /// It is not known to be this store's.
    Foreign,
    Restored,
    Cloned,
    Unverifiable,
}

/// How the remote broker has taken to markers in this run.
#[derive(Default)]
pub(super) struct MarkerSupport {
    is_proven: bool,
    failures: u32,
    has_warned: bool,
}

impl MarkerSupport {
    fn should_offer(&mut self) -> bool {
        let is_due = self.is_proven
            || self.failures < HANGUPS_BEFORE_GIVING_UP
            || self.failures.is_multiple_of(CONNECTIONS_BETWEEN_OFFERS);
        self.failures += u32::from(!is_due);
        is_due
    }

    fn warn_once(&mut self, cause: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                cause,
                "this bridge cannot notice if either broker is restored or cloned"
            );
        }
    }
}

impl Handshake {
    pub(super) fn new(shared: &mut Shared<'_>, now: Instant) -> Self {
        let support = &mut shared.memory.marker_support;
        support.is_proven |= shared.markers.tokens.iter().any(|token| token.is_placed);
        let is_v5 = shared.far.version == Version::V5;
        let uses_markers = is_v5 && support.should_offer();
        if !is_v5 {
            support.warn_once("the link is at MQTT 3.1.1, and that needs MQTT 5");
        } else if !uses_markers {
            support.warn_once("the far end hangs up on subscriptions under _holdfast/; allow them");
        }
        let (is_raised, is_open, deadline) = Default::default();
        Self { step: Step::Start, uses_markers, is_raised, is_open, drawn: (now, 0), deadline }
    }

    /// Whether messages and acknowledgements may go out.
    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn pump(
        &mut self,
        shared: &mut Shared<'_>,
        requests: &mut Requests,
        inbound: &mut Inbound,
        ends: &mut impl Ends,
        now: Instant,
    ) {
        self.deadline = None;
        loop {
            self.step = match std::mem::replace(&mut self.step, Step::Placed) {
                Step::Start => self.start(shared, inbound, ends),
                Step::Recording(probe, commit) if ends.is_committed(commit) => {
                    match requests.unsubscribe(Request::Probe, &probe.filters(), ends) {
                        Ok(()) => Step::Probing(probe),
                        Err(_) => self.judge(shared, inbound, Finding::Unreadable, 0),
                    }
                }
                // A crash could bring back the ids that the core has yet to forget durably.
                Step::Judged if !inbound.is_forgetting() => self.draw(shared, ends, now),
                Step::Drawn(commit) if ends.is_committed(commit) => {
                    self.open(shared, ends);
                    self.place(shared, requests, ends);
                    Step::Placed
                }
                Step::Placed if self.is_token_due(shared, requests, now) => {
                    self.draw(shared, ends, now)
                }
                waiting => break self.step = waiting,
            };
        }
        if self.is_open && !self.uses_markers && shared.stale_ids.is_answered() {
            claim_ids(shared);
        }
    }

    pub(super) fn handle_probe(
        &mut self,
        shared: &mut Shared<'_>,
        inbound: &mut Inbound,
        ack: &SubAck<'_>,
    ) {
        let Step::Probing(probe) = &self.step else { return };
        let (finding, generation) = probe.read(&mut shared.markers, &ack.reasons);
        self.step = self.judge(shared, inbound, finding, generation);
    }

    pub(super) fn handle_placed(&mut self, shared: &mut Shared<'_>, ack: &SubAck<'_>) {
        let refusal = ack.reasons.iter().find(|reason| reason.is_error());
        marker::note_answer(&mut shared.markers, refusal.is_none());
        let support = &mut shared.memory.marker_support;
        support.is_proven = true;
        if let Some(reason) = refusal {
            support.warn_once(&format!("the far end refuses filters under _holdfast/: {reason}"));
        }
        shared.memory.doubt.note_token_placed();
        shared.is_unrecorded = true;
        claim_ids(shared);
    }

    pub(super) fn handle_erased(&mut self, shared: &mut Shared<'_>) {
        marker::note_erased(&mut shared.markers);
        shared.is_unrecorded = true;
    }

    pub(super) fn handle_end(&self, shared: &mut Shared<'_>, requests: &Requests, cause: &Error) {
        let is_hangup = matches!(cause, Error::Closed | Error::Io(_) | Error::Disconnected(_));
        shared.memory.marker_support.failures +=
            u32::from(is_hangup && requests.is_about_markers());
    }

    fn start(
        &mut self,
        shared: &mut Shared<'_>,
        inbound: &mut Inbound,
        ends: &mut impl Ends,
    ) -> Step {
        shared.memory.is_subscribed &= shared.far.has_session && shared.far.is_unbroken;
        if std::mem::take(&mut shared.memory.has_new_id) && shared.far.has_session {
            // An earlier CONNECT of this run began it, and its answer was lost.
            claim_ids(shared);
        }
        if !shared.far.has_session {
            start_afresh(shared, inbound);
            Step::Judged
        } else if self.uses_markers {
            let probe = Probe::begin(&mut shared.markers);
            Step::Recording(probe, commit(shared, ends))
        } else {
            self.judge(shared, inbound, Finding::Unreadable, 0)
        }
    }

    fn judge(
        &mut self,
        shared: &mut Shared<'_>,
        inbound: &mut Inbound,
        finding: Finding,
        generation: u32,
    ) -> Step {
        let change = match finding {
            Finding::Intact => None,
            _ if !shared.session.has_own_ids => Some(Change::Foreign),
            Finding::Unmarked | Finding::Unreadable => None,
            Finding::Missing => Some(Change::Restored),
            Finding::Overwritten => Some(Change::Cloned),
            Finding::Spent => Some(Change::Unverifiable),
        };
        match change {
            Some(change) => distrust(shared, inbound, change),
            None if finding == Finding::Intact => {
                shared.stale_ids.doubt_recent(&mut shared.memory.doubt)
            }
            None => shared.stale_ids.doubt_unused(&mut shared.memory.doubt),
        }
        if finding == Finding::Unreadable {
            let cause = "the far end does not say whether filters under _holdfast/ were subscribed";
            shared.memory.marker_support.warn_once(cause);
            self.uses_markers = false;
            // No token will be placed, so those that there are would go out of date.
            marker::disown(&mut shared.markers.tokens);
            shared.memory.doubt.note_token_placed();
        } else if finding != Finding::Intact {
            marker::raise_generation(&mut shared.markers, generation, random_seed());
            self.is_raised = true;
        }
        shared.is_unrecorded = true;
        Step::Judged
    }

    fn draw(&mut self, shared: &mut Shared<'_>, ends: &mut impl Ends, now: Instant) -> Step {
        if !self.uses_markers {
            self.open(shared, ends);
            return Step::Placed;
        }
        marker::draw_token(&mut shared.markers, random_seed());
        self.drawn = (now, shared.crossed);
        Step::Drawn(commit(shared, ends))
    }

    fn open(&mut self, shared: &mut Shared<'_>, ends: &mut impl Ends) {
        shared.stale_ids.release_due(ends);
        self.is_open = true;
    }

    fn place(&mut self, shared: &mut Shared<'_>, requests: &mut Requests, ends: &mut impl Ends) {
        let placed = marker::filters_to_place(&shared.markers);
        let erased = marker::filters_to_erase(&shared.markers, std::mem::take(&mut self.is_raised));
        let options = SubscribeOptions::new(QoS::AtMostOnce);
        let mut sent = requests.subscribe(Request::PlaceMarkers, &placed, options, ends);
        if sent.is_ok() && !erased.is_empty() {
            sent = requests.unsubscribe(Request::EraseMarkers, &erased, ends);
        }
        if let Err(cause) = sent {
            shared.memory.marker_support.warn_once(&cause.to_string());
            marker::disown(&mut shared.markers.tokens);
            (self.uses_markers, shared.is_unrecorded) = (false, true);
        }
    }

    /// If it is not due yet, this sets the deadline.
    fn is_token_due(&mut self, shared: &Shared<'_>, requests: &Requests, now: Instant) -> bool {
        let (expires_at, crossed) = (self.drawn.0 + TOKEN_AGE, shared.crossed - self.drawn.1);
        if !self.uses_markers || crossed == 0 || requests.is_about_markers() {
            return false;
        }
        let is_due = crossed >= TOKEN_MESSAGES || expires_at <= now;
        self.deadline = (!is_due).then_some(expires_at);
        is_due
    }
}

fn commit(shared: &mut Shared<'_>, ends: &mut impl Ends) -> Commit {
    shared.is_unrecorded = true;
    shared.record(ends);
    ends.commit()
}

/// From here on, each id that the remote broker holds is this store's or is known to be in doubt.
fn claim_ids(shared: &mut Shared<'_>) {
    shared.is_unrecorded |= !std::mem::replace(&mut shared.session.has_own_ids, true);
}

/// The remote broker has no session for the bridge.
fn start_afresh(shared: &mut Shared<'_>, inbound: &mut Inbound) {
    if shared.session.has_own_ids {
        shared.news.restores += 1;
        shared.complain(
            "the far end has lost this bridge's session, and whatever waited in it: it was wiped \
             or replaced, or it lets sessions expire"
                .into(),
        );
    }
    shared.news.repeats += shared.stale_ids.count_resends();
    shared.stale_ids.doubt_none(&mut shared.memory.doubt);
    inbound.forget_receipts(shared);
    shared.session.filters.clone_from(&shared.plan.mapping.remote_filters);
    (shared.session.has_own_ids, shared.markers) = (true, Markers::default());
    shared.memory.echoes.clear();
    shared.is_unrecorded = true;
}

/// Gives up exactly-once for what was on its way in either direction, and says why.
fn distrust(shared: &mut Shared<'_>, inbound: &mut Inbound, change: Change) {
    // Only Holdfast compresses, and it passes a message on at once. A clone releases its own ids.
    let needs_sweep = !shared.far.is_compressed
        && change != Change::Cloned
        && !shared.plan.mapping.local_filters.is_empty();
    shared.stale_ids.doubt_all(&mut shared.memory.doubt, needs_sweep);
    shared.news.repeats += shared.stale_ids.count_resends();
    inbound.forget_receipts(shared);
    (shared.session.has_own_ids, shared.memory.is_subscribed) = (false, false);
    shared.memory.suspicion.clear();
    let client_id = &shared.session.client_id;
    let finding = match change {
        Change::Foreign => format!(
            "the far end has a session {client_id:?} that this store did not leave there; what was \
             on its way may arrive twice"
        ),
        Change::Restored => {
            shared.news.restores += 1;
            shared.memory.repeats_end = Some(shared.log_end);
            format!(
                "the far end's session {client_id:?} is not as this bridge left it: either broker \
                 was restored from a backup, or this data folder was copied; messages may arrive \
                 twice, and a restored broker lacks what it took after its backup"
            )
        }
        Change::Cloned => {
            (shared.news.clones, shared.is_cloned) = (shared.news.clones + 1, true);
            format!(
                "another bridge uses the far end's session {client_id:?}, such as a clone of this \
                 data folder; messages may arrive twice, and each incoming one reaches only one of \
                 the two; give each its own client_id"
            )
        }
        Change::Unverifiable => format!(
            "{} connections in a row were cut before the far end's session {client_id:?} could be \
             checked; what was on its way may arrive twice",
            marker::COPIES,
        ),
    };
    shared.complain(finding);
}
