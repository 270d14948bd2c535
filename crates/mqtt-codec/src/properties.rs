//! Lists of MQTT 5 properties, kept in their wire form.
//!
//! A list is checked once, when it is decoded or built. After that it can be stored or forwarded
//! as bytes, which keeps user properties in order `[MQTT5-3.3.2-18]` at no cost.

use std::{fmt, iter};

use nom::Parser;
use nom::multi::length_data;

use crate::property::Place;
use crate::wire::read::{self, Parsed};
use crate::wire::write;
use crate::{DecodeError, EncodeError, Property, PropertyId, Version};

/// A borrowed list of well-formed properties. Below version 5 it is always empty.
///
/// `Debug` hides Authentication Data.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Properties<'a>(&'a [u8]);

impl<'a> Properties<'a> {
    /// No properties.
    pub const EMPTY: Self = Self(&[]);

    /// Parses the output of [`as_bytes`](Self::as_bytes), such as from storage.
    ///
    /// Each property must be well formed. Which of them appear, and how often, is not checked.
    #[inline]
    pub fn from_bytes(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        Self::checked(bytes, |_| Ok(()))
    }

    /// Whether there are no properties.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The wire form, without its length prefix.
    #[inline]
    pub const fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// The properties, in wire order.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Property<'a>> + Clone {
        let mut rest = self.0;
        iter::from_fn(move || {
            if rest.is_empty() {
                return None;
            }
            let property;
            (rest, property) = Property::decode(rest).ok()?;
            Some(property)
        })
    }

    /// Each property as a one-item list, in wire order. Common values are not decoded, so this is
    /// the quick way to filter or forward properties.
    #[inline]
    pub fn split(self) -> impl Iterator<Item = (PropertyId, Self)> + Clone {
        let mut rest = self.0;
        iter::from_fn(move || {
            let (code, value) = rest.split_first()?;
            let id = PropertyId::from_code(*code)?;
            Some((id, Self(rest.split_off(..1 + id.value_bytes(value)?)?)))
        })
    }

    pub(crate) fn contains(self, id: PropertyId) -> bool {
        self.split().any(|(found, _)| found == id)
    }

    /// Reads a length and the list that follows it, if `version` has properties.
    #[inline]
    pub(crate) fn decode(input: &'a [u8], version: Version, place: Place) -> Parsed<'a, Self> {
        match (version, input) {
            (Version::V3_1 | Version::V3_1_1, rest) | (Version::V5, [0, rest @ ..]) => {
                Ok((rest, Self::EMPTY))
            }
            (Version::V5, _) => Self::decode_list(input, place),
        }
    }

    fn decode_list(input: &'a [u8], place: Place) -> Parsed<'a, Self> {
        let (input, bytes) = length_data(read::minimal_var_int).parse_complete(input)?;
        let mut seen = 0_u64;
        let properties = Self::checked(bytes, |id| {
            if !id.is_allowed_in(place) {
                return Err(DecodeError::PropertyNotAllowed(id));
            }
            let may_repeat = matches!(
                (id, place),
                (PropertyId::UserProperty, _)
                    | (PropertyId::SubscriptionIdentifier, Place::Publish)
            );
            let bit = 1 << id as u8;
            if seen & bit != 0 && !may_repeat {
                return Err(DecodeError::DuplicateProperty(id));
            }
            seen |= bit;
            Ok(())
        })?;
        Ok((input, properties))
    }

    #[inline]
    fn checked(
        bytes: &'a [u8],
        mut admit: impl FnMut(PropertyId) -> Result<(), DecodeError>,
    ) -> Result<Self, DecodeError> {
        let mut rest = bytes;
        while !rest.is_empty() {
            let property;
            (rest, property) = Property::decode(rest).map_err(read::cause)?;
            admit(property.id())?;
        }
        Ok(Self(bytes))
    }

    /// How many bytes [`encode`](Self::encode) appends.
    #[inline]
    pub(crate) fn encoded_bytes(self, version: Version) -> usize {
        match version {
            Version::V5 => write::var_int_bytes(self.0.len()) + self.0.len(),
            Version::V3_1 | Version::V3_1_1 => 0,
        }
    }

    /// Appends the length and the list, if `version` has properties.
    #[inline]
    pub(crate) fn encode(self, version: Version, out: &mut Vec<u8>) {
        if version == Version::V5 {
            write::var_int(out, self.0.len());
            out.extend_from_slice(self.0);
        }
    }
}

impl fmt::Debug for Properties<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = f.debug_list();
        for property in self.iter() {
            match property {
                Property::AuthenticationData(_) => {
                    list.entry(&format_args!("AuthenticationData(<hidden>)"))
                }
                _ => list.entry(&property),
            };
        }
        list.finish()
    }
}

/// An owned list of properties, built one at a time.
///
/// The caller must push only what the packet may carry, and no duplicates.
///
/// ```
/// use mqtt_codec::{PropertiesBuf, Property};
///
/// let mut list = PropertiesBuf::new();
/// list.push(Property::MessageExpiryInterval(60))?;
/// assert_eq!(list.as_properties().as_bytes(), [0x02, 0, 0, 0, 60]);
/// # Ok::<(), mqtt_codec::EncodeError>(())
/// ```
#[derive(derive_more::Debug, Clone, Default, PartialEq, Eq)]
#[debug("{:?}", self.as_properties())]
pub struct PropertiesBuf(Vec<u8>);

impl PropertiesBuf {
    /// An empty list, which has not allocated.
    #[inline]
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Empties the list and keeps its memory.
    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Appends `property`, or leaves the list as it was if the value has no encoding.
    pub fn push(&mut self, property: Property<'_>) -> Result<(), EncodeError> {
        write::all_or_nothing(&mut self.0, |out| property.encode(out))
    }

    /// Appends all of `properties`.
    #[inline]
    pub fn extend_from(&mut self, properties: Properties<'_>) {
        self.0.extend_from_slice(properties.0);
    }

    /// The borrowed form, to put in a packet.
    #[inline]
    pub fn as_properties(&self) -> Properties<'_> {
        Properties(&self.0)
    }
}
