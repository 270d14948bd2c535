//! Estimating the memory and depth of a value.

use jaq_json::{Num, Val};

use super::{BOX_BYTES, ENTRY_BYTES, NODE_BYTES, meter};

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Size {
    pub(super) bytes: usize,
    pub(super) depth: u32,
}

impl Size {
    #[inline]
    pub(super) fn of(val: &Val) -> Self {
        let size = Self::within(val, &mut { usize::MAX }).expect("it has no more nodes than that");
        meter::tick(size.bytes);
        size
    }

    /// Gives up after `nodes` parts.
    pub(super) fn within(val: &Val, nodes: &mut usize) -> Option<Self> {
        *nodes = nodes.checked_sub(1)?;
        let mut sum = |own_bytes, parts: &mut dyn Iterator<Item = &Val>| {
            let mut size = Self { bytes: BOX_BYTES + own_bytes, depth: 1 };
            for part in parts {
                size = size.with_part(Self::within(part, nodes)?);
            }
            Some(size)
        };
        let bytes = match val {
            Val::Arr(items) => {
                return sum((items.capacity() - items.len()) * NODE_BYTES, &mut items.iter());
            }
            Val::Obj(map) => {
                let parts = &mut map.iter().flat_map(|(key, value)| [key, value]);
                return sum(BOX_BYTES + map.capacity() * ENTRY_BYTES, parts);
            }
            Val::TStr(text) | Val::BStr(text) => BOX_BYTES + text.len(),
            Val::Num(Num::Dec(digits)) => BOX_BYTES + digits.len(),
            Val::Num(Num::BigInt(number)) => BOX_BYTES + number.bits() as usize / 3,
            Val::Null | Val::Bool(_) | Val::Num(_) => NODE_BYTES,
        };
        Some(Self { bytes, depth: 0 })
    }

    pub(super) fn with_part(self, part: Self) -> Self {
        Self { bytes: self.bytes + part.bytes, depth: self.depth.max(part.depth + 1) }
    }

    pub(super) fn merged(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, depth: self.depth.max(other.depth) }
    }
}
