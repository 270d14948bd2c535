//! CONNECT, which names the version that it and the rest of the connection are written in.

use nom::Parser;
use nom::combinator::cond;
use nom::number::complete::{be_u16, u8};

use crate::property::Place;
use crate::wire::read::{self, Parsed};
use crate::wire::write::{self, Written};
use crate::{DecodeError, EncodeError, PacketType, Properties, PropertyId, QoS, Topic, Version};

/// The bit of the protocol level that marks a bridge.
const BRIDGE: u8 = 0x80;

// The connect flags.
const RESERVED: u8 = 1;
const CLEAN_START: u8 = 1 << 1;
const WILL: u8 = 1 << 2;
const WILL_QOS_SHIFT: u8 = 3;
const WILL_QOS: u8 = 0b11 << WILL_QOS_SHIFT;
const WILL_RETAIN: u8 = 1 << 5;
const PASSWORD: u8 = 1 << 6;
const USERNAME: u8 = 1 << 7;

/// The first packet of a connection. `Debug` hides the password.
#[derive(derive_more::Debug, Clone, PartialEq, Eq)]
pub struct Connect<'a> {
    /// The version that the client speaks.
    pub version: Version,
    /// The top bit of the protocol level, by which Mosquitto's bridges make themselves known.
    pub bridge: bool,
    /// Clean Start at version 5, Clean Session below it.
    pub clean_start: bool,
    /// The longest that the client will stay silent. 0 is no limit.
    pub keep_alive_secs: u16,
    /// The name of the session. Whether it may be empty is for the server to say.
    pub client_id: &'a str,
    /// What to publish if the connection is lost.
    pub will: Option<Will<'a>>,
    /// The user name.
    pub username: Option<&'a str>,
    /// The password. Below version 5 it needs a user name.
    #[debug("{:?}", password.map(|_| format_args!("<hidden>")))]
    pub password: Option<&'a [u8]>,
    /// The properties of the connection and the session.
    pub properties: Properties<'a>,
}

/// The message that the server publishes for a client that is gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Will<'a> {
    /// Where it goes.
    pub topic: Topic<'a>,
    /// The application's bytes, at most 65535.
    pub payload: &'a [u8],
    /// The QoS to publish it at.
    pub qos: QoS,
    /// Whether to retain it.
    pub retain: bool,
    /// The will delay, and the properties of the message.
    pub properties: Properties<'a>,
}

