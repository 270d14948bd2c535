//! When a will may be published, and when it must have been.

use super::connection::{Connection, Connections};
use super::message::Messages;
use super::space::Space;
use super::{MessageId, Moment};
use crate::report::{Count, Report};

/// The will of one connection.
#[derive(Debug)]
pub(super) struct Testament {
    pub(super) fate: Fate,
    message: MessageId,
    /// The least that it waits after its connection has ended.
    delay_ms: u64,
    is_immediate: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    /// It is due some time after its connection ends.
    Open,
    /// The broker went down under its connection, and must wait until then.
    InGrace {
        until_ms: u64,
    },
    /// The broker has read the DISCONNECT. Nothing acknowledges that, so a crash may undo it.
    WithdrawnUnlessCrash,
    Withdrawn(&'static str),
}

const LEFT: &str = "although it left with DISCONNECT";

impl Testament {
    pub(super) fn new(message: MessageId, delay_secs: u32) -> Self {
        let delay_ms = 1000 * u64::from(delay_secs);
        Self { fate: Fate::Open, message, delay_ms, is_immediate: delay_ms == 0 }
    }

    /// A clean start may have ended its session.
    pub(super) fn end_delay(&mut self) {
        self.delay_ms = 0;
    }

    /// `grace_end_ms` is given if its connection was open when the broker went down.
    pub(super) fn restart(&mut self, grace_end_ms: Option<u64>, was_clean: bool) {
        self.fate = match (self.fate, grace_end_ms) {
            (Fate::Open, Some(until_ms)) => Fate::InGrace { until_ms },
            (Fate::WithdrawnUnlessCrash, _) if was_clean => Fate::Withdrawn(LEFT),
            (Fate::WithdrawnUnlessCrash, _) => Fate::Open,
            (fate, _) => fate,
        };
    }

    /// Why it cannot have been published by `now_ms`, if it cannot.
    fn objection(&self, connection: &Connection, now_ms: u64) -> Option<&'static str> {
        let earliest_ms = connection.earliest_end_ms().saturating_add(self.delay_ms);
        match self.fate {
            Fate::Open => (now_ms < earliest_ms).then_some("before it is due"),
            Fate::InGrace { until_ms } => (now_ms < until_ms).then_some("within the grace"),
            Fate::WithdrawnUnlessCrash => Some(LEFT),
            Fate::Withdrawn(why) => Some(why),
        }
    }
}

pub(super) fn check_sighting(
    connections: &Connections,
    message: MessageId,
    now_ms: u64,
) -> Result<(), &'static str> {
    let objection = connections.all.iter().find_map(|connection| {
        let will = connection.will.as_ref().filter(|will| will.message == message)?;
        will.objection(connection, now_ms)
    });
    objection.map_or(Ok(()), Err)
}

/// A CONNACK says that the wills of the connections before it are published or gone, for good.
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
        match (will.fate, will.objection(connection, report.now_ms)) {
            (Fate::WithdrawnUnlessCrash, _) => will.fate = Fate::Withdrawn(LEFT),
            (Fate::Withdrawn(_), _) => {}
            (_, Some(_)) => {
                report.count(Count::WillsOfReturners);
                will.fate = Fate::Withdrawn("although it returned in time");
            }
            // The same broker has seen the connection end, and had neither a delay nor room to wait for.
            (_, None) if will.is_immediate && connection.life == current.life => {
                let had_room = !space.was_short_since(connection.began);
                if connection.is_accepted && !connection.said_goodbye && had_room {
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
        && !last.said_goodbye
    {
        messages[will.message].acknowledge(now);
    }
}
