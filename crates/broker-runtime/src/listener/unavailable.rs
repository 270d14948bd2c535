//! Turns a client away while this node of a cluster has no leader, and so no core to answer it.

use mqtt_codec::{ConnAck, DecodeError, Packet, PropertiesBuf, Property, ReasonCode, Version};

use super::ByteStream;
use crate::framing::close_with;

/// Answers the CONNECT in `first_bytes` with "server unavailable", and closes `stream`. Nothing is
/// logged, since a whole fleet gets this answer at once.
pub(super) async fn refuse(stream: impl ByteStream, first_bytes: Vec<u8>) {
    close_with(stream, &connack(&first_bytes).unwrap_or_default()).await;
}

/// The refusal, in the client's version of MQTT. `None` if the client sent no CONNECT.
fn connack(first_bytes: &[u8]) -> Option<Vec<u8>> {
    let mut properties = PropertiesBuf::new();
    let (version, reason) = match Packet::decode(first_bytes, Version::V3_1_1, first_bytes.len()) {
        Ok(Some((Packet::Connect(connect), _))) => {
            // A reason string must not take the packet past the client's limit [MQTT5-3.2.2-19].
            let is_limit = |property| matches!(property, Property::MaximumPacketSize(_));
            if connect.version == Version::V5 && !connect.properties.iter().any(is_limit) {
                properties.push(Property::ReasonString("the broker is not serving")).ok()?;
            }
            (connect.version, ReasonCode::SERVER_UNAVAILABLE)
        }
        // [MQTT-3.1.2-2]
        Err(DecodeError::UnsupportedVersion { .. }) => {
            (Version::V3_1_1, ReasonCode::UNSUPPORTED_PROTOCOL_VERSION)
        }
        _ => return None,
    };
    let (properties, mut bytes) = (properties.as_properties(), Vec::new());
    let connack = Packet::ConnAck(ConnAck { session_present: false, reason, properties });
    connack.encode(version, &mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    #[tokio::test]
    async fn a_client_is_refused_in_its_own_version_and_then_closed() {
        let explained = b"\x20\x1f\0\x88\x1c\x1f\0\x19the broker is not serving";
        let cases: [(&[u8], &[u8]); 6] = [
            (b"\x10\x0f\0\x06MQIsdp\x03\x02\0\0\0\x01a", b"\x20\x02\0\x03"),
            (b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0", b"\x20\x02\0\x03"),
            (b"\x10\x0d\0\x04MQTT\x05\x02\0\0\0\0\0", explained),
            // With a Maximum Packet Size of 8.
            (b"\x10\x12\0\x04MQTT\x05\x02\0\0\x05\x27\0\0\0\x08\0\0", b"\x20\x03\0\x88\0"),
            (b"\x10\x0c\0\x04MQTT\x09\x02\0\0\0\0", b"\x20\x02\0\x01"),
            (b"\xc0\0", b""),
        ];
        for (sent, expected) in cases {
            let ((mut client, server), mut answer) = (duplex(64), Vec::new());
            tokio::spawn(refuse(server, sent.into()));
            client.read_to_end(&mut answer).await.unwrap();
            assert_eq!(answer, expected, "{sent:?}");
        }
    }
}
