//! Each cause of refusal, with the reason code that answers it. Those of properties are apart.

use mqtt_codec::DecodeError::*;
use mqtt_codec::Version::{V3_1, V3_1_1, V5};
use mqtt_codec::{
    DEFAULT_MAX_REMAINING_BYTES, DecodeError, Packet, PacketType, ReasonCode, TopicError, Version,
};

use crate::{VERSIONS, decode, encode, framed, publish};

pub(crate) const MALFORMED: ReasonCode = ReasonCode::MALFORMED_PACKET;
pub(crate) const PROTOCOL: ReasonCode = ReasonCode::PROTOCOL_ERROR;

#[track_caller]
pub(crate) fn refused(versions: &[Version], bytes: &[u8], error: DecodeError, reason: ReasonCode) {
    for &version in versions {
        let outcome = Packet::decode(bytes, version, DEFAULT_MAX_REMAINING_BYTES);
        assert_eq!(outcome, Err(error.clone()), "{bytes:02x?} at {version}");
    }
    assert_eq!(error.reason_code(), reason);
}

/// A CONNECT with the given flags and payload is refused at 3.1.1 and at 5.
#[track_caller]
fn connect_refused(flags: u8, payload: &[u8], error: DecodeError) {
    for head in [&[4, flags, 0, 0][..], &[5, flags, 0, 0, 0]] {
        let bytes = framed(0x10, &[b"\0\x04MQTT", head, payload].concat());
        refused(&VERSIONS, &bytes, error.clone(), MALFORMED);
    }
}

#[test]
fn reserved_type_is_refused_at_the_first_byte() {
    refused(&VERSIONS, b"\0", ReservedPacketType(0), MALFORMED);
    refused(&[V3_1, V3_1_1], b"\xf0", ReservedPacketType(15), MALFORMED);
}

/// [MQTT-2.2.2-2] [MQTT-3.6.1-1] [MQTT-3.8.1-1] [MQTT-3.10.1-1] [MQTT-3.14.1-1] [MQTT5-2.1.3-1]
#[test]
fn reserved_flags_are_refused_at_the_first_byte() {
    let valid = b"\x20\x40\x50\x62\x70\x82\x90\xa2\xb0\xc0\xd0\xe0\xf0";
    for first_byte in (0x20..0x30).chain(0x40..=0xff) {
        match Packet::decode(&[first_byte], V5, 0) {
            Ok(None) => assert!(valid.contains(&first_byte)),
            Err(ReservedFlags { flags, .. }) if !valid.contains(&first_byte) => {
                assert_eq!(flags, first_byte & 0x0f);
            }
            other => panic!("{first_byte:#04x} gave {other:?}"),
        }
    }
    let pubrel = ReservedFlags { packet: PacketType::PubRel, flags: 0 };
    refused(&VERSIONS, b"\x60\x02\0\x01", pubrel, MALFORMED);
}

#[test]
fn only_mqtt_3_1_may_set_the_unused_flags_of_connect_and_of_later_packets() {
    for flags in 1..=0x0f {
        let decode = |rest: &[u8], version| {
            let bytes = [&[rest[0] | flags], &rest[1..]].concat();
            Packet::decode(&bytes, version, 100).map(|found| found.unwrap().0.packet_type())
        };
        let refusal = |packet| Err(ReservedFlags { packet, flags });
        assert_eq!(decode(b"\x10\x0f\0\x06MQIsdp\x03\x02\0\0\0\x01c", V5), Ok(PacketType::Connect));
        let connect = refusal(PacketType::Connect);
        assert_eq!(decode(b"\x10\x0d\0\x04MQTT\x04\x02\0\0\0\x01c", V3_1), connect);
        assert_eq!(decode(b"\x10\x0e\0\x04MQTT\x05\x02\0\0\0\0\x01c", V3_1), connect);
        assert_eq!(decode(b"\x40\x02\0\x01", V3_1), Ok(PacketType::PubAck));
        assert_eq!(decode(b"\xc0\0", V3_1), Ok(PacketType::PingReq));
        assert_eq!(decode(b"\xc0\0", V3_1_1), refusal(PacketType::PingReq));
    }
}

