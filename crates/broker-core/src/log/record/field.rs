//! The encoding of a record's fields.
//!
//! A number is LEB128, of its two's complement if it is negative. A queue id is eight little-endian
//! bytes. Bytes, text and lists follow their length. An option is a list of at most one.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use mqtt_codec::{
    FilterBuf, PacketId, Properties, PropertiesBuf, QoS, RetainHandling, SubscribeOptions, Topic,
    TopicBuf,
};
use segment_store::{Offset, QueueId};

use super::will::Will;
use crate::ids::{DispatcherId, Sequence, SessionNumber};
use crate::message::{Sender, SubscriptionIds};
use crate::pattern::Pattern;
use crate::position::Position;
use crate::subscription::RetainedCursor;
use crate::time::Timestamp;

pub(super) trait Field<'a>: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Reads the value at the start of `input`, and moves past it.
    fn take(input: &mut &'a [u8]) -> Option<Self>;
}

/// Encodes each enum as the tag of its variant, and then the variant's fields.
macro_rules! tagged {
    ($($type:ty { $($tag:literal => $variant:ident $(($($field:ident),+))?,)+ })+) => {$(
        impl<'a> Field<'a> for $type {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                match self {$(
                    Self::$variant $(($($field),+))? => {
                        out.push($tag);
                        $($($field.put(out);)+)?
                    }
                )+}
            }

            fn take(input: &mut &'a [u8]) -> Option<Self> {
                match input.split_off_first()? {
                    $($tag => {
                        $($(let $field = Field::take(input)?;)+)?
                        Some(Self::$variant $(($($field),+))?)
                    })+
                    _ => None,
                }
            }
        }
    )+};
}

/// Encodes each struct as its fields, in the order listed.
macro_rules! untagged {
    ($($type:ty { $($field:ident),+ })+) => {$(
        impl<'a> Field<'a> for $type {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)+
            }

            fn take(input: &mut &'a [u8]) -> Option<Self> {
                Some(Self { $($field: Field::take(input)?),+ })
            }
        }
    )+};
}

/// Encodes each type as another, given the conversions there and back.
macro_rules! converted {
    ($($type:ty as $raw:ty: |$value:ident| $to_raw:expr, $from_raw:expr;)+) => {$(
        impl<'a> Field<'a> for $type {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                let $value = self;
                $to_raw.put(out);
            }

            fn take(input: &mut &'a [u8]) -> Option<Self> {
                <$raw>::take(input).and_then($from_raw)
            }
        }
    )+};
}

pub(super) use {tagged, untagged};

tagged! {
    QoS { 0 => AtMostOnce, 1 => AtLeastOnce, 2 => ExactlyOnce, }
    RetainHandling { 0 => Always, 1 => IfNew, 2 => Never, }
}

untagged! {
    SubscribeOptions { qos, no_local, retain_as_published, retain_handling }
    Range<Offset> { start, end }
}

