//! When a will may be published, and when it must have been.

use super::connection::{Connection, Connections};
use super::message::Messages;
use super::space::Space;
use super::{MessageId, Moment};
use crate::report::{Count, Report};

#[derive(Debug)]
pub(super) struct WillRecord {
    pub(super) status: WillStatus,
    message: MessageId,
    /// The minimum delay after its connection ends.
    delay_ms: u64,
    is_immediate: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum WillStatus {
    /// It is due some time after its connection ends.
    Open,
    /// The broker went down with the connection open, so the will waits out the restart grace.
    InGrace {
        until_ms: u64,
    },
    /// The broker has read the DISCONNECT. Nothing acknowledges that, so a crash may undo it.
    WithdrawnUnlessCrash,
    Withdrawn(&'static str),
}

const LEFT: &str = "although it left with DISCONNECT";

impl WillRecord {
    pub(super) fn new(message: MessageId, delay_secs: u32) -> Self {
        let delay_ms = 1000 * u64::from(delay_secs);
        Self { status: WillStatus::Open, message, delay_ms, is_immediate: delay_ms == 0 }
    }

    /// Cancels the will delay, since a clean start may have ended the session.
    pub(super) fn end_delay(&mut self) {
        self.delay_ms = 0;
    }

    /// `grace_end_ms` is given if its connection was open when the broker went down.
    pub(super) fn restart(&mut self, grace_end_ms: Option<u64>, was_clean: bool) {
        self.status = match (self.status, grace_end_ms) {
            (WillStatus::Open, Some(until_ms)) => WillStatus::InGrace { until_ms },
            (WillStatus::WithdrawnUnlessCrash, _) if was_clean => WillStatus::Withdrawn(LEFT),
            (WillStatus::WithdrawnUnlessCrash, _) => WillStatus::Open,
            (status, _) => status,
        };
    }

    /// Why publishing the will by `now_ms` would be wrong, or `None` if it is allowed.
    fn why_forbidden(&self, connection: &Connection, now_ms: u64) -> Option<&'static str> {
        let earliest_ms = connection.earliest_end_ms().saturating_add(self.delay_ms);
        match self.status {
            WillStatus::Open => (now_ms < earliest_ms).then_some("before it is due"),
            WillStatus::InGrace { until_ms } => (now_ms < until_ms).then_some("within the grace"),
            WillStatus::WithdrawnUnlessCrash => Some(LEFT),
            WillStatus::Withdrawn(why) => Some(why),
        }
    }
}

pub(super) fn check_published(
    connections: &Connections,
    message: MessageId,
    now_ms: u64,
) -> Result<(), &'static str> {
    let why_forbidden = connections.all.iter().find_map(|connection| {
        let will = connection.will.as_ref().filter(|will| will.message == message)?;
        will.why_forbidden(connection, now_ms)
    });
    why_forbidden.map_or(Ok(()), Err)
}

/// After a CONNACK, the wills of earlier connections are durably published or withdrawn.
pub(super) fn judge_return(
    connections: &mut Connections,
    messages: &mut Messages,
    space: &Space,
    now: Moment,
    report: &mut Report,
) {
    let (current, earlier) = connections.recent_mut().split_last_mut().expect("a CONNECT was sent");
    for connection in earlier {
        let Some(mut will) = connection.will.take() else { continue };
        let message = &mut messages[will.message];
        message.settled = message.settled.min(now);
        match (will.status, will.why_forbidden(connection, report.now_ms)) {
            (WillStatus::WithdrawnUnlessCrash, _) => will.status = WillStatus::Withdrawn(LEFT),
            (WillStatus::Withdrawn(_), _) => {}
            (_, Some(_)) => {
                report.count(Count::WillsOfReturners);
                will.status = WillStatus::Withdrawn("although it returned in time");
            }
            // The connection ended within this run of the broker, and the will had no delay.
            (_, None) if will.is_immediate && connection.life == current.life => {
                let had_room = !space.was_short_since(connection.began);
                if connection.is_accepted && !connection.sent_disconnect && had_room {
                    message.acknowledge(now);
                }
            }
            (_, None) => {}
        }
        connection.will = Some(will);
    }
}

/// A client that has stayed away for longer than any delay has had its will published.
pub(super) fn judge_absence(connections: &Connections, messages: &mut Messages, now: Moment) {
    if let [last @ Connection { will: Some(will), ended_ms: Some(_), .. }] = connections.recent()
        && last.is_accepted
        && !last.sent_disconnect
    {
        messages[will.message].acknowledge(now);
    }
}
