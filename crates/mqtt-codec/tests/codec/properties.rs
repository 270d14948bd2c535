//! Every property: its bytes, where it may stand, how often, and with what values.

use std::num::NonZero;

use mqtt_codec::Property::*;
use mqtt_codec::Version::V5;
use mqtt_codec::{
    DecodeError, EncodeError, Properties, PropertiesBuf, Property, PropertyId, QoS, ReasonCode,
    Topic,
};

use crate::decode_errors::{MALFORMED, PROTOCOL, refused};
use crate::{decode, framed, list};

/// A place for properties: its name, its packet's first byte, the body before the list and after
/// it, and the identifiers that the standard's section on that packet gives.
type Place = (&'static str, u8, &'static [u8], &'static [u8], &'static [u8]);

const PLACES: [Place; 14] = [
    ("CONNECT", 0x10, b"\0\x04MQTT\x05\0\0\0", b"\0\0", b"\x11\x21\x27\x22\x19\x17\x26\x15\x16"),
    (
        "will",
        0x10,
        b"\0\x04MQTT\x05\x04\0\0\0\0\0",
        b"\0\x01w\0\0",
        b"\x18\x01\x02\x03\x08\x09\x26",
    ),
    (
        "CONNACK",
        0x20,
        b"\0\0",
        b"",
        b"\x11\x21\x24\x25\x27\x12\x22\x1f\x26\x28\x29\x2a\x13\x1a\x1c\x15\x16",
    ),
    ("PUBLISH", 0x30, b"\0\x01t", b"", b"\x01\x02\x23\x08\x09\x26\x0b\x03"),
    ("PUBACK", 0x40, b"\0\x01\0", b"", b"\x1f\x26"),
    ("PUBREC", 0x50, b"\0\x01\0", b"", b"\x1f\x26"),
    ("PUBREL", 0x62, b"\0\x01\0", b"", b"\x1f\x26"),
    ("PUBCOMP", 0x70, b"\0\x01\0", b"", b"\x1f\x26"),
    ("SUBSCRIBE", 0x82, b"\0\x01", b"\0\x01t\0", b"\x0b\x26"),
    ("SUBACK", 0x90, b"\0\x01", b"\0", b"\x1f\x26"),
    ("UNSUBSCRIBE", 0xa2, b"\0\x01", b"\0\x01t", b"\x26"),
    ("UNSUBACK", 0xb0, b"\0\x01", b"\0", b"\x1f\x26"),
    ("DISCONNECT", 0xe0, b"\0", b"", b"\x11\x1f\x26\x1c"),
    ("AUTH", 0xf0, b"\x18", b"", b"\x15\x16\x1f\x26"),
];

const METHOD: &[u8] = b"\x15\0\x01m";

fn place(name: &str) -> Place {
    PLACES.into_iter().find(|place| place.0 == name).unwrap()
}

/// The identifiers that the place called `name` may have.
pub(crate) fn allowed_in(name: &str) -> &'static [u8] {
    place(name).4
}

fn packet_with(name: &str, list: &[u8]) -> Vec<u8> {
    let (_, first_byte, before, after, _) = place(name);
    framed(first_byte, &[before, &[list.len() as u8], list, after].concat())
}

/// One of each property, with its bytes.
pub(crate) fn samples() -> [(Property<'static>, &'static [u8]); 27] {
    [
        (PayloadFormatIndicator(true), b"\x01\x01"),
        (MessageExpiryInterval(0x0102_0304), b"\x02\x01\x02\x03\x04"),
        (ContentType("é"), b"\x03\0\x02\xc3\xa9"),
        (ResponseTopic(Topic::new("r").unwrap()), b"\x08\0\x01r"),
        (CorrelationData(b"\0\xff"), b"\x09\0\x02\0\xff"),
        (SubscriptionIdentifier(NonZero::new(268_435_455).unwrap()), b"\x0b\xff\xff\xff\x7f"),
        (SessionExpiryInterval(u32::MAX), b"\x11\xff\xff\xff\xff"),
        (AssignedClientIdentifier("c"), b"\x12\0\x01c"),
        (ServerKeepAlive(300), b"\x13\x01\x2c"),
        (AuthenticationMethod("m"), METHOD),
        (AuthenticationData(b"d"), b"\x16\0\x01d"),
        (RequestProblemInformation(false), b"\x17\0"),
        (WillDelayInterval(5), b"\x18\0\0\0\x05"),
        (RequestResponseInformation(true), b"\x19\x01"),
        (ResponseInformation("i"), b"\x1a\0\x01i"),
        (ServerReference("s"), b"\x1c\0\x01s"),
        (ReasonString(""), b"\x1f\0\0"),
        (ReceiveMaximum(NonZero::new(20).unwrap()), b"\x21\0\x14"),
        (TopicAliasMaximum(0), b"\x22\0\0"),
        (TopicAlias(NonZero::new(256).unwrap()), b"\x23\x01\0"),
        (MaximumQoS(QoS::AtLeastOnce), b"\x24\x01"),
        (RetainAvailable(false), b"\x25\0"),
        (UserProperty("k", "v"), b"\x26\0\x01k\0\x01v"),
        (MaximumPacketSize(NonZero::new(65_536).unwrap()), b"\x27\0\x01\0\0"),
        (WildcardSubscriptionAvailable(true), b"\x28\x01"),
        (SubscriptionIdentifierAvailable(false), b"\x29\0"),
        (SharedSubscriptionAvailable(true), b"\x2a\x01"),
    ]
}

