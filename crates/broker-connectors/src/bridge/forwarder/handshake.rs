//! Checks that the remote session is as this store left it, and renews its [markers](marker).
//!
//! No message or acknowledgement goes out until the check ends. If the session has changed, both
//! brokers release the QoS 2 packet ids that they held, so messages in flight are repeated and not
//! lost. The new token is placed only after that, so finding it proves that the release was done.

use std::time::{Duration, Instant};

use broker_core::dispatch::Markers;
use mqtt_client::Error;
use mqtt_codec::{QoS, ReasonCode, SubscribeOptions, Version};

use super::inbound::Inbound;
use super::marker::{self, Finding, Probe};
use super::requests::Request;
use super::{Commit, Context, Io};
use crate::dispatcher::random_seed;

/// The token is replaced after this many messages, or at `TOKEN_AGE` if any were forwarded. A
/// restore of a backup that has the current token goes unnoticed.
pub(super) const TOKEN_MESSAGES: u64 = 256;
pub(super) const TOKEN_AGE: Duration = Duration::from_secs(60);
/// Some brokers disconnect on a forbidden subscription. After this many disconnects with no marker
/// ever accepted, markers are tried only once in `CONNECTIONS_BETWEEN_OFFERS` connections.
const HANGUPS_BEFORE_GIVING_UP: u32 = 3;
const CONNECTIONS_BETWEEN_OFFERS: u32 = 16;

pub(super) struct Handshake {
    step: Step,
    uses_markers: bool,
    is_raised: bool,
    /// Whether messages and acknowledgements may go out.
    pub(super) is_open: bool,
    /// When the token was generated, and how many messages had been forwarded by then.
    token_birth: (Instant, u64),
    pub(super) deadline: Option<Instant>,
}

enum Step {
    Start,
    /// The probe is sent once the updated markers are durable.
    Recording(Probe, Commit),
    Probing(Probe),
    /// The check is done, but the core may still be releasing packet ids.
    Checked,
    /// The new token is subscribed once it is durable.
    NewToken(Commit),
    Placed,
}

