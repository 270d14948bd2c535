//! Making, comparing and printing metered values.

use std::cmp::Ordering;
use std::fmt;

use jaq_core::ValT;
use jaq_core::val::Range;
use jaq_json::Val;

use super::{Limit, MAX_STRING_BYTES, Tally, Value, json, meter};

impl jaq_std::ValT for Value {
    fn into_seq<S: FromIterator<Self>>(self) -> Result<S, Self> {
        match self.val {
            Val::Arr(_) => Ok(self.values().flatten().collect()),
            _ => Err(self),
        }
    }

    fn is_int(&self) -> bool {
        self.val.is_int()
    }

    fn as_isize(&self) -> Option<isize> {
        self.val.as_isize()
    }

    fn as_f64(&self) -> Option<f64> {
        self.val.as_f64()
    }

    fn is_utf8_str(&self) -> bool {
        self.val.is_utf8_str()
    }

    fn as_bytes(&self) -> Option<&[u8]> {
        self.tick();
        self.val.as_bytes()
    }

    fn as_sub_str(&self, part: &[u8]) -> Self {
        Self::text(part)
    }

    fn from_utf8_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self::new(Val::from_utf8_bytes(bytes))
    }
}

macro_rules! from_scalars {
    ($($type:ty),+) => {$(
        impl From<$type> for Value {
            #[inline]
            fn from(scalar: $type) -> Self {
                Self::new(scalar.into())
            }
        }
    )+};
}

from_scalars!(bool, isize, usize, f64);

impl From<String> for Value {
    #[inline]
    fn from(text: String) -> Self {
        Self::new(Val::utf8_str(text))
    }
}

impl From<Range<Self>> for Value {
    fn from(range: Range<Self>) -> Self {
        Self::new((range.start.map(|start| start.val)..range.end.map(|end| end.val)).into())
    }
}

impl FromIterator<Self> for Value {
    fn from_iter<I: IntoIterator<Item = Self>>(items: I) -> Self {
        let mut tally = Tally::new();
        let array = items.into_iter().map(|item| tally.add(item)).collect();
        tally.finish(array)
    }
}

impl Ord for Value {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        meter::tick(self.size.bytes.min(other.size.bytes));
        self.val.cmp(&other.val)
    }
}

impl PartialOrd for Value {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Value {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        meter::tick(self.size.bytes.min(other.size.bytes));
        self.val == other.val
    }
}

impl Eq for Value {}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tick();
        let text = json::write(&self.val, meter::room_bytes().min(MAX_STRING_BYTES));
        f.write_str(&text.unwrap_or_else(|| meter::exceed(Limit::Memory)))
    }
}
