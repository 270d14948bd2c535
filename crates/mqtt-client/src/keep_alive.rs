//! Tells a dead link from a slow one, with no I/O and no clock.
//!
//! Any byte received shows that the link is alive. Sending shows nothing: buffers accept a large
//! packet at once, and a ping waits behind it. So the outbound stream is divided into *stretches*,
//! each ending in a packet that the broker must answer. A ping's timeout is extended by the time
//! that the longest unanswered stretch takes on the slowest link.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::Instant;

use crate::Options;

/// A run of packets that need no answer is ended with a ping once it is this long. Otherwise a fast
/// QoS 0 stream would extend the timeout by hours.
const MAX_STRETCH_BYTES: usize = 16 << 10;

/// The kind of response that a packet needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Answer {
    Ack,
    Pong,
}

pub(crate) struct KeepAlive {
    /// The keep-alive interval. Zero disables it.
    interval: Duration,
    patience: Duration,
    probe_after: Option<Duration>,
    slowest_bytes_per_sec: NonZeroU32,
    last_sent: Instant,
    last_heard: Instant,
    /// When the current wait for answers began.
    asked: Instant,
    /// When the wait for the next PINGRESP began: at its PINGREQ, or at the previous PINGRESP.
    pinged: Option<Instant>,
    unanswered: VecDeque<(Answer, usize)>,
    open_stretch_bytes: usize,
}

impl KeepAlive {
    pub(crate) fn new(secs: u16, options: &Options, now: Instant) -> Self {
        Self {
            interval: Duration::from_secs(secs.into()),
            patience: options.patience,
            probe_after: options.probe_after,
            slowest_bytes_per_sec: options.slowest_bytes_per_sec,
            last_sent: now,
            last_heard: now,
            asked: now,
            pinged: None,
            unanswered: VecDeque::new(),
            open_stretch_bytes: 0,
        }
    }

    pub(crate) fn sent(&mut self, bytes: usize, wanted: Option<Answer>, now: Instant) {
        self.last_sent = now;
        self.open_stretch_bytes = self.open_stretch_bytes.saturating_add(bytes);
        if let Some(answer) = wanted {
            if self.unanswered.back().is_none_or(|&(_, bytes)| bytes == 0) {
                self.asked = now;
            }
            self.unanswered.push_back((answer, std::mem::take(&mut self.open_stretch_bytes)));
            if answer == Answer::Pong {
                self.pinged.get_or_insert(now);
            }
        }
    }

    pub(crate) fn heard(&mut self, now: Instant) {
        self.last_heard = now;
    }

    pub(crate) fn answered(&mut self, answer: Answer) {
        let position = |unanswered: &VecDeque<_>| unanswered.iter().position(|&(a, _)| a == answer);
        let Some(index) = position(&self.unanswered) else { return };
        self.unanswered.remove(index);
        // Earlier stretches have arrived too, even if unanswered, so they need no more time.
        self.unanswered.range_mut(..index).for_each(|(_, bytes)| *bytes = 0);
        if answer == Answer::Pong {
            self.pinged = position(&self.unanswered).map(|_| self.last_heard);
        }
    }

    pub(crate) fn stretch_is_full(&self) -> bool {
        !self.interval.is_zero() && self.open_stretch_bytes >= MAX_STRETCH_BYTES
    }

    /// When to ping. The broker needs a packet every interval `[MQTT-3.1.2-23]`, even while earlier
    /// PINGRESPs are stuck behind a large message.
    pub(crate) fn ping_at(&self) -> Option<Instant> {
        let quiet_since = match self.pinged {
            Some(_) => self.last_sent,
            None => self.last_sent.min(self.last_heard),
        };
        let due = quiet_since + self.interval;
        (!self.interval.is_zero()).then(|| self.probe_at().map_or(due, |probe| probe.min(due)))
    }

    /// When to ping early because an acknowledgement is late. A broker that answers that ping is
    /// withholding the acknowledgement on purpose, and is not probed for it again.
    fn probe_at(&self) -> Option<Instant> {
        let is_owed =
            self.pinged.is_none() && self.unanswered.back().is_some_and(|last| last.1 > 0);
        self.asked.max(self.last_heard).checked_add(self.probe_after.filter(|_| is_owed)?)
    }

    /// When to declare the link dead, unless a byte arrives first.
    pub(crate) fn dead_at(&self) -> Option<Instant> {
        let waiting_since = self.pinged?.max(self.last_heard);
        let longest = self.unanswered.iter().map(|&(_, bytes)| bytes).max()?;
        let sending = Duration::from_secs(longest as u64) / self.slowest_bytes_per_sec.get();
        waiting_since.checked_add(self.patience.saturating_add(sending))
    }

    pub(crate) fn silence(&self, now: Instant) -> Duration {
        now - self.last_heard
    }
}
