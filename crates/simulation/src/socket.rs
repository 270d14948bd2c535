//! The broker's end of a link.
//!
//! Like a task, it runs only when the broker or the link has woken it. So a wake-up that the core
//! forgets shows as a run that never drains.

use broker_core::{Broker, ConnectionId, Inbound, Status, Transmit};
use bytes::Buf;
use fastrand::Rng;

use crate::model::ClientId;
use crate::network::{End, SharedLink};
use crate::plan::Plan;
use crate::report::{Count, Report, note};

pub(crate) struct Socket {
    pub(crate) id: ConnectionId,
    pub(crate) client: ClientId,
    pub(crate) link: SharedLink,
    pub(crate) is_woken: bool,
    inbound: Inbound,
    /// Output that the link has accepted only in part.
    blocked: Option<Transmit>,
    status: Status,
    has_input_ended: bool,
}

impl Socket {
    pub(crate) fn new(id: ConnectionId, client: ClientId, link: SharedLink, plan: &Plan) -> Self {
        Self {
            id,
            client,
            link,
            is_woken: false,
            inbound: Inbound::new(&plan.settings),
            blocked: None,
            status: Status::Reading,
            has_input_ended: false,
        }
    }

    pub(crate) fn has_work(&self) -> bool {
        let link = self.link.borrow();
        self.is_woken
            || (self.wants_input() && link.to_broker.is_readable())
            || (self.blocked.is_some() && link.to_client.has_room())
    }

    /// Reads once and writes all that it can. Returns whether the socket is still open.
    pub(crate) fn turn(&mut self, broker: &mut Broker, rng: &mut Rng, report: &mut Report) -> bool {
        self.is_woken = false;
        let (now, mut is_reset) = (report.now(), false);
        if self.wants_input() {
            match self.link.borrow_mut().to_broker.read(rng) {
                Ok(bytes) if bytes.is_empty() => {}
                Ok(bytes) => {
                    note!(report, "broker reads {} bytes from {}", bytes.len(), self.client);
                    self.inbound
                        .read(&bytes, |packets| broker.handle_packets(self.id, packets, now));
                }
                Err(End::Closed) => {
                    self.has_input_ended = true;
                    broker.handle_input_end(self.id, now);
                }
                Err(End::Reset) => is_reset = true,
            }
        }
        self.write(broker, report);
        self.status = broker.status(self.id);
        let is_over = is_reset || self.status == Status::Closed;
        if is_over {
            note!(report, "broker closes a socket of {}", self.client);
            broker.release(self.id, now);
            self.link.borrow_mut().to_client.close();
        }
        !is_over
    }

    fn wants_input(&self) -> bool {
        self.status == Status::Reading && !self.has_input_ended
    }

    fn write(&mut self, broker: &mut Broker, report: &mut Report) {
        let stream = &mut self.link.borrow_mut().to_client;
        while let Some(mut transmit) = self.blocked.take().or_else(|| broker.poll_transmit(self.id))
        {
            while transmit.has_remaining() && stream.has_room() {
                let taken = stream.write(transmit.chunk());
                note!(report, "broker writes {taken} bytes to {}", self.client);
                transmit.advance(taken);
            }
            if transmit.has_remaining() {
                report.count(Count::BlockedWrites);
                broker.handle_blocked(self.id);
                self.blocked = Some(transmit);
                return;
            }
            broker.handle_sent(self.id, transmit);
        }
    }
}
