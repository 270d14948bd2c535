//! Messages queued for persistent sessions that are offline.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::connection::Connection;
use super::{Generator, Workload, login, replay};

/// A backlog that a broker has acknowledged.
#[derive(Clone, Copy)]
pub(crate) struct Backlog {
    broker: SocketAddr,
    workload: Workload,
    deliveries: u64,
}

impl Backlog {
    /// Subscribes, disconnects, and then publishes `messages`, split evenly among the publishers.
    pub(crate) fn queue(broker: SocketAddr, workload: Workload, messages: u64) -> Result<Self> {
        Self::empty(broker, workload)?.fill(messages)
    }

    /// Subscribes and disconnects.
    pub(crate) fn empty(broker: SocketAddr, workload: Workload) -> Result<Self> {
        let subscribers = login::subscribe_all(broker, &workload)?;
        subscribers.into_iter().try_for_each(Connection::disconnect)?;
        Ok(Self::of_absent(broker, workload))
    }

    /// The empty backlog of subscribers that have come and gone already.
    pub(crate) fn of_absent(broker: SocketAddr, workload: Workload) -> Self {
        Self { broker, workload, deliveries: 0 }
    }

    /// Publishes `messages`, split evenly among the publishers.
    pub(crate) fn fill(self, messages: u64) -> Result<Self> {
        let each = messages / self.workload.shape.publishers() as u64;
        Generator::publishers(self.broker, &self.workload)?.finish_after(each)?;
        Ok(self.filled_with(each))
    }

    /// Notes that each publisher has sent this many messages.
    pub(crate) fn filled_with(self, each: u64) -> Self {
        let shape = self.workload.shape;
        Self { deliveries: each * shape.publishers() as u64 * u64::from(shape.audience()), ..self }
    }

    /// Resumes all the sessions at once, and checks that every message is there. Returns when the
    /// first came.
    pub(crate) fn drain(self) -> Result<Instant> {
        let mut drain = self.resume()?;
        drain.generator.take(1)?;
        let first_delivery = Instant::now();
        drain.generator.take(drain.deliveries)?;
        Ok(first_delivery)
    }

    /// Makes the same messages wait again, as replays from a history.
    pub(crate) fn ask_for_replay(self) -> Result<()> {
        replay::ask_and_leave(self.broker, &self.workload)
    }

    /// Begins a drain that the caller drives, between other work.
    pub(crate) fn resume(self) -> Result<Drain> {
        let generator = Generator::resume(self.broker, &self.workload)?;
        Ok(Drain { generator, deliveries: self.deliveries })
    }
}

/// A backlog on its way to the subscribers.
pub(crate) struct Drain {
    generator: Generator,
    deliveries: u64,
}

impl Drain {
    /// Takes what has arrived, without waiting. Returns whether more is to come.
    pub(crate) fn turn(&mut self) -> Result<bool> {
        self.generator.turn(Duration::ZERO, |_, _| {})?;
        Ok(self.generator.deliveries() < self.deliveries)
    }
}