/// [MQTT-3.3.1-4] [MQTT5-3.3.1-4] [MQTT-3.1.2-14] [MQTT5-3.1.2-12]
#[test]
fn qos_3_is_refused() {
    refused(&VERSIONS, b"\x36", InvalidQoS, MALFORMED);
    connect_refused(0b1_1100, b"\0\0", InvalidQoS);
}

/// [MQTT-3.3.1-2] [MQTT5-3.3.1-2]
#[test]
fn dup_at_qos_0_is_refused() {
    refused(&VERSIONS, b"\x38", DupAtQoS0, MALFORMED);
}

#[test]
fn length_of_five_bytes_is_refused_at_the_fourth() {
    refused(&VERSIONS, b"\x30\x80\x80\x80\x80", LengthTooLong, MALFORMED);
    refused(&[V5], b"\xe0\x06\0\xff\xff\xff\xff\x01", LengthTooLong, MALFORMED);
}

/// [MQTT5-1.5.5-1]
#[test]
fn padded_length_is_refused_at_version_5() {
    refused(&[V5], b"\xc0\x80\0", LengthNotMinimal, MALFORMED);
    refused(&[V5], b"\xe0\x03\0\x80\0", LengthNotMinimal, MALFORMED);
    refused(&VERSIONS, b"\x10\x8d\0\0\x04MQTT\x05\0\0\0\0\0\0", LengthNotMinimal, MALFORMED);
}

#[test]
fn length_above_the_limit_is_refused_from_the_header() {
    let error = PacketTooLarge { remaining_bytes: (64 << 20) + 1, limit_bytes: 64 << 20 };
    refused(&VERSIONS, b"\x30\x81\x80\x80\x20", error, ReasonCode::PACKET_TOO_LARGE);
    let error = PacketTooLarge { remaining_bytes: 2, limit_bytes: 1 };
    assert_eq!(Packet::decode(b"\x40\x02\0\x01", V5, 1), Err(error));
}

#[test]
fn packet_of_exactly_the_limit_is_taken() {
    let packet = Packet::Publish(publish(&[0; 997]));
    let bytes = encode(&packet, V3_1_1);
    assert_eq!(Packet::decode(&bytes, V3_1_1, 1000), Ok(Some((packet, 1003))));
    assert!(matches!(Packet::decode(&bytes, V3_1_1, 999), Err(PacketTooLarge { .. })));
}

#[test]
fn field_cannot_run_into_the_next_packet() {
    refused(&VERSIONS, b"\x30\x03\0\x02t\xc0\0", Truncated, MALFORMED);
    refused(&VERSIONS, b"\x32\x04\0\x01t\x01\xc0\0", Truncated, MALFORMED);
    refused(&VERSIONS, b"\x40\x01\x01\xc0\0", Truncated, MALFORMED);
    refused(&[V3_1_1], b"\x82\x09\0\x01\0\x01t\0\0\x01u", Truncated, MALFORMED);
    refused(&[V5], b"\x30\x03\0\x01t", Truncated, MALFORMED);
    refused(&[V5], b"\x30\x04\0\x01t\x80", Truncated, MALFORMED);
    refused(&[V5], b"\x30\x09\0\x01t\x02\x02\0\0\0\0", Truncated, MALFORMED);
}

/// [MQTT-3.1.2-9] [MQTT-3.1.2-19] [MQTT-3.1.2-21] [MQTT-3.1.3-3]
#[test]
fn connect_must_have_what_its_flags_announce() {
    connect_refused(0, b"", Truncated);
    connect_refused(0x04, b"\0\0", Truncated);
    connect_refused(0x80, b"\0\0", Truncated);
    connect_refused(0xc0, b"\0\0\0\x01u", Truncated);
}

/// [MQTT-3.1.2-18] [MQTT-3.1.2-20]
#[test]
fn bytes_after_the_last_field_are_refused() {
    connect_refused(0, b"\0\0\0\x01u", TrailingBytes);
    refused(&VERSIONS, b"\xc0\x01\0", TrailingBytes, MALFORMED);
    refused(&[V3_1, V3_1_1], b"\x40\x03\0\x01\0", TrailingBytes, MALFORMED);
    refused(&[V3_1, V3_1_1], b"\xe0\x01\0", TrailingBytes, MALFORMED);
    refused(&[V5], b"\x40\x05\0\x01\0\0\0", TrailingBytes, MALFORMED);
}