impl<'a> Connect<'a> {
    pub(super) fn decode(input: &'a [u8]) -> Parsed<'a, Self> {
        let (input, (version, bridge)) = protocol(input)?;
        let (input, flags) = u8(input)?;
        check_flags(flags, version)?;
        let (input, keep_alive_secs) = be_u16(input)?;
        let (input, properties) = Properties::decode(input, version, Place::Connect)?;
        if properties.contains(PropertyId::AuthenticationData)
            && !properties.contains(PropertyId::AuthenticationMethod)
        {
            return Err(DecodeError::AuthenticationDataWithoutMethod.into());
        }

        // [MQTT-3.1.3-1] [MQTT5-3.1.3-1]
        let (input, client_id) = read::string(input)?;
        let will = |input| Will::decode(input, flags, version);
        let (input, will) = cond(flags & WILL != 0, will).parse_complete(input)?;
        // MQTT 3.1 lets the packet end before credentials that its flags announce.
        let has = |flag: u8, rest: &[u8]| {
            flags & flag != 0 && (version != Version::V3_1 || !rest.is_empty())
        };
        let (input, username) = cond(has(USERNAME, input), read::string).parse_complete(input)?;
        let (input, password) = cond(has(PASSWORD, input), read::binary).parse_complete(input)?;

        let connect = Self {
            version,
            bridge,
            clean_start: flags & CLEAN_START != 0,
            keep_alive_secs,
            client_id,
            will,
            username,
            password,
            properties,
        };
        Ok((input, connect))
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) -> Written {
        let flags = self.flags();
        if password_lacks_username(flags, self.version) {
            return Err(EncodeError::PasswordWithoutUsername);
        }
        write::packet(out, PacketType::Connect.first_byte(), |out| {
            write::binary(out, self.version.protocol_name())?;
            out.extend([self.version.level() | bit(self.bridge, BRIDGE), flags]);
            write::u16(out, self.keep_alive_secs);
            self.properties.encode(self.version, out);
            write::string(out, self.client_id)?;
            if let Some(will) = &self.will {
                will.properties.encode(self.version, out);
                write::string(out, will.topic.as_str())?;
                write::binary(out, will.payload)?;
            }
            if let Some(username) = self.username {
                write::string(out, username)?;
            }
            if let Some(password) = self.password {
                write::binary(out, password)?;
            }
            Ok(())
        })
    }

    fn flags(&self) -> u8 {
        let will = self.will.map_or(0, |will| {
            WILL | will.qos.level() << WILL_QOS_SHIFT | bit(will.retain, WILL_RETAIN)
        });
        will | bit(self.clean_start, CLEAN_START)
            | bit(self.username.is_some(), USERNAME)
            | bit(self.password.is_some(), PASSWORD)
    }
}

impl<'a> Will<'a> {
    fn decode(input: &'a [u8], flags: u8, version: Version) -> Parsed<'a, Self> {
        // [MQTT-3.1.2-14] [MQTT5-3.1.2-12]
        let qos =
            QoS::from_level((flags & WILL_QOS) >> WILL_QOS_SHIFT).ok_or(DecodeError::InvalidQoS)?;
        let (input, properties) = Properties::decode(input, version, Place::Will)?;
        let (input, (topic, payload)) = (read::topic, read::binary).parse_complete(input)?;
        Ok((input, Self { topic, payload, qos, retain: flags & WILL_RETAIN != 0, properties }))
    }
}

/// The protocol name `[MQTT-3.1.2-1]` and level `[MQTT-3.1.2-2]`, as a version and the bridge bit.
fn protocol(input: &[u8]) -> Parsed<'_, (Version, bool)> {
    let (input, name) = read::binary(input)?;
    let mut named = Version::ALL.into_iter().filter(|v| v.protocol_name() == name).peekable();
    named.peek().ok_or(DecodeError::UnknownProtocol)?;
    let (input, level) = u8(input)?;
    let version = named
        .find(|version| version.level() == level & !BRIDGE)
        .ok_or(DecodeError::UnsupportedVersion { level })?;
    Ok((input, (version, level & BRIDGE != 0)))
}

fn check_flags(flags: u8, version: Version) -> Result<(), DecodeError> {
    if password_lacks_username(flags, version) {
        return Err(DecodeError::PasswordWithoutUsername);
    }
    // MQTT 3.1 gives the remaining bits no meaning, and does not ask that they be 0.
    if version == Version::V3_1 {
        return Ok(());
    }
    let without_will = if flags & WILL == 0 { flags } else { 0 };
    if flags & RESERVED != 0 {
        // [MQTT-3.1.2-3] [MQTT5-3.1.2-3]
        Err(DecodeError::ReservedConnectFlag)
    } else if without_will & WILL_QOS != 0 {
        // [MQTT-3.1.2-13] [MQTT5-3.1.2-11]
        Err(DecodeError::WillQoSWithoutWill)
    } else if without_will & WILL_RETAIN != 0 {
        // [MQTT-3.1.2-15] [MQTT5-3.1.2-13]
        Err(DecodeError::WillRetainWithoutWill)
    } else {
        Ok(())
    }
}

/// `[MQTT-3.1.2-22]`, a rule that version 5 drops.
fn password_lacks_username(flags: u8, version: Version) -> bool {
    version != Version::V5 && flags & (USERNAME | PASSWORD) == PASSWORD
}

const fn bit(is_set: bool, mask: u8) -> u8 {
    if is_set { mask } else { 0 }
}
