//! Connects a bridge to its remote broker.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use broker_core::Settings;
use mqtt_client::{Connection, Error, Options};
use mqtt_codec::{DEFAULT_MAX_REMAINING_BYTES, MAX_REMAINING_BYTES, Property, Version};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;

use super::forwarder::Negotiated;
use super::settings::{Bridge, Plan};

/// The longest fixed header. MQTT's Maximum Packet Size counts it, and `max_packet_bytes` does not.
const HEADER_BYTES: usize = 5;
/// A bridge reads packets of up to this many times `max_packet_bytes`: by default, any packet.
const OVERSIZE_FACTOR: usize = 4;

pub(super) struct Dialer {
    bridge: Bridge,
    options: Options,
    /// The version and the bridge bit of the last connection.
    protocol: Option<(Version, bool)>,
    /// Whether a CONNACK may have been lost since the last connection. Only that CONNACK would have
    /// said that the remote broker had lost the session.
    may_have_lost_connack: bool,
    has_stale_secrets: bool,
}

impl Dialer {
    pub(super) fn new(plan: &Plan, settings: &Settings) -> Self {
        let mut options = plan.options.clone();
        let receive_maximum = Property::ReceiveMaximum(settings.receive_maximum);
        options.properties.push(receive_maximum).expect("any number fits");
        options.max_packet_bytes = read_limit_bytes(settings);
        let (bridge, protocol) = (plan.bridge.clone(), None);
        Self { bridge, options, protocol, may_have_lost_connack: true, has_stale_secrets: true }
    }

    pub(super) async fn connect(
        &mut self,
        client_id: &str,
    ) -> Result<(Connection, Negotiated), String> {
        self.options.client_id = client_id.into();
        if self.has_stale_secrets {
            let (bridge, url) = (self.bridge.clone(), self.options.url.clone());
            let secrets = spawn_blocking(move || bridge.read_secrets(&url)).await;
            (self.options.credentials, self.options.tls) =
                secrets.map_err(|cause| cause.to_string())??;
        }
        let mut connection = self.open().await?;
        let mut has_session = connection.session_present();
        // A cut during CONNECT looks like a refusal of the version, so confirm a downgrade once.
        if self.is_downgrade(&connection) {
            drop(connection);
            connection = self.open().await?;
            has_session &= connection.session_present();
        }
        let protocol = protocol(&connection);
        let is_unbroken =
            self.protocol.replace(protocol) == Some(protocol) && !self.may_have_lost_connack;
        (self.may_have_lost_connack, self.has_stale_secrets) = (false, false);
        let limits = connection.limits();
        let negotiated = Negotiated {
            version: connection.version(),
            has_session,
            is_unbroken,
            echoes: protocol == (Version::V3_1_1, false),
            is_compressed: connection.is_compressed(),
            receive_maximum: limits.receive_maximum,
            max_qos: limits.max_qos,
            retains: limits.retain_available,
        };
        Ok((connection, negotiated))
    }

    fn is_downgrade(&self, connection: &Connection) -> bool {
        let best = match self.options.version {
            None | Some(Version::V5) => (Version::V5, false),
            Some(version) => (version, self.options.bridge),
        };
        protocol(connection) < self.protocol.unwrap_or(best)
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
                // Reread secrets only if the broker was reached: rereading prevents TLS resumption.
                self.has_stale_secrets = true;
                self.may_have_lost_connack |= !matches!(cause, Error::Refused(_) | Error::Tls(_));
            }
            cause.to_string()
        })
    }
}

fn protocol(connection: &Connection) -> (Version, bool) {
    (connection.version(), connection.is_bridge())
}

/// A broker silently discards packets over the client's Maximum Packet Size [MQTT5-3.1.2-25]. So
/// the bridge reads longer ones than the core accepts, and makes dead letters of them.
fn read_limit_bytes(settings: &Settings) -> usize {
    let oversize = settings.max_packet_bytes.saturating_mul(OVERSIZE_FACTOR);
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