/// Why the packet ids in the remote session cannot be trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Change {
    /// The session is not known to be this store's.
    Foreign,
    Restored,
    Cloned,
    Unverifiable,
}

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
    pub(super) fn new(cx: &mut Context<'_>, now: Instant) -> Self {
        let support = &mut cx.run.marker_support;
        support.is_proven |= cx.markers.tokens.iter().any(|token| token.is_placed);
        let is_v5 = cx.remote.version == Version::V5;
        let uses_markers = is_v5 && cx.plan.wants_markers() && support.should_offer();
        if !cx.plan.wants_markers() {
            support.has_warned = true;
            // A restore goes unnoticed, and may have taken the subscriptions with it.
            cx.run.is_subscribed &= !is_v5;
        }
        if !is_v5 {
            support.warn_once("the check needs MQTT 5, and the link uses 3.1.1");
        } else if !uses_markers {
            support.warn_once(
                "the remote broker disconnects on subscriptions under _holdfast/; allow them",
            );
        }
        let (step, token_birth) = (Step::Start, (now, 0));
        Self { step, uses_markers, is_raised: false, is_open: false, token_birth, deadline: None }
    }

    pub(super) fn pump(
        &mut self,
        cx: &mut Context<'_>,
        inbound: &mut Inbound,
        io: &mut impl Io,
        now: Instant,
    ) {
        self.deadline = None;
        loop {
            self.step = match std::mem::replace(&mut self.step, Step::Placed) {
                Step::Start => self.start(cx, inbound, io),
                Step::Recording(probe, commit) if io.is_committed(commit) => {
                    match cx.requests.unsubscribe(Request::Probe, &probe.filters(), io) {
                        Ok(()) => Step::Probing(probe),
                        Err(_) => self.judge(cx, inbound, Finding::Unreadable, 0),
                    }
                }
                // Wait until the core's releases are durable, or a crash could bring the ids back.
                Step::Checked if !inbound.is_forgetting() => self.new_token(cx, io, now),
                Step::NewToken(commit) if io.is_committed(commit) => {
                    self.open(cx, io);
                    self.place(cx, io);
                    Step::Placed
                }
                Step::Placed if self.is_token_due(cx, now) => self.new_token(cx, io, now),
                waiting => break self.step = waiting,
            };
        }
        if self.is_open && !self.uses_markers && cx.releaser.is_answered() {
            claim_ids(cx);
        }
    }

    pub(super) fn handle_probe(
        &mut self,
        cx: &mut Context<'_>,
        inbound: &mut Inbound,
        reasons: &[ReasonCode],
    ) {
        let Step::Probing(probe) = &self.step else { return };
        let (finding, generation) = probe.read(&mut cx.markers, reasons);
        self.step = self.judge(cx, inbound, finding, generation);
    }

    pub(super) fn handle_placed(&mut self, cx: &mut Context<'_>, reasons: &[ReasonCode]) {
        let refusal = reasons.iter().find(|reason| reason.is_error());
        marker::note_answer(&mut cx.markers, refusal.is_none());
        let support = &mut cx.run.marker_support;
        support.is_proven = true;
        if let Some(reason) = refusal {
            support.warn_once(&format!(
                "the remote broker refuses filters under _holdfast/: {reason}"
            ));
        }
        cx.run.stale.recent.clear();
        cx.is_unrecorded = true;
        claim_ids(cx);
    }

    pub(super) fn handle_erased(&mut self, cx: &mut Context<'_>) {
        marker::note_erased(&mut cx.markers);
        cx.is_unrecorded = true;
    }

    pub(super) fn handle_end(&self, cx: &mut Context<'_>, cause: &Error) {
        let is_hangup = matches!(cause, Error::Closed | Error::Io(_) | Error::Disconnected(_));
        cx.run.marker_support.failures += u32::from(is_hangup && cx.requests.is_about_markers());
    }

    fn start(&mut self, cx: &mut Context<'_>, inbound: &mut Inbound, io: &mut impl Io) -> Step {
        cx.run.is_subscribed &= cx.remote.has_session && cx.remote.is_unbroken;
        if std::mem::take(&mut cx.run.has_new_id) && cx.remote.has_session {
            // An earlier CONNECT of this run created the session, and its CONNACK was lost.
            claim_ids(cx);
        }
        if !cx.remote.has_session {
            reset_session(cx, inbound);
            Step::Checked
        } else if self.uses_markers {
            let probe = Probe::begin(&mut cx.markers);
            Step::Recording(probe, commit(cx, io))
        } else {
            self.judge(cx, inbound, Finding::Unreadable, 0)
        }
    }

    fn judge(
        &mut self,
        cx: &mut Context<'_>,
        inbound: &mut Inbound,
        finding: Finding,
        generation: u32,
    ) -> Step {
        let change = match finding {
            Finding::Intact => None,
            _ if !cx.session.has_own_ids => Some(Change::Foreign),
            Finding::Unmarked | Finding::Unreadable => None,
            Finding::Missing => Some(Change::Restored),
            Finding::Overwritten => Some(Change::Cloned),
            Finding::Spent => Some(Change::Unverifiable),
        };
        match change {
            Some(change) => distrust(cx, inbound, change),
            None if finding == Finding::Intact => cx.releaser.mark_recent(&mut cx.run.stale),
            None => cx.releaser.mark_unused(&mut cx.run.stale),
        }
        if finding == Finding::Unreadable {
            let cause =
                "the remote broker does not say whether filters under _holdfast/ were subscribed";
            cx.run.marker_support.warn_once(cause);
            self.uses_markers = false;
            // No new token will be placed, so the existing ones must not be trusted later.
            marker::invalidate(&mut cx.markers.tokens);
            cx.run.stale.recent.clear();
        } else if finding != Finding::Intact {
            marker::raise_generation(&mut cx.markers, generation, random_seed());
            self.is_raised = true;
        }
        cx.is_unrecorded = true;
        Step::Checked
    }

    fn new_token(&mut self, cx: &mut Context<'_>, io: &mut impl Io, now: Instant) -> Step {
        if !self.uses_markers {
            self.open(cx, io);
            return Step::Placed;
        }
        marker::add_token(&mut cx.markers, random_seed());
        self.token_birth = (now, cx.forwarded);
        Step::NewToken(commit(cx, io))
    }

    fn open(&mut self, cx: &mut Context<'_>, io: &mut impl Io) {
        cx.releaser.release_due(io);
        self.is_open = true;
    }

    fn place(&mut self, cx: &mut Context<'_>, io: &mut impl Io) {
        let placed = marker::filters_to_place(&cx.markers);
        let erased = marker::filters_to_erase(&cx.markers, std::mem::take(&mut self.is_raised));
        let options = SubscribeOptions::new(QoS::AtMostOnce);
        let mut sent = cx.requests.subscribe(Request::PlaceMarkers, &placed, options, io);
        if sent.is_ok() && !erased.is_empty() {
            sent = cx.requests.unsubscribe(Request::EraseMarkers, &erased, io);
        }
        if let Err(cause) = sent {
            cx.run.marker_support.warn_once(&cause.to_string());
            marker::invalidate(&mut cx.markers.tokens);
            (self.uses_markers, cx.is_unrecorded) = (false, true);
        }
    }

    /// Whether to replace the token now. If that is due later, sets the deadline.
    fn is_token_due(&mut self, cx: &Context<'_>, now: Instant) -> bool {
        let (expires_at, forwarded) =
            (self.token_birth.0 + TOKEN_AGE, cx.forwarded - self.token_birth.1);
        if !self.uses_markers || forwarded == 0 || cx.requests.is_about_markers() {
            return false;
        }
        let is_due = forwarded >= TOKEN_MESSAGES || expires_at <= now;
        self.deadline = (!is_due).then_some(expires_at);
        is_due
    }
}

