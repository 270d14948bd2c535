//! The brokers that are compared: where each is found, and the settings that it runs with.
//!
//! Holdfast gets its defaults. A peer gets whatever makes it fastest: no queue limits, no
//! statistics, little logging. Every run starts a new process with an empty folder.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::host::Host;
use super::load::Dialect;
use super::{access, dispatchers, lock};
use crate::server::{self, Server};
use crate::workspace;

const SQLITE_PLUGIN: &str = "mosquitto_persist_sqlite.so";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Kind {
    Holdfast,
    Flashmq,
    Rumqttd,
    Mosquitto,
    /// Mosquitto 2.1, with its SQLite plugin syncing every change
    MosquittoSynced,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Holdfast => "Holdfast",
            Self::Flashmq => "FlashMQ",
            Self::Rumqttd => "rumqttd",
            Self::Mosquitto => "Mosquitto",
            Self::MosquittoSynced => "Mosquitto, synced",
        }
    }

    pub(super) fn survives_a_kill(self) -> bool {
        matches!(self, Self::Holdfast | Self::MosquittoSynced)
    }
}

/// What a scenario needs of a broker.
#[derive(Clone, Copy)]
pub(super) struct Setup {
    /// What its one listener must speak.
    pub(super) dialect: Dialect,
    pub(super) all_cores: bool,
    /// How many dispatchers Holdfast has. None of them matches a message.
    pub(super) dispatchers: usize,
    /// Whether Holdfast keeps a history of every topic.
    pub(super) has_history: bool,
}

impl Setup {
    pub(super) const PLAIN: Self =
        Self { dialect: Dialect::Plain, all_cores: false, dispatchers: 0, has_history: false };
}

/// A broker that is installed here.
pub(super) struct Broker {
    pub(super) kind: Kind,
    program: PathBuf,
}

impl Broker {
    pub(super) fn holdfast(program: PathBuf) -> Self {
        Self { kind: Kind::Holdfast, program }
    }

    /// Looks for a peer on PATH.
    pub(super) fn find(kind: Kind) -> Result<Self> {
        let name = match kind {
            Kind::Holdfast => "broker-server",
            Kind::Flashmq => "flashmq",
            Kind::Rumqttd => "rumqttd",
            Kind::Mosquitto | Kind::MosquittoSynced => "mosquitto",
        };
        let program =
            which::which(name).ok().with_context(|| format!("`{name}` is not on PATH"))?;
        let broker = Self { kind, program };
        if kind == Kind::MosquittoSynced {
            broker.sqlite_plugin()?;
        }
        Ok(broker)
    }

    pub(super) fn program(&self) -> &Path {
        &self.program
    }

    /// The first word that looks like a version in what the program says about itself.
    pub(super) fn version(&self) -> Option<String> {
        let is_mosquitto = matches!(self.kind, Kind::Mosquitto | Kind::MosquittoSynced);
        let flag = if is_mosquitto { "-h" } else { "--version" };
        let output = Command::new(&self.program).arg(flag).output().ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut words = text.split_whitespace();
        words.find(|word| word.starts_with(|c: char| c.is_ascii_digit())).map(str::to_owned)
    }

    /// Starts the broker on its core, and passes it and its address to `measure`.
    pub(super) fn serve<T>(
        &self,
        host: &Host,
        measure: impl FnOnce(&mut Server, SocketAddr) -> Result<T>,
    ) -> Result<T> {
        self.serve_as(host, Setup::PLAIN, |server, address, _| measure(server, address))
    }

    /// The same for any setup. `measure` also gets the folder that holds the log and the data.
    pub(super) fn serve_as<T>(
        &self,
        host: &Host,
        setup: Setup,
        measure: impl FnOnce(&mut Server, SocketAddr, &Path) -> Result<T>,
    ) -> Result<T> {
        let folder = workspace::scratch()?;
        let [address] = server::free_addresses()?;
        let threads = if setup.all_cores { host.cores.len() } else { 1 };
        let command = self.command(folder.path(), address, setup, threads)?;
        let start = || Server::start(command, folder.path(), &[address]);
        let mut server = if setup.all_cores {
            host.on_cores(&host.cores, start)?
        } else {
            host.on_broker_core(start)?
        };
        let outcome = measure(&mut server, address, folder.path());
        if outcome.is_err() {
            eprintln!("The log of {} ends:\n{}", self.kind.name(), server.log_tail()?);
        }
        outcome
    }