/// [MQTT-1.5.3-1] [MQTT5-1.5.4-1]
#[test]
fn invalid_utf8_is_refused() {
    // A stray byte, a surrogate, an overlong U+0000 and a sequence that is cut short.
    for text in [b"\0\x03ab\xff", b"\0\x03\xed\xa0\x80", b"\0\x03a\xc0\x80", b"\0\x03a\xe2\x82"] {
        refused(&VERSIONS, &framed(0x30, text), InvalidUtf8, MALFORMED);
        connect_refused(0, text, InvalidUtf8);
    }
}

/// [MQTT-1.5.3-2] [MQTT5-1.5.4-2]
#[test]
fn null_character_is_refused_in_any_string() {
    connect_refused(0, b"\0\x01\0", NullCharacter);
    connect_refused(0x80, b"\0\0\0\x01\0", NullCharacter);
    refused(&VERSIONS, b"\x30\x04\0\x02t\0", NullCharacter, MALFORMED);
    refused(&[V3_1_1], b"\xa2\x05\0\x01\0\x01\0", NullCharacter, MALFORMED);
    refused(&[V5], b"\xe0\x06\0\x04\x1f\0\x01\0", NullCharacter, MALFORMED);
}

/// [MQTT-3.3.2-2] [MQTT5-3.3.2-2] [MQTT-4.7.3-1]
#[test]
fn bad_topic_name_is_refused() {
    let (wildcard, reason) =
        (InvalidTopic(TopicError::WildcardInName), ReasonCode::TOPIC_NAME_INVALID);
    refused(&VERSIONS, b"\x30\x04\0\x01#\0", wildcard.clone(), reason);
    refused(&VERSIONS, b"\x10\x11\0\x04MQTT\x04\x04\0\0\0\0\0\x01+\0\0", wildcard, reason);
    refused(&[V3_1, V3_1_1], b"\x30\x02\0\0", InvalidTopic(TopicError::Empty), reason);
}

#[test]
fn empty_topic_needs_an_alias() {
    refused(&[V5], b"\x30\x03\0\0\0", MissingTopic, PROTOCOL);
    refused(&[V5], b"\x30\x05\0\0\x02\x01\0", MissingTopic, PROTOCOL);
}

/// [MQTT-4.7.1-2] [MQTT-4.7.3-1]
#[test]
fn bad_filter_is_refused() {
    let reason = ReasonCode::TOPIC_FILTER_INVALID;
    let misplaced = InvalidFilter(TopicError::MisplacedMultiLevelWildcard);
    refused(&[V3_1, V3_1_1], b"\x82\x07\0\x01\0\x02#/\0", misplaced, reason);
    refused(&[V5], b"\xa2\x05\0\x01\0\0\0", InvalidFilter(TopicError::Empty), reason);
}

/// [MQTT-2.3.1-1] [MQTT5-2.2.1-3]
#[test]
fn packet_id_0_is_refused() {
    refused(&VERSIONS, b"\x32\x05\0\x01t\0\0", PacketIdZero, PROTOCOL);
    for first_byte in [0x40, 0x50, 0x62, 0x70, 0x82, 0x90, 0xa2, 0xb0] {
        refused(&VERSIONS, &[first_byte, 2, 0, 0], PacketIdZero, PROTOCOL);
    }
}

/// [MQTT-3.1.2-1] [MQTT-3.1.2-2] [MQTT5-3.1.2-1] [MQTT5-3.1.2-2]
#[test]
fn unknown_protocol_and_unknown_level_are_told_apart() {
    let reason = ReasonCode::UNSUPPORTED_PROTOCOL_VERSION;
    refused(&VERSIONS, b"\x10\x07\0\x04mqtt\x04", UnknownProtocol, reason);
    refused(&VERSIONS, b"\x10\x07\0\x04MQTT\x06", UnsupportedVersion { level: 6 }, reason);
    refused(&VERSIONS, b"\x10\x07\0\x04MQTT\x03", UnsupportedVersion { level: 3 }, reason);
    refused(&VERSIONS, b"\x10\x09\0\x06MQIsdp\x84", UnsupportedVersion { level: 0x84 }, reason);
}

/// [MQTT-3.1.2-3] [MQTT5-3.1.2-3]
#[test]
fn reserved_connect_flag_is_refused() {
    connect_refused(1, b"\0\0", ReservedConnectFlag);
}