fn commit(cx: &mut Context<'_>, io: &mut impl Io) -> Commit {
    cx.is_unrecorded = true;
    cx.record(io);
    io.commit()
}

/// Records that each packet id the remote broker holds is this store's, or is marked as stale.
fn claim_ids(cx: &mut Context<'_>) {
    cx.is_unrecorded |= !std::mem::replace(&mut cx.session.has_own_ids, true);
}

/// Starts afresh, because the remote broker has no session for the bridge.
fn reset_session(cx: &mut Context<'_>, inbound: &mut Inbound) {
    if cx.session.has_own_ids {
        cx.counters.restores += 1;
        cx.warn(
            "the remote broker has lost this bridge's session, and whatever waited in it: it was wiped \
             or replaced, or it lets sessions expire"
                .into(),
        );
    }
    cx.counters.repeats += cx.releaser.count_resends();
    cx.releaser.mark_none(&mut cx.run.stale);
    inbound.forget_receipts(cx);
    cx.session.filters.clone_from(&cx.plan.mapping.remote_filters);
    (cx.session.has_own_ids, cx.markers) = (true, Markers::default());
    if cx.plan.mappings.len() == 1 {
        *cx.run.siblings.echoes.lock() = Default::default();
    }
    cx.is_unrecorded = true;
}

/// Gives up exactly-once for the messages in flight in both directions, and logs why.
fn distrust(cx: &mut Context<'_>, inbound: &mut Inbound, change: Change) {
    // No need to release all ids at once for Holdfast (the only broker that compresses), which
    // delivers without waiting for PUBREL, or after a clone, which releases its own.
    let release_all = !cx.remote.is_compressed
        && change != Change::Cloned
        && !cx.plan.mapping.local_filters.is_empty();
    cx.releaser.mark_all(&mut cx.run.stale, release_all);
    cx.counters.repeats += cx.releaser.count_resends();
    inbound.forget_receipts(cx);
    (cx.session.has_own_ids, cx.run.is_subscribed) = (false, false);
    cx.run.poison.clear();
    let client_id = &cx.session.client_id;
    let finding = match change {
        Change::Foreign => format!(
            "the remote broker has a session {client_id:?} that this store did not leave there; what was \
             on its way may arrive twice"
        ),
        Change::Restored => {
            cx.counters.restores += 1;
            cx.run.repeats_end = Some(cx.log_end);
            format!(
                "the remote broker's session {client_id:?} is not as this bridge left it: either broker \
                 was restored from a backup, or this data folder was copied; messages may arrive \
                 twice, and a restored broker lacks what it took after its backup"
            )
        }
        Change::Cloned => {
            (cx.counters.clones, cx.is_cloned) = (cx.counters.clones + 1, true);
            format!(
                "another bridge uses the remote broker's session {client_id:?}, such as a clone of this \
                 data folder; messages may arrive twice, and each incoming one reaches only one of \
                 the two; give each its own client_id"
            )
        }
        Change::Unverifiable => format!(
            "{} connections in a row were cut before the remote broker's session {client_id:?} could be \
             checked; what was on its way may arrive twice",
            marker::COPIES,
        ),
    };
    cx.warn(finding);
}
