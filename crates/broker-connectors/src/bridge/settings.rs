//! A bridge's settings, and their validation.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use mqtt_client::{Backoff, BrokerUrl, Credentials, Options, Tls};
use mqtt_codec::{QoS, Version};

use super::mapping::Mapping;
use crate::dispatcher::check_name;

const FIRST_RETRY: Duration = Duration::from_millis(500);

/// A link to another broker. Start from [`new`](Self::new), and give it to
/// `Broker::add_bridge`. `Debug` leaves out the URL and the credentials.
#[derive(Clone, derive_more::Debug, PartialEq, Eq)]
#[debug("Bridge {{ name: {name:?}, outbound: {outbound:?}, inbound: {inbound:?}, .. }}")]
#[non_exhaustive]
pub struct Bridge {
    /// Identifies its backlog and dead letters. Letters, digits, `.`, `_` and `-` only.
    pub name: String,
    /// The remote broker's `tcp://`, `tls://`, `ws://` or `wss://` URL, with any user and password.
    pub url: String,
    /// Filters for the topics to send, without a prefix.
    pub outbound: Vec<String>,
    /// Filters for the topics to receive, without a prefix.
    pub inbound: Vec<String>,
    /// The prefix that topics have on this broker only.
    pub local_prefix: String,
    /// The prefix that topics have on the remote broker only.
    pub remote_prefix: String,
    /// The QoS on the link, 1 or 2.
    pub qos: QoS,
    /// Whether messages published at QoS 0 are stored for the remote broker too.
    pub keep_qos0: bool,
    /// Whether to offer compression, which only another Holdfast accepts.
    pub compress: bool,
    /// The names of the dead-letter queues that get its dead letters.
    pub dead_letters: Vec<String>,
    /// The client id at the remote broker. By default a random one, which is kept in the store.
    pub client_id: Option<String>,
    /// The user name at the remote broker.
    pub username: Option<String>,
    /// The password at the remote broker.
    pub password: Option<String>,
    /// A file that holds the password, in place of `password`.
    pub password_file: Option<PathBuf>,
    /// A PEM file of the certificate authorities to trust, in place of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file of the bridge's certificate chain.
    pub cert: Option<PathBuf>,
    /// A PEM file of the private key for `cert`.
    pub key: Option<PathBuf>,
    /// The MQTT version to use.
    pub protocol: BridgeProtocol,
    /// The most messages in flight at once, if the remote broker allows as many.
    pub max_inflight: NonZeroU16,
    /// How long the link may be quiet before a ping, from 1 s to 18 h.
    pub keep_alive: Duration,
    /// How long a response may take, not counting the time to send the request.
    pub timeout: Duration,
    /// The slowest link speed to allow for before a link counts as dead.
    pub min_bytes_per_second: NonZeroU32,
    /// The longest wait before reconnecting, or before retrying a remote broker that was full.
    pub max_retry_delay: Duration,
}

/// The MQTT version that a bridge uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BridgeProtocol {
    /// MQTT 5, falling back to [`V3_1_1`](Self::V3_1_1) if the remote broker refuses it.
    Auto,
    /// MQTT 5 alone.
    V5,
    /// MQTT 3.1.1 with Mosquitto's bridge bit, or without if the remote broker refuses it.
    V3_1_1,
    /// MQTT 3.1.1 without the bridge bit, for a broker that accepts the bit but still echoes.
    V3_1_1Plain,
}

/// A bridge's validated settings, and what is derived from them.
pub(super) struct Plan {
    pub(super) bridge: Bridge,
    pub(super) mapping: Mapping,
    pub(super) options: Options,
}

impl Plan {
    pub(super) fn backoff(&self) -> Backoff {
        Backoff::new(FIRST_RETRY, self.bridge.max_retry_delay)
    }
}

