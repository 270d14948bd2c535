//! jq's operators on metered values. Those whose result may dwarf their operands ask for room first.

use std::ops::{Add, Div, Mul, Neg, Rem, Sub};

use jaq_core::ValR;
use jaq_json::Val;
use jaq_std::ValT as _;

use super::{Size, Value, is_container, lift, meter};

impl Value {
    /// Applies an operator whose result is no larger than both operands together.
    #[inline]
    fn combine(self, other: Self, operator: fn(Val, Val) -> ValR<Val>) -> ValR<Self> {
        // The right operand is often a small part of a large value, and has inherited its bound.
        let right = if is_container(&other.val) { Size::of(&other.val) } else { other.size };
        let bound = self.size.merged(right);
        drop((self.charge, other.charge));
        operator(self.val, other.val).map(|val| Self::bounded(val, bound)).map_err(lift)
    }
}

impl Add for Value {
    type Output = ValR<Self>;

    fn add(self, other: Self) -> ValR<Self> {
        self.combine(other, Val::add)
    }
}

impl Sub for Value {
    type Output = ValR<Self>;

    fn sub(self, other: Self) -> ValR<Self> {
        self.combine(other, Val::sub)
    }
}

impl Mul for Value {
    type Output = ValR<Self>;

    fn mul(self, other: Self) -> ValR<Self> {
        if let (Val::TStr(text), count) | (count, Val::TStr(text)) = (&self.val, &other.val) {
            meter::need(text.len().saturating_mul(count.as_f64().unwrap_or(0.0) as usize));
        }
        self.combine(other, Val::mul)
    }
}

impl Div for Value {
    type Output = ValR<Self>;

    fn div(self, other: Self) -> ValR<Self> {
        let (Val::TStr(text), Val::TStr(separator)) = (&self.val, &other.val) else {
            return self.combine(other, Val::div);
        };
        let (text, separator) = (String::from_utf8_lossy(text), String::from_utf8_lossy(separator));
        meter::tick(text.len());
        // Splitting at nothing gives the characters, and the empty string has no parts.
        let is_part = |part: &&str| !part.is_empty() || !(separator.is_empty() || text.is_empty());
        Ok(text
            .split(&*separator)
            .filter(is_part)
            .map(|part| Self::text(part.as_bytes()))
            .collect())
    }
}

impl Rem for Value {
    type Output = ValR<Self>;

    fn rem(self, other: Self) -> ValR<Self> {
        self.combine(other, Val::rem)
    }
}

impl Neg for Value {
    type Output = ValR<Self>;

    fn neg(self) -> ValR<Self> {
        (-self.val).map(Self::new).map_err(lift)
    }
}
