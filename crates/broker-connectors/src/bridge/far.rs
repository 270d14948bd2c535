//! Reaching a bridge's far end.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use broker_core::Settings;
use mqtt_client::{Connection, Error, Options};
use mqtt_codec::{DEFAULT_MAX_REMAINING_BYTES, MAX_REMAINING_BYTES, Property, Version};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;

use super::settings::{Bridge, Plan};
use super::splice::Greeting;

/// The longest fixed header. The setting bounds what follows it, and the property the whole packet.
const HEADER_BYTES: usize = 5;
/// How many times `max_packet_bytes` is read. With its default, that is any packet.
const OVERSIZE_FACTOR: usize = 4;

pub(super) struct Dialer {
    bridge: Bridge,
    options: Options,
    /// The version and the bridge bit of the last connection.
    dialect: Option<(Version, bool)>,
    /// A CONNECT may have been answered unheard since the last connection. Only that answer would
    /// have said that the far end had lost the session.
    may_have_missed: bool,
    has_stale_secrets: bool,
}

impl Dialer {
    pub(super) fn new(plan: &Plan, own: &Settings) -> Self {
        let mut options = plan.options.clone();
        let receive_maximum = Property::ReceiveMaximum(own.receive_maximum);
        options.properties.push(receive_maximum).expect("any number fits");
        options.max_packet_bytes = read_limit_bytes(own);
        let bridge = plan.bridge.clone();
        Self { bridge, options, dialect: None, may_have_missed: true, has_stale_secrets: true }
    }

    pub(super) async fn connect(
        &mut self,
        client_id: &str,
    ) -> Result<(Connection, Greeting), String> {
        self.options.client_id = client_id.into();
        if self.has_stale_secrets {
            let (bridge, url) = (self.bridge.clone(), self.options.url.clone());
            let secrets = spawn_blocking(move || bridge.read_secrets(&url)).await;
            (self.options.credentials, self.options.tls) =
                secrets.map_err(|cause| cause.to_string())??;
        }
        let mut connection = self.open().await?;
        let mut has_session = connection.session_present();
        // A link that drops just then looks like a broker that hangs up on a newer version.
        if self.is_step_down(&connection) {
            drop(connection);
            connection = self.open().await?;
            has_session &= connection.session_present();
        }
        let dialect = dialect(&connection);
        let is_unbroken = self.dialect.replace(dialect) == Some(dialect) && !self.may_have_missed;
        (self.may_have_missed, self.has_stale_secrets) = (false, false);
        let limits = connection.limits();
        let greeting = Greeting {
            version: connection.version(),
            has_session,
            is_unbroken,
            echoes: dialect == (Version::V3_1_1, false),
            is_compressed: connection.is_compressed(),
            receive_maximum: limits.receive_maximum,
            max_qos: limits.max_qos,
            retains: limits.retain_available,
        };
        Ok((connection, greeting))
    }

    fn is_step_down(&self, connection: &Connection) -> bool {
        let best = match self.options.version {
            None | Some(Version::V5) => (Version::V5, false),
            Some(version) => (version, self.options.bridge),
        };
        dialect(connection) < self.dialect.unwrap_or(best)
    }

    async fn open(&mut self) -> Result<Connection, String> {
        let (url, has_reached) = (&self.options.url, AtomicBool::new(false));
        let dial = || async {
            let socket = TcpStream::connect((url.host(), url.port())).await?;
            has_reached.store(true, Relaxed);
            socket.set_nodelay(true)?;
            Ok(socket)
        };
        Connection::open_with(&self.options, dial).await.map_err(|cause| {
            if has_reached.load(Relaxed) {
                // Not at every attempt, since new TLS settings have no session to resume.
                self.has_stale_secrets = true;
                self.may_have_missed |= !matches!(cause, Error::Refused(_) | Error::Tls(_));
            }
            cause.to_string()
        })
    }
}

fn dialect(connection: &Connection) -> (Version, bool) {
    (connection.version(), connection.is_bridge())
}

/// The longest packet to read. A broker discards, without a word, what is past the limit that it is
/// told [MQTT5-3.1.2-25]. So the bridge reads more than the core takes, and keeps it as a dead letter.
fn read_limit_bytes(own: &Settings) -> usize {
    let oversize = own.max_packet_bytes.saturating_mul(OVERSIZE_FACTOR);
    oversize.clamp(DEFAULT_MAX_REMAINING_BYTES, MAX_REMAINING_BYTES) + HEADER_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_no_packet_is_too_long_to_read() {
        assert_eq!(read_limit_bytes(&Settings::default()), MAX_REMAINING_BYTES + HEADER_BYTES);
    }
}
