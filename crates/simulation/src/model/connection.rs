//! One client's connections, and whether its session must or must not have outlived them.

use super::will::{WillRecord, WillStatus};
use super::{Content, MessageId, Moment, Verdict};
use crate::plan::NEVER;
use crate::report::{Count, Report};

/// The broker's default, which no plan changes.
const CONNECT_TIMEOUT_MS: u64 = 10_000;

/// What a CONNECT asks for. MQTT 3's clean session is a clean start with an expiry of 0.
#[derive(Debug)]
pub(crate) struct Login {
    pub(crate) clean_start: bool,
    pub(crate) expiry_secs: u32,
    pub(crate) keep_alive_secs: u16,
    /// The CONNECT sets a small Maximum Packet Size.
    pub(crate) is_limited: bool,
    pub(crate) will: Option<Will>,
}

#[derive(Debug)]
pub(crate) struct Will {
    pub(crate) content: Content,
    pub(crate) delay_secs: u32,
}

#[derive(Debug, Default)]
pub(super) struct Connection {
    pub(super) clean_start: bool,
    pub(super) expiry_secs: u32,
    pub(super) will: Option<WillRecord>,
    /// Which run of the broker's process it connected to.
    pub(super) life: u32,
    pub(super) began: Moment,
    pub(super) is_accepted: bool,
    pub(super) is_limited: bool,
    /// It has sent a DISCONNECT that withdraws its will.
    pub(super) sent_disconnect: bool,
    /// When the client or the network first did something to end it, or the broker went down.
    pub(super) ended_ms: Option<u64>,
    /// The client sent something that needs storing, so a full broker may disconnect it.
    pub(super) needs_room: bool,
    max_silence_ms: Option<u64>,
    /// When the client sent the last packet that the broker answered.
    pub(super) heard_ms: u64,
}

impl Connection {
    /// The earliest time at which the broker can see this connection as closed.
    pub(super) fn earliest_end_ms(&self) -> u64 {
        self.ended_ms.unwrap_or(u64::MAX).min(self.earliest_timeout_ms())
    }

    fn earliest_timeout_ms(&self) -> u64 {
        let connect = (!self.is_accepted).then_some(CONNECT_TIMEOUT_MS);
        let silence = self.max_silence_ms.into_iter().chain(connect).min();
        silence.map_or(u64::MAX, |silence| self.heard_ms + silence)
    }

    /// Its session cannot expire before this time.
    fn keeps_session_until_ms(&self) -> u64 {
        match self.expiry_secs {
            _ if self.clean_start && !self.is_accepted => 0,
            0 => 0,
            NEVER => u64::MAX,
            secs => self.earliest_end_ms().saturating_add(1000 * u64::from(secs)),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Connections {
    pub(super) all: Vec<Connection>,
    /// The index of the last accepted connection. Earlier ones no longer matter.
    first_recent: usize,
    has_outwaited_expiry: bool,
}

impl Connections {
    pub(super) fn recent(&self) -> &[Connection] {
        &self.all[self.first_recent..]
    }

    pub(super) fn recent_mut(&mut self) -> &mut [Connection] {
        &mut self.all[self.first_recent..]
    }

    pub(super) fn begin(
        &mut self,
        login: &Login,
        will: Option<MessageId>,
        life: u32,
        now: Moment,
        now_ms: u64,
    ) {
        if login.clean_start {
            let wills = self.recent_mut().iter_mut().filter_map(|earlier| earlier.will.as_mut());
            wills.for_each(WillRecord::end_delay);
        }
        // [MQTT5-3.1.2-8]
        let delay_secs =
            login.will.as_ref().map_or(0, |will| will.delay_secs.min(login.expiry_secs));
        self.all.push(Connection {
            clean_start: login.clean_start,
            expiry_secs: login.expiry_secs,
            will: will.map(|message| WillRecord::new(message, delay_secs)),
            life,
            began: now,
            is_limited: login.is_limited,
            max_silence_ms: Some(1500 * u64::from(login.keep_alive_secs)).filter(|ms| *ms > 0),
            heard_ms: now_ms,
            ..Connection::default()
        });
    }

    /// Whether an unanswered CONNECT may have replaced the client's session with a new one.
    pub(super) fn is_session_in_doubt(&self, now_ms: u64) -> bool {
        matches!(self.recent(), [first, _, ..] if first.is_accepted && first.expiry_secs > 0)
            && self.recent().iter().any(|recent| recent.keeps_session_until_ms() <= now_ms)
    }

    /// Judges a CONNACK, and returns whether it resumes the session that the client knows.
    pub(super) fn accept(&mut self, session_present: bool, report: &mut Report) -> Verdict<bool> {
        let (first, has_outwaited_expiry) = (self.first_recent, self.has_outwaited_expiry);
        (self.first_recent, self.has_outwaited_expiry) = (self.all.len() - 1, false);
        let (current, earlier) = self.all[first..].split_last_mut().expect("a CONNECT was sent");
        current.is_accepted = true;
        let had_session =
            earlier.first().is_some_and(|first| first.is_accepted && first.expiry_secs > 0);
        let must_have = had_session
            && !current.clean_start
            && earlier.iter().all(|past| report.now_ms < past.keeps_session_until_ms());
        let lasts = |secs| if has_outwaited_expiry { secs == NEVER } else { secs > 0 };
        let may_have = !current.clean_start && earlier.iter().any(|past| lasts(past.expiry_secs));

        report.count(Count::Connections);
        match (session_present, had_session && !current.clean_start) {
            (false, _) if must_have => return Err("its session is lost".into()),
            (true, _) if !may_have => return Err("a session that had ended is back".into()),
            (true, true) => report.count(Count::Resumptions),
            (false, true) => report.count(Count::Expiries),
            (_, false) => {}
        }
        Ok(session_present && had_session)
    }

    pub(super) fn began(&self) -> Moment {
        self.all.last().map_or(0, |last| last.began)
    }

    /// Space is low, so the broker may now close the connections that need some.
    pub(super) fn put_at_risk(&mut self) {
        let at_risk = self.recent_mut().iter_mut().filter(|recent| recent.needs_room);
        at_risk.for_each(|connection| connection.max_silence_ms = Some(0));
    }

    /// Checks that the broker had a reason to close the connection.
    pub(super) fn close(&mut self, life: u32, report: &mut Report) -> Verdict {
        let current = self.current();
        if current.life != life || report.now_ms >= current.earliest_timeout_ms() {
            return Ok(());
        }
        // Nothing else explains the close, so the broker has read the DISCONNECT.
        if let Some(will) = current.will.as_mut().filter(|_| current.sent_disconnect) {
            report.count(Count::WillsOfLeavers);
            will.status = WillStatus::WithdrawnUnlessCrash;
        }
        current.ended_ms.map(drop).ok_or("the broker closes its connection for no reason".into())
    }

    pub(super) fn restart(&mut self, down_ms: u64, grace_end_ms: u64, was_clean: bool) {
        for connection in self.recent_mut() {
            let was_open = down_ms < connection.earliest_end_ms();
            connection.ended_ms.get_or_insert(down_ms);
            if let Some(will) = &mut connection.will {
                will.restart(was_open.then_some(grace_end_ms), was_clean);
            }
        }
    }

    pub(super) fn outwait_expiry(&mut self) {
        self.has_outwaited_expiry = self.all.last().is_some_and(|last| last.ended_ms.is_some());
    }

    pub(super) fn current(&mut self) -> &mut Connection {
        self.all.last_mut().expect("a CONNECT was sent")
    }
}