#[test]
fn each_property_has_its_bytes() {
    let mut buffer = PropertiesBuf::new();
    for (property, bytes) in samples() {
        buffer.clear();
        buffer.push(property).unwrap();
        assert_eq!(buffer.as_properties().as_bytes(), bytes);
        assert_eq!(list(bytes).iter().collect::<Vec<_>>(), [property]);
    }
}

#[test]
fn property_stands_only_where_the_standard_puts_it() {
    for (name, .., allowed) in PLACES {
        for (property, bytes) in samples() {
            if allowed.contains(&bytes[0]) {
                let method =
                    if property.id() == PropertyId::AuthenticationData { METHOD } else { b"" };
                let packet = packet_with(name, &[bytes, method].concat());
                assert!(decode(&packet, V5).is_ok(), "{property:?} in {name}");
            } else {
                let error = DecodeError::PropertyNotAllowed(property.id());
                refused(&[V5], &packet_with(name, bytes), error, MALFORMED);
            }
        }
    }
}

#[test]
fn only_user_properties_and_a_messages_subscription_identifiers_repeat() {
    for (name, .., allowed) in PLACES {
        for (property, bytes) in samples().into_iter().filter(|(_, b)| allowed.contains(&b[0])) {
            let packet = packet_with(name, &[bytes, b"\x26\0\0\0\0", bytes].concat());
            if matches!(
                (property, name),
                (UserProperty(..), _) | (SubscriptionIdentifier(_), "PUBLISH")
            ) {
                assert!(decode(&packet, V5).is_ok(), "{property:?} in {name}");
            } else {
                refused(&[V5], &packet, DecodeError::DuplicateProperty(property.id()), PROTOCOL);
            }
        }
    }
}

/// [MQTT5-3.3.2-14]
#[test]
fn illegal_value_is_refused() {
    let cases: [(&str, &[u8], PropertyId); 8] = [
        ("PUBLISH", b"\x01\x02", PropertyId::PayloadFormatIndicator),
        ("PUBLISH", b"\x08\0\x01#", PropertyId::ResponseTopic),
        ("will", b"\x08\0\0", PropertyId::ResponseTopic),
        ("SUBSCRIBE", b"\x0b\0", PropertyId::SubscriptionIdentifier),
        ("CONNECT", b"\x17\x02", PropertyId::RequestProblemInformation),
        ("CONNECT", b"\x21\0\0", PropertyId::ReceiveMaximum),
        ("CONNECT", b"\x27\0\0\0\0", PropertyId::MaximumPacketSize),
        ("CONNACK", b"\x24\x02", PropertyId::MaximumQoS),
    ];
    for (name, bytes, id) in cases {
        refused(&[V5], &packet_with(name, bytes), DecodeError::InvalidPropertyValue(id), PROTOCOL);
    }
}

/// [MQTT5-3.3.2-8]
#[test]
fn topic_alias_0_is_refused() {
    let packet = packet_with("PUBLISH", b"\x23\0\0");
    refused(&[V5], &packet, DecodeError::TopicAliasZero, ReasonCode::TOPIC_ALIAS_INVALID);
}

#[test]
fn unknown_property_is_refused() {
    for code in (0..=255).filter(|&code| samples().iter().all(|(_, bytes)| bytes[0] != code)) {
        let packet = packet_with("PUBLISH", &[code, 0]);
        refused(&[V5], &packet, DecodeError::UnknownProperty(code), MALFORMED);
    }
}

#[test]
fn authentication_data_needs_a_method() {
    let packet = packet_with("CONNECT", b"\x16\0\0");
    refused(&[V5], &packet, DecodeError::AuthenticationDataWithoutMethod, PROTOCOL);
}

/// [MQTT5-3.3.2-18]
#[test]
fn list_splits_into_its_properties() {
    let bytes = samples().map(|(_, bytes)| bytes).concat();
    let parts = Properties::from_bytes(&bytes).unwrap().split();
    let parts = Vec::from_iter(parts.map(|(id, one)| (id, one.as_bytes())));
    assert_eq!(parts, samples().map(|(property, bytes)| (property.id(), bytes)));
}

#[test]
fn list_keeps_its_order() {
    let mut buffer = PropertiesBuf::new();
    buffer.push(UserProperty("z", "1")).unwrap();
    buffer.extend_from(list(b"\x26\0\x01k\0\x012\x26\0\x01z\0\x013"));
    let expected = [UserProperty("z", "1"), UserProperty("k", "2"), UserProperty("z", "3")];
    assert_eq!(buffer.as_properties().iter().collect::<Vec<_>>(), expected);
}

#[test]
fn stored_bytes_need_only_be_well_formed() {
    assert_eq!(list(b"\x24\0\x24\0\x23\0\x01").iter().count(), 3);
    for (_, bytes) in samples() {
        for end in 1..bytes.len() {
            assert_eq!(Properties::from_bytes(&bytes[..end]), Err(DecodeError::Truncated));
        }
    }
}

#[test]
fn failed_push_leaves_the_list_as_it_was() {
    let long = "x".repeat(65_536);
    let too_high = SubscriptionIdentifier(NonZero::new(268_435_456).unwrap());
    let mut buffer = PropertiesBuf::new();
    buffer.push(RetainAvailable(true)).unwrap();
    for (property, error) in [
        (UserProperty("name", &long), EncodeError::FieldTooLong),
        (ReasonString("\0"), EncodeError::NullCharacter),
        (MaximumQoS(QoS::ExactlyOnce), EncodeError::InvalidPropertyValue(PropertyId::MaximumQoS)),
        (too_high, EncodeError::InvalidPropertyValue(PropertyId::SubscriptionIdentifier)),
    ] {
        assert_eq!(buffer.push(property), Err(error));
        assert_eq!(buffer.as_properties().as_bytes(), b"\x25\x01");
    }
}
