//! Control messages: everything on the link that is not a text. Each is an AES-GCM frame, in either
//! profile, with a separate key for each direction.

use crate::delivery::stream::{Digest, Place};
use crate::fields::Fields;
use crate::gcm::Gcm;
use crate::key::{Key, Purpose};
use crate::{DictionaryId, MessageId, Profile, UserName};

/// The first byte: a control message, version 1.
const FORMAT: u8 = 0xc1;

/// Identifies one connection of a receiver, so that an old will does not end a new login.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Visit(pub(crate) [u8; 8]);

/// A nonce that an answer must echo, to prove that it is not a replay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Challenge(pub(crate) [u8; 8]);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ToReceiver {
    /// Asks which stream position the receiver expects next. It queues behind the texts, so once it
    /// is answered, each of them has either arrived or been lost.
    Probe(Challenge),
    /// Replaces the cancelled text with this id and digest in the stream.
    Gap(Place, MessageId, Digest),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ToSender {
    Login(Visit),
    /// Sent on a clean stop, and otherwise by the broker, as the will.
    Logout(Visit),
    Answer(Answer),
    /// The app has taken the item at this place with this digest, and so all before it.
    Receipt(Place, Digest),
    /// A message failed to verify while the receiver expected this place.
    Tampered(Visit, Place),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Answer {
    pub(crate) challenge: Challenge,
    pub(crate) visit: Visit,
    /// The next item's place. `None` while the app has items to take: another answer follows.
    pub(crate) next: Option<Place>,
    /// The last item that the app took, or zeros.
    pub(crate) last_taken: Digest,
    pub(crate) profile: Profile,
    pub(crate) dictionary: Option<DictionaryId>,
}

pub(crate) struct Control {
    to_receiver: Gcm,
    to_sender: Gcm,
}

impl Control {
    pub(crate) fn new(key: &Key, user: &UserName) -> Self {
        Self {
            to_receiver: Gcm::new(key, Purpose::ControlToReceiver, FORMAT, user),
            to_sender: Gcm::new(key, Purpose::ControlToSender, FORMAT, user),
        }
    }

    pub(crate) fn seal_for_receiver(&self, message: ToReceiver) -> Vec<u8> {
        self.to_receiver.seal(&message.encode())
    }

    pub(crate) fn seal_for_sender(&self, message: ToSender) -> Vec<u8> {
        self.to_sender.seal(&message.encode())
    }

    pub(crate) fn open_as_receiver(&self, frame: &[u8]) -> Option<ToReceiver> {
        ToReceiver::decode(Fields(&self.to_receiver.open(frame)?))
    }

    pub(crate) fn open_as_sender(&self, frame: &[u8]) -> Option<ToSender> {
        ToSender::decode(Fields(&self.to_sender.open(frame)?))
    }
}

impl ToReceiver {
    fn encode(self) -> Vec<u8> {
        match self {
            Self::Probe(challenge) => [&[1], &challenge.0[..]].concat(),
            Self::Gap(place, id, text) => [&[2], &place.0[..], &id.to_bytes(), &text.0].concat(),
        }
    }

    fn decode(mut fields: Fields<'_>) -> Option<Self> {
        Some(match fields.byte()? {
            1 => Self::Probe(Challenge(fields.array()?)),
            2 => Self::Gap(
                Place(fields.array()?),
                MessageId::from_bytes(fields.array()?),
                Digest(fields.array()?),
            ),
            _ => return None,
        })
    }
}

impl ToSender {
    fn encode(self) -> Vec<u8> {
        match self {
            Self::Login(visit) => [&[1], &visit.0[..]].concat(),
            Self::Logout(visit) => [&[2], &visit.0[..]].concat(),
            Self::Answer(answer) => [vec![3], answer.encode()].concat(),
            Self::Receipt(place, digest) => [&[4], &place.0[..], &digest.0].concat(),
            Self::Tampered(visit, place) => [&[5], &visit.0[..], &place.0].concat(),
        }
    }

    fn decode(mut fields: Fields<'_>) -> Option<Self> {
        Some(match fields.byte()? {
            1 => Self::Login(Visit(fields.array()?)),
            2 => Self::Logout(Visit(fields.array()?)),
            3 => Self::Answer(Answer::decode(fields)?),
            4 => Self::Receipt(Place(fields.array()?), Digest(fields.array()?)),
            5 => Self::Tampered(Visit(fields.array()?), Place(fields.array()?)),
            _ => return None,
        })
    }
}

impl Answer {
    const PAPER: u8 = 1;
    const HAS_NEXT: u8 = 2;
    const HAS_DICTIONARY: u8 = 4;

    fn encode(self) -> Vec<u8> {
        let flags = (Self::PAPER * u8::from(self.profile == Profile::Paper))
            | (Self::HAS_NEXT * u8::from(self.next.is_some()))
            | (Self::HAS_DICTIONARY * u8::from(self.dictionary.is_some()));
        let mut bytes =
            [&[flags], &self.challenge.0[..], &self.visit.0, &self.last_taken.0].concat();
        bytes.extend(self.next.iter().flat_map(|place| place.0));
        bytes.extend(self.dictionary.iter().flat_map(|id| id.0));
        bytes
    }

    fn decode(mut fields: Fields<'_>) -> Option<Self> {
        let flags = fields.byte()?;
        let has = |flag| flags & flag != 0;
        Some(Self {
            challenge: Challenge(fields.array()?),
            visit: Visit(fields.array()?),
            last_taken: Digest(fields.array()?),
            next: if has(Self::HAS_NEXT) { Some(Place(fields.array()?)) } else { None },
            dictionary: if has(Self::HAS_DICTIONARY) {
                Some(DictionaryId(fields.array()?))
            } else {
                None
            },
            profile: if has(Self::PAPER) { Profile::Paper } else { Profile::Sealed },
        })
    }
}
