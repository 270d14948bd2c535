//! The brokers at the two ends of a link.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use mqtt_client::codec::QoS;
use tempfile::TempDir;

use super::SATELLITE;
use crate::server::{self, Server};
use crate::slow_link::{Shape, SlowLink};
use crate::{textdist, workspace};

/// What the ship's topics start with ashore.
pub(super) const PREFIX: &str = "fleet/7/";
/// Mosquitto otherwise drops all but 1,000 messages of a backlog.
const UNBOUNDED_QUEUE: &str = "max_queued_messages 0\n";

/// Held while a server starts. A process that is forked while a free port is being picked holds that
/// port for a moment, and would pass for its server.
static STARTING: Mutex<()> = Mutex::new(());

pub(super) struct Yard {
    pub(super) holdfast: PathBuf,
    /// An earlier release, to be the other end.
    pub(super) old: Option<PathBuf>,
    pub(super) seed: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Remote {
    Holdfast,
    /// An earlier release ashore.
    OldHoldfast,
    /// This release ashore, and an earlier one aboard.
    HoldfastOfOldShip,
    /// With room for as many messages in flight as Holdfast.
    Mosquitto,
    DefaultMosquitto,
}

pub(super) enum Station {
    Holdfast { server: Server, address: SocketAddr, secure: SocketAddr, folder: TempDir },
    Mosquitto(textdist::Broker),
}

impl Yard {
    pub(super) fn shore(&self, remote: Remote) -> Result<Station> {
        match remote {
            Remote::Holdfast | Remote::HoldfastOfOldShip => self.holdfast(""),
            Remote::OldHoldfast => self.earlier()?.holdfast(""),
            Remote::Mosquitto => Station::mosquitto("max_inflight_messages 1024"),
            Remote::DefaultMosquitto => Station::mosquitto(""),
        }
    }

    /// A Holdfast that sends `ship/#` and fetches `orders/#`. `more` is further keys of its bridge.
    pub(super) fn ship(&self, url: SocketAddr, qos: QoS, more: &str) -> Result<Station> {
        self.linked_ship(qos, &format!("url = 'tcp://{url}'\n{more}"))
    }

    /// As [`ship`](Self::ship), with its `url` or its links in `more`.
    pub(super) fn linked_ship(&self, qos: QoS, more: &str) -> Result<Station> {
        self.holdfast(&format!(
            "[[bridge]]\nname = 'shore'\nout = ['ship/#']\nin = ['orders/#']\n\
             remote_prefix = '{PREFIX}'\nqos = {}\nmax_retry_delay = '1s'\n{more}",
            qos.level(),
        ))
    }

    /// The same yard, building the earlier release.
    pub(super) fn earlier(&self) -> Result<Self> {
        let holdfast = self.old.clone().context("no earlier release was given")?;
        Ok(Self { holdfast, old: None, seed: self.seed })
    }

    fn holdfast(&self, settings: &str) -> Result<Station> {
        let _alone = STARTING.lock();
        let ([address, secure], folder) = (server::free_addresses()?, workspace::scratch()?);
        let identity = rcgen::generate_simple_self_signed([secure.ip().to_string()])?;
        fs::write(folder.path().join("cert.pem"), identity.cert.pem())?;
        fs::write(folder.path().join("key.pem"), identity.signing_key.serialize_pem())?;
        let listeners = format!(
            "[[listener]]\nurl = 'tcp://{address}'\n\
             [[listener]]\nurl = 'tls://{secure}'\ncert = 'cert.pem'\nkey = 'key.pem'\n"
        );
        let file = folder.path().join("broker.toml");
        fs::write(&file, listeners + settings)?;
        let mut command = server::holdfast(&self.holdfast, folder.path(), &[]);
        command.arg("--config").arg(file);
        let server = Server::start(command, folder.path(), &[address, secure])?;
        Ok(Station::Holdfast { server, address, secure, folder })
    }
}

impl Station {
    pub(super) fn mosquitto(more: &str) -> Result<Self> {
        let _alone = STARTING.lock();
        textdist::Broker::mosquitto(&format!("{UNBOUNDED_QUEUE}{more}\n")).map(Self::Mosquitto)
    }

    /// A Mosquitto whose bridge does what that of [`Yard::ship`] does, with these `topic` lines.
    ///
    /// It returns once the bridge is up, since Mosquitto can lose what is published while it connects.
    pub(super) fn mosquitto_ship(link: &SlowLink, topics: &[&str], more: &str) -> Result<Self> {
        let topics = topics.iter().map(|topic| format!("topic {topic} 1 \"\" {PREFIX}\n"));
        let ship = Self::mosquitto(&format!(
            "max_inflight_messages 1024\nconnection shore\naddress {}\nrestart_timeout 1\n{}{more}",
            link.address(),
            topics.collect::<String>(),
        ))?;
        let deadline = Instant::now() + Duration::from_secs(30);
        while matches!(link.bytes(), (0, _) | (_, 0)) {
            ensure!(Instant::now() < deadline, "Mosquitto's bridge did not connect");
            thread::sleep(Duration::from_millis(20));
        }
        // The answer has been counted, and may still be on its way.
        thread::sleep(SATELLITE.round_trip);
        Ok(ship)
    }

    pub(super) fn address(&self) -> SocketAddr {
        match self {
            Self::Holdfast { address, .. } => *address,
            Self::Mosquitto(broker) => broker.address,
        }
    }

    /// A link to it, and the keys with which a bridge dials that: over TLS, if this is a Holdfast.
    pub(super) fn best_link(&self, shape: Shape) -> Result<(SlowLink, String)> {
        let Self::Holdfast { secure, folder, .. } = self else {
            let link = SlowLink::to(self.address(), shape)?;
            let keys = format!("url = 'tcp://{}'\n", link.address());
            return Ok((link, keys));
        };
        let (link, ca) = (SlowLink::to(*secure, shape)?, folder.path().join("cert.pem"));
        let keys = format!("url = 'tls://{}'\nca = '{}'\n", link.address(), ca.display());
        Ok((link, keys))
    }

    pub(super) fn kill_and_restart(&mut self) -> Result<()> {
        let _alone = STARTING.lock();
        self.server().kill_and_restart().map(drop)
    }

    fn server(&mut self) -> &mut Server {
        match self {
            Self::Holdfast { server, .. } => server,
            Self::Mosquitto(broker) => &mut broker.server,
        }
    }

    /// Its last lines.
    pub(super) fn log(&mut self) -> String {
        self.server().log_tail().unwrap_or_default()
    }
}
