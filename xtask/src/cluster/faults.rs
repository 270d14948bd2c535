//! The faults, and what must hold during each.

use std::fmt;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Signal;

use super::load::Load;
use super::nodes::{Nodes, PLACES, wait_for};
use super::proxy::{Proxies, Way};

/// More than any publisher has in flight, so that some of them were sent after the fault.
const MESSAGES_AFTER: u64 = 100;

/// Enough to have the Raft log trimmed past a node that is away.
const MESSAGES_FOR_A_SNAPSHOT: u64 = 2500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    KillLeader,
    StopLeader,
    PauseLeader,
    IsolateLeader,
    MuteLeader,
    DeafenLeader,
    PartLeaderAndFollower,
    KillFollower,
    PauseFollower,
    IsolateFollower,
    DeafenFollower,
    KillTwo,
    KillAll,
    Wipe,
}

pub(super) struct Trial {
    pub(super) nodes: Nodes,
    pub(super) proxies: Proxies,
    pub(super) load: Load,
    pub(super) rng: fastrand::Rng,
}

impl Fault {
    pub(super) const SHORT: [Self; 6] = {
        use Fault::*;
        [KillLeader, PauseLeader, IsolateLeader, DeafenLeader, KillFollower, Wipe]
    };

    #[rustfmt::skip]
    pub(super) const ALL: [Self; 14] = {
        use Fault::*;
        [
            KillLeader, StopLeader, PauseLeader, IsolateLeader, MuteLeader, DeafenLeader,
            PartLeaderAndFollower, KillFollower, PauseFollower, IsolateFollower, DeafenFollower,
            KillTwo, KillAll, Wipe,
        ]
    };
}

impl Trial {
    /// Strikes, waits for publishing to go on, and mends the damage. Returns the longest that any
    /// publisher went without an acknowledgement before the mending.
    pub(super) fn strike(&mut self, fault: Fault) -> Result<Duration> {
        let count = self.rng.u64(1..3 * MESSAGES_AFTER);
        self.wait_for_messages(count)?;
        let leader = self.nodes.leader()?;
        let follower = (leader + self.rng.usize(1..PLACES)) % PLACES;
        let victim = match fault {
            Fault::KillFollower
            | Fault::PauseFollower
            | Fault::IsolateFollower
            | Fault::DeafenFollower => follower,
            Fault::Wipe => self.rng.usize(..PLACES),
            _ => leader,
        };
        let (from, to) =
            ((0..PLACES).map(|place| (victim, place)), (0..PLACES).map(|place| (place, victim)));
        let snapshots = self.nodes.snapshots()?;
        self.load.take_longest_pause();
        match fault {
            Fault::KillLeader | Fault::KillFollower => self.nodes.kill(victim),
            Fault::StopLeader => self.nodes.stop(victim)?,
            Fault::PauseLeader | Fault::PauseFollower => self.nodes.signal(victim, Signal::STOP)?,
            Fault::IsolateLeader | Fault::IsolateFollower => {
                self.cut_off(victim, from.chain(to))?
            }
            Fault::MuteLeader => self.cut_off(victim, from)?,
            Fault::DeafenLeader | Fault::DeafenFollower => self.cut_off(victim, to)?,
            Fault::PartLeaderAndFollower => {
                self.proxies.cut([(leader, follower), (follower, leader)])
            }
            Fault::KillTwo => {
                let last = if self.rng.bool() { leader } else { follower };
                (0..PLACES).filter(|place| *place != last).for_each(|place| self.nodes.kill(place));
                self.check_refuses(last)?;
                self.nodes.start_all()?;
            }
            Fault::KillAll => {
                (0..PLACES).for_each(|place| self.nodes.kill(place));
                self.nodes.start_all()?;
            }
            Fault::Wipe => {
                self.nodes.wipe(victim)?;
                self.check_refuses(victim)?;
            }
        }
        self.wait_for_messages(MESSAGES_AFTER)?;
        let pause = self.load.take_longest_pause();

        match fault {
            Fault::KillFollower => self.wait_for_messages(MESSAGES_FOR_A_SNAPSHOT)?,
            Fault::PauseLeader | Fault::PauseFollower => self.nodes.signal(victim, Signal::CONT)?,
            Fault::Wipe => self.nodes.replace(victim)?,
            _ => self.proxies.cut([]),
        }
        self.nodes.start_all()?;
        if fault == Fault::KillFollower {
            wait_for("a snapshot", || Ok((self.nodes.snapshots()? > snapshots).then_some(())))?;
        }
        Ok(pause)
    }

    fn cut_off(&mut self, place: usize, ways: impl IntoIterator<Item = Way>) -> Result<()> {
        self.proxies.cut(ways);
        self.check_refuses(place)
    }

    /// Waits until every publisher has had `count` more acknowledgements.
    fn wait_for_messages(&mut self, count: u64) -> Result<()> {
        let before = self.load.acknowledged();
        wait_for("publishing to go on", || {
            self.nodes.check_running()?;
            self.load.ledger().check()?;
            let mut both = before.into_iter().zip(self.load.acknowledged());
            Ok(both.all(|(before, now)| now >= before + count).then_some(()))
        })
    }

    /// A node without a majority must fail `/readyz`, and from then on let no client in.
    fn check_refuses(&mut self, place: usize) -> Result<()> {
        wait_for("/readyz to fail", || {
            // One that has just been started may have yet to open the port.
            let Ok(mut stream) = TcpStream::connect(self.nodes.http_port(place)) else {
                return Ok(None);
            };
            let mut reply = String::new();
            stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n")?;
            stream.shutdown(std::net::Shutdown::Write)?;
            stream.read_to_string(&mut reply)?;
            Ok(reply.starts_with("HTTP/1.0 503").then_some(()))
        })?;
        ensure!(!self.load.is_let_in(place), "a node without a majority accepted a client");
        Ok(())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KillLeader => "The leader is killed",
            Self::StopLeader => "The leader is stopped",
            Self::PauseLeader => "The leader is paused",
            Self::IsolateLeader => "The leader is cut off",
            Self::MuteLeader => "The leader cannot send",
            Self::DeafenLeader => "The leader cannot receive",
            Self::PartLeaderAndFollower => "The leader and one follower are parted",
            Self::KillFollower => "A follower is killed",
            Self::PauseFollower => "A follower is paused",
            Self::IsolateFollower => "A follower is cut off",
            Self::DeafenFollower => "A follower cannot receive",
            Self::KillTwo => "Two nodes are killed and started",
            Self::KillAll => "All are killed and started",
            Self::Wipe => "A node's disk is wiped",
        })
    }
}