impl Bridge {
    /// Creates a bridge with no filters yet, and the defaults of a `[[bridge]]` table.
    pub fn new(name: impl Into<String>, url: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            url: url.into(),
            outbound: Vec::new(),
            inbound: Vec::new(),
            local_prefix: String::new(),
            remote_prefix: String::new(),
            qos: QoS::AtLeastOnce,
            keep_qos0: true,
            compress: true,
            dead_letters: Vec::new(),
            client_id: None,
            username: None,
            password: None,
            password_file: None,
            ca: None,
            cert: None,
            key: None,
            protocol: BridgeProtocol::Auto,
            max_inflight: const { NonZeroU16::new(1024).unwrap() },
            keep_alive: Duration::from_secs(30),
            timeout: Duration::from_secs(20),
            min_bytes_per_second: const { NonZeroU32::new(250).unwrap() },
            max_retry_delay: Duration::from_secs(30),
        }
    }

    /// Checks that the bridge could start. The error never quotes a secret.
    pub fn check(&self) -> Result<(), String> {
        self.read_secrets(&self.plan()?.options.url).map(drop)
    }

    /// Validates the settings without reading any file. Secrets are read when the bridge connects.
    pub(super) fn plan(&self) -> Result<Plan, String> {
        check_name(&self.name)?;
        if self.qos == QoS::AtMostOnce {
            return Err("qos is 1 or 2, since QoS 0 is never acknowledged".into());
        }
        if self.timeout.is_zero() || self.max_retry_delay.is_zero() {
            return Err("timeout and max_retry_delay must be above zero".into());
        }
        if let Some(id) = &self.client_id {
            check_text("client_id", id)?;
        }
        let url = self.url.parse::<BrokerUrl>().map_err(|cause| cause.to_string())?;
        let mut options = Options::new(url, "");
        (options.version, options.bridge) = match self.protocol {
            BridgeProtocol::Auto => (None, true),
            BridgeProtocol::V5 => (Some(Version::V5), false),
            BridgeProtocol::V3_1_1 => (Some(Version::V3_1_1), true),
            BridgeProtocol::V3_1_1Plain => (Some(Version::V3_1_1), false),
        };
        (options.clean_start, options.compress) = (false, self.compress);
        let keep_alive = u16::try_from(self.keep_alive.as_secs()).ok().filter(|secs| *secs > 0);
        options.keep_alive_secs = keep_alive.ok_or("keep_alive must be from 1s to 18h")?;
        (options.patience, options.probe_after) = (self.timeout, Some(self.timeout / 4));
        options.slowest_bytes_per_sec = self.min_bytes_per_second;
        Ok(Plan { bridge: self.clone(), mapping: Mapping::new(self)?, options })
    }

    pub(super) fn read_secrets(
        &self,
        url: &BrokerUrl,
    ) -> Result<(Option<Credentials>, Option<Tls>), String> {
        Ok((self.credentials(url)?, self.tls(url)?))
    }

    fn credentials(&self, url: &BrokerUrl) -> Result<Option<Credentials>, String> {
        let (url_user, url_password) =
            url.credentials().cloned().map(|login| (login.username, login.password)).unzip();
        let from_file = self.password_file.as_ref().map(|path| {
            let text = broker_runtime::text::read(path)
                .map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
            match Vec::from_iter(text.trim_end_matches(['\r', '\n']).lines())[..] {
                [password] => Ok(password.into()),
                _ => Err(format!("{} must hold the password alone, on one line", path.display())),
            }
        });
        let given = self.password.clone().map(String::into_bytes);
        let passwords = [url_password.flatten(), given, from_file.transpose()?];
        let password = only("the password", passwords)?;
        if password.as_ref().is_some_and(|password| password.len() > u16::MAX.into()) {
            return Err("the password is longer than 65,535 bytes".into());
        }
        match only("the user name", [url_user, self.username.clone()])? {
            Some(username) => {
                check_text("username", &username)?;
                Ok(Some(Credentials::new(username, password)))
            }
            None if password.is_some() => Err("a password needs a username".into()),
            None => Ok(None),
        }
    }

    fn tls(&self, url: &BrokerUrl) -> Result<Option<Tls>, String> {
        let identity = match (self.cert.as_deref(), self.key.as_deref()) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            _ => return Err("cert and key go together".into()),
        };
        if url.is_tls() {
            Tls::new(self.ca.as_deref(), identity).map(Some).map_err(|cause| cause.to_string())
        } else if self.ca.is_some() || identity.is_some() {
            Err("ca, cert and key need a tls:// or wss:// URL".into())
        } else {
            Ok(None)
        }
    }
}

/// A URL that is safe to show: no credentials, and no query, which may hold a token.
pub fn without_query(url: &BrokerUrl) -> String {
    url.to_string().split('?').next().unwrap_or_default().into()
}

fn only<T>(what: &str, given: impl IntoIterator<Item = Option<T>>) -> Result<Option<T>, String> {
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (first, None) => Ok(first),
        _ => Err(format!("{what} is given twice")),
    }
}

/// Checks that `text` fits in an MQTT string [MQTT-1.5.3-2].
fn check_text(key: &str, text: &str) -> Result<(), String> {
    if text.is_empty() || text.len() > u16::MAX.into() || text.contains('\0') {
        return Err(format!("{key} must be 1 to 65,535 bytes, with no null"));
    }
    Ok(())
}