converted! {
    bool as u64: |flag| u64::from(*flag), |raw| raw.try_into().ok();
    i64 as u64: |number| number.cast_unsigned(), |raw| Some(raw.cast_signed());
    u32 as u64: |number| u64::from(*number), |raw| raw.try_into().ok();
    usize as u64: |length| (*length as u64), |raw| raw.try_into().ok();
    NonZeroU32 as u32: |id| id.get(), NonZeroU32::new;
    PacketId as u64: |id| u64::from(id.get()), |raw| PacketId::new(raw.try_into().ok()?);
    Offset as u64: |offset| offset.get(), |raw| Some(Offset::new(raw));
    Timestamp as u64: |time| time.0, |raw| Some(Timestamp(raw));
    Sequence as u64: |sequence| sequence.0, |raw| Some(Sequence(raw));
    SessionNumber as Offset: |number| number.0, |raw| Some(SessionNumber(raw));
    DispatcherId as Offset: |id| id.0, |raw| Some(DispatcherId(raw));
    Box<[u8]> as &[u8]: |bytes| (&bytes[..]), |raw| Some(raw.into());
    &'a str as &[u8]: |text| text.as_bytes(), |raw| str::from_utf8(raw).ok();
    String as &str: |text| text.as_str(), |raw| Some(raw.into());
    Box<RetainedCursor> as RetainedCursor: |cursor| (**cursor), |raw| Some(raw.into());
    Box<Position> as &str: |position| position.to_string(), |raw| raw.parse().ok().map(Box::new);
    BTreeMap<Offset, QueueId> as Vec<(Offset, QueueId)>: |map| Vec::from_iter(map.clone()), |raw| {
        Some(raw.into_iter().collect())
    };
    Arc<Will> as Will: |will| (**will), |raw| Some(raw.into());
    Arc<str> as &str: |text| (&**text), |raw| Some(raw.into());
    Pattern as &str: |pattern| pattern.as_str(), |raw| Some(Pattern::new(raw));
    Topic<'a> as &str: |topic| topic.as_str(), |raw| Topic::new(raw).ok();
    TopicBuf as &str: |topic| topic.as_str(), |raw| raw.parse().ok();
    FilterBuf as &str: |filter| filter.as_str(), |raw| raw.parse().ok();
    Properties<'a> as &[u8]: |list| list.as_bytes(), |raw| Properties::from_bytes(raw).ok();
    PropertiesBuf as Properties: |list| list.as_properties(), |raw| {
        let mut list = PropertiesBuf::new();
        list.extend_from(raw);
        Some(list)
    };
}

impl Field<'_> for u64 {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        let mut rest = *self;
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }

    #[inline]
    fn take(input: &mut &[u8]) -> Option<Self> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = *input.split_off_first()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }
}

impl Field<'_> for QueueId {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.get().to_le_bytes());
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some(Self::new(u64::from_le_bytes(input.split_off(..8)?.try_into().ok()?)))
    }
}

impl<'a> Field<'a> for &'a [u8] {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        out.extend_from_slice(self);
    }

    #[inline]
    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let length = usize::take(input)?;
        input.split_off(..length)
    }
}

/// Encoded as one string: the client id, a null, and the user name. No client id has a null. Format
/// version 1 stored the client id alone.
impl<'a> Field<'a> for Sender<'a> {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        (self.client_id.len() + self.user.map_or(0, |user| 1 + user.len())).put(out);
        out.extend_from_slice(self.client_id.as_bytes());
        if let Some(user) = self.user {
            out.push(0);
            out.extend_from_slice(user.as_bytes());
        }
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let text = <&str>::take(input)?;
        let (client_id, user) =
            text.split_once('\0').map_or((text, None), |(id, user)| (id, Some(user)));
        Some(Self { client_id, user })
    }
}

impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self.iter(), out);
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        if bool::take(input)? { T::take(input).map(Some) } else { Some(None) }
    }
}

impl<'a, A: Field<'a>, B: Field<'a>> Field<'a> for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        Some((A::take(input)?, B::take(input)?))
    }
}

/// Encodes each collection as a list.
macro_rules! lists {
    ($($type:ty: $item:ty $(, $generic:ident)?;)+) => {$(
        impl<'a $(, $generic: Field<'a>)?> Field<'a> for $type {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                put_list(self.iter(), out);
            }

            fn take(input: &mut &'a [u8]) -> Option<Self> {
                (0..usize::take(input)?).map(|_| <$item>::take(input)).collect()
            }
        }
    )+};
}

lists! {
    Vec<T>: T, T;
    BTreeSet<Offset>: Offset;
    SubscriptionIds: NonZeroU32;
}

#[inline]
fn put_list<'a, 'b, T: Field<'a> + 'b>(
    items: impl Iterator<Item = &'b T> + Clone,
    out: &mut Vec<u8>,
) {
    items.clone().count().put(out);
    items.for_each(|item| item.put(out));
}