/// [MQTT-3.1.2-13] [MQTT5-3.1.2-11]
#[test]
fn will_qos_needs_a_will() {
    connect_refused(0x08, b"\0\0", WillQoSWithoutWill);
    connect_refused(0x10, b"\0\0", WillQoSWithoutWill);
}

/// [MQTT-3.1.2-15] [MQTT5-3.1.2-13]
#[test]
fn will_retain_needs_a_will() {
    connect_refused(0x20, b"\0\0", WillRetainWithoutWill);
}

/// [MQTT-3.1.2-22]
#[test]
fn password_needs_a_user_name_below_version_5() {
    let bytes = b"\x10\x0f\0\x04MQTT\x04\x40\0\0\0\0\0\x01p";
    refused(&VERSIONS, bytes, PasswordWithoutUsername, MALFORMED);
}

/// [MQTT5-3.2.2-1]
#[test]
fn reserved_connack_flags_are_refused() {
    refused(&[V3_1_1, V5], b"\x20\x02\x02\0", ReservedConnAckFlags, MALFORMED);
}

/// [MQTT-3.2.2-4] [MQTT5-3.2.2-6]
#[test]
fn refusal_cannot_report_a_session() {
    refused(&[V3_1_1], b"\x20\x02\x01\x05", SessionPresentInRefusal, PROTOCOL);
    refused(&[V5], b"\x20\x03\x01\x87\0", SessionPresentInRefusal, PROTOCOL);
}

/// [MQTT-3.9.3-2] [MQTT5-3.4.2-1] [MQTT5-3.6.2-1] [MQTT5-3.14.2-1] [MQTT5-3.15.2-1]
#[test]
fn reason_must_be_one_of_its_packets() {
    let cases: [(Version, &[u8], PacketType); 7] = [
        (V3_1_1, b"\x20\x02\0\x06", PacketType::ConnAck),
        (V3_1_1, b"\x90\x03\0\x01\x87", PacketType::SubAck),
        (V5, b"\x40\x03\0\x01\x92", PacketType::PubAck),
        (V5, b"\x62\x03\0\x01\x80", PacketType::PubRel),
        (V5, b"\xb0\x04\0\x01\0\x01", PacketType::UnsubAck),
        (V5, b"\xe0\x01\xff", PacketType::Disconnect),
        (V5, b"\xf0\x01\x04", PacketType::Auth),
    ];
    for (version, bytes, packet) in cases {
        let code = *bytes.last().unwrap();
        refused(&[version], bytes, InvalidReasonCode { packet, code }, PROTOCOL);
    }
}

/// [MQTT-3.8.3-3] [MQTT-3.10.3-2] [MQTT5-3.8.3-2] [MQTT5-3.10.3-2]
#[test]
fn empty_list_is_refused() {
    for (first_byte, packet) in
        [(0x82, PacketType::Subscribe), (0x90, PacketType::SubAck), (0xa2, PacketType::Unsubscribe)]
    {
        refused(&[V3_1, V3_1_1], &framed(first_byte, b"\0\x01"), EmptyList(packet), PROTOCOL);
        refused(&[V5], &framed(first_byte, b"\0\x01\0"), EmptyList(packet), PROTOCOL);
    }
}

/// [MQTT-3.8.3-4] [MQTT5-3.8.3-5]
#[test]
fn bad_subscription_options_are_refused() {
    refused(&[V3_1_1], b"\x82\x06\0\x01\0\x01t\x04", ReservedSubscribeOptions, MALFORMED);
    refused(&[V3_1_1], b"\x82\x06\0\x01\0\x01t\x03", InvalidSubscribeQoS, PROTOCOL);
    refused(&[V5], b"\x82\x07\0\x01\0\0\x01t\x40", ReservedSubscribeOptions, MALFORMED);
    refused(&[V5], b"\x82\x07\0\x01\0\0\x01t\x30", InvalidRetainHandling, PROTOCOL);
}

/// [MQTT5-3.8.3-4]
#[test]
fn no_local_is_refused_on_a_shared_subscription() {
    refused(&[V5], b"\x82\x10\0\x01\0\0\x0a$share/g/t\x04", NoLocalOnShared, PROTOCOL);
    assert!(decode(b"\x82\x10\0\x01\0\0\x0a$share/g/t\x08", V5).is_ok());
}