    fn command(
        &self,
        folder: &Path,
        address: SocketAddr,
        Setup { dialect, all_cores, dispatchers, has_history }: Setup,
        threads: usize,
    ) -> Result<Command> {
        let (file, settings) = match self.kind {
            Kind::Holdfast => {
                let scheme = if dialect == Dialect::WebSocket { "ws" } else { "tcp" };
                let urls = [format!("{scheme}://{address}")];
                let mut command = server::holdfast(&self.program, folder, &urls);
                if all_cores {
                    command.env("RUST_LOG", lock::LOG_FILTER);
                }
                if dialect == Dialect::LoggedIn {
                    command.arg("--config").arg(access::configure(&self.program, folder)?);
                } else if dispatchers > 0 {
                    command.arg("--config").arg(dispatchers::configure(folder, dispatchers)?);
                } else if has_history {
                    let config = folder.join("holdfast.toml");
                    fs::write(&config, "[[history]]\nfilters = ['fleet/#']\nkeep = '7d'\n")?;
                    command.arg("--config").arg(config);
                }
                return Ok(command);
            }
            Kind::Flashmq => ("flashmq.conf", flashmq(address, dialect, threads)),
            Kind::Rumqttd => ("rumqttd.toml", rumqttd(address, dialect)),
            Kind::Mosquitto => ("mosquitto.conf", mosquitto(address, dialect)),
            Kind::MosquittoSynced => {
                ("mosquitto.conf", mosquitto(address, dialect) + &sqlite(&self.sqlite_plugin()?))
            }
        };
        let file = folder.join(file);
        fs::write(&file, settings)?;
        let mut command = Command::new(&self.program);
        // FlashMQ allows one process for each home folder.
        command.arg("-c").arg(file).current_dir(folder).env("HOME", folder);
        Ok(command)
    }

    /// The plugin is installed among the libraries of the same prefix as the program.
    fn sqlite_plugin(&self) -> Result<PathBuf> {
        let program = self.program.canonicalize()?;
        let prefix = program.ancestors().nth(2).unwrap_or(&program);
        let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let places = ["lib", "lib64", &multiarch].map(|lib| prefix.join(lib).join(SQLITE_PLUGIN));
        let found = places.into_iter().find(|place| place.exists());
        found.with_context(|| format!("the `mosquitto` on PATH has no {SQLITE_PLUGIN}"))
    }
}

/// FlashMQ and Mosquitto name their protocols alike.
fn protocol(dialect: Dialect) -> &'static str {
    if dialect == Dialect::WebSocket { "websockets" } else { "mqtt" }
}

fn flashmq(address: SocketAddr, dialect: Dialect, threads: usize) -> String {
    let protocol = protocol(dialect);
    format!(
        "thread_count {threads}
         allow_anonymous true
         log_level warning
         max_qos_msg_pending_per_client 65535
         max_qos_bytes_pending_per_client 2000000000
         client_max_write_buffer_size 1073741824
         listen {{
             protocol {protocol}
             inet_protocol ip4
             inet4_bind_address {}
             port {}
             tcp_nodelay true
         }}\n",
        address.ip(),
        address.port()
    )
}

fn rumqttd(address: SocketAddr, dialect: Dialect) -> String {
    let listener = match dialect {
        Dialect::Plain | Dialect::LoggedIn => "v4",
        Dialect::Mqtt5 => "v5",
        Dialect::WebSocket => "ws",
    };
    format!(
        r#"id = 0
        [router]
        max_connections = 20000
        max_outgoing_packet_count = 200
        max_segment_size = 104857600
        max_segment_count = 10
        [{listener}.1]
        name = "bench"
        listen = "{address}"
        next_connection_delay_ms = 0
        [{listener}.1.connections]
        connection_timeout_ms = 60000
        max_payload_size = 1048576
        max_inflight_count = 500
        dynamic_filters = true"#
    )
}

/// `user` matters only when started as root, whose folder the `mosquitto` user could not write to.
/// Mosquitto 2.0 does not start with a WebSocket listener alone, hence the unused one.
fn mosquitto(address: SocketAddr, dialect: Dialect) -> String {
    let protocol = protocol(dialect);
    format!(
        "listener 0 unused.sock\n\
         listener {} {}\n\
         protocol {protocol}\n\
         socket_domain ipv4\n\
         allow_anonymous true\n\
         user root\n\
         set_tcp_nodelay true\n\
         max_queued_messages 0\n\
         max_inflight_messages 0\n\
         sys_interval 0\n\
         log_type error\n",
        address.port(),
        address.ip()
    )
}

fn sqlite(plugin: &Path) -> String {
    format!(
        "persistence_location .\n\
         plugin {}\n\
         plugin_opt_sync full\n\
         plugin_opt_flush_period 0\n",
        plugin.display()
    )
}
