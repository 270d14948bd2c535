//! A binary arithmetic coder. It uses integers only, so every machine gives the same bytes.

/// Probabilities are fractions of `1 << PRECISION`.
pub(super) const PRECISION: u32 = 16;

/// One side of the coder. The model runs the same code on both, which keeps them in step.
pub(crate) trait Coder {
    /// Codes a bit that is set with probability `one`. A decoder ignores `bit`, and returns its own.
    fn code(&mut self, bit: bool, one: u32) -> bool;
}

struct Interval {
    low: u32,
    high: u32,
}

impl Interval {
    const WHOLE: Self = Self { low: 0, high: u32::MAX };

    fn middle(&self, one: u32) -> u32 {
        self.low + ((u64::from(self.high - self.low) * u64::from(one)) >> PRECISION) as u32
    }

    fn narrow(&mut self, bit: bool, middle: u32) {
        if bit { self.high = middle } else { self.low = middle + 1 }
    }

    /// Removes the leading byte, once both ends agree on it.
    fn shift(&mut self) -> Option<u8> {
        let byte = ((self.low ^ self.high) >> 24 == 0).then_some((self.low >> 24) as u8)?;
        (self.low, self.high) = (self.low << 8, self.high << 8 | 0xff);
        Some(byte)
    }
}

pub(crate) struct Encoder {
    interval: Interval,
    bytes: Vec<u8>,
}

impl Encoder {
    pub(crate) fn new() -> Self {
        Self { interval: Interval::WHOLE, bytes: Vec::new() }
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Ends with one byte that, followed by zeros, lies within the interval.
    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.bytes.push((self.interval.high >> 24) as u8);
        self.bytes
    }
}

impl Coder for Encoder {
    fn code(&mut self, bit: bool, one: u32) -> bool {
        self.interval.narrow(bit, self.interval.middle(one));
        while let Some(byte) = self.interval.shift() {
            self.bytes.push(byte);
        }
        bit
    }
}

pub(crate) struct Decoder<'a> {
    interval: Interval,
    value: u32,
    rest: &'a [u8],
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        let mut decoder = Self { interval: Interval::WHOLE, value: 0, rest: bytes };
        (0..4).for_each(|_| decoder.take_byte());
        decoder
    }

    fn take_byte(&mut self) {
        self.value = self.value << 8 | u32::from(*self.rest.split_off_first().unwrap_or(&0));
    }
}

impl Coder for Decoder<'_> {
    fn code(&mut self, _: bool, one: u32) -> bool {
        let middle = self.interval.middle(one);
        let bit = self.value <= middle;
        self.interval.narrow(bit, middle);
        while self.interval.shift().is_some() {
            self.take_byte();
        }
        bit
    }
}
