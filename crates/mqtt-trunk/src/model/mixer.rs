//! Predicts one bit from several contexts.
//!
//! Each context has a counter of the bits that followed it. Their opinions are added in the
//! logistic domain, with weights that are learnt as the stream goes.

use std::sync::LazyLock;

use super::range::{Coder, PRECISION};

pub(super) const CONTEXTS: usize = 7;
/// How many kinds of bit have weights of their own.
pub(super) const WEIGHT_SETS: usize = 32;

const COUNTER_BITS: u32 = 17;
/// A counter is the mean of the last this many bits, or so.
const MEMORY: u8 = 250;
/// A context has a weight for each band of how often it has been seen.
const BANDS: usize = 4;
const FIRST_WEIGHTS: [i32; BANDS] = [14_000, 16_000, 18_000, 20_000];
const MAX_WEIGHT: i32 = 1 << 20;
/// Logits are in 256ths, and lie within plus and minus this.
const MAX_LOGIT: i32 = 11 * 256 - 1;
const LEARNING_SHIFT: u32 = 16;

/// The logistic function at each half from -11 to 0, as a fraction of 65,536.
const LOGISTIC: [i32; 23] = [
    1, 2, 3, 5, 8, 13, 22, 36, 60, 98, 162, 267, 439, 720, 1179, 1921, 3108, 4971, 7812, 11955,
    17625, 24743, 32768,
];

/// The inverse of [`squash`], for the top twelve bits of a probability.
static STRETCH: LazyLock<Vec<i16>> = LazyLock::new(|| {
    let logits = Vec::from_iter(-MAX_LOGIT..=MAX_LOGIT);
    let find = |top: i32| logits.partition_point(|logit| squash(*logit) < (top << 4) + 8);
    (0..4096).map(|top| (find(top) as i32 - MAX_LOGIT) as i16).collect()
});

fn squash(logit: i32) -> i32 {
    if logit > 0 {
        return (1 << PRECISION) - squash(-logit);
    }
    let position = logit.max(-MAX_LOGIT) + 11 * 256;
    let (index, part) = (position as usize / 128, position % 128);
    let next = LOGISTIC[(index + 1).min(LOGISTIC.len() - 1)];
    (LOGISTIC[index] * (128 - part) + next * part) / 128
}

#[derive(Clone, Copy, Default)]
struct Counter {
    one: u16,
    seen: u8,
    /// More bits of the context's hash, which tell when another context has taken the slot.
    check: u8,
}

pub(super) struct Mixer {
    counters: Vec<Counter>,
    weights: Vec<[[i32; BANDS]; CONTEXTS]>,
    stretch: &'static [i16],
}

impl Mixer {
    pub(super) fn new() -> Self {
        Self {
            counters: vec![Counter::default(); 1 << COUNTER_BITS],
            weights: vec![[FIRST_WEIGHTS; CONTEXTS]; WEIGHT_SETS],
            stretch: &STRETCH,
        }
    }

    /// Codes `bit`, and learns from it. `question` says which bit it is, within the contexts.
    pub(super) fn code(
        &mut self,
        coder: &mut impl Coder,
        bit: bool,
        contexts: &[u32; CONTEXTS],
        question: u32,
        weight_set: usize,
    ) -> bool {
        let (weights, mut sum) = (&mut self.weights[weight_set], 0);
        let mut inputs = [(0, 0, 0); CONTEXTS];
        for (index, context) in contexts.iter().enumerate() {
            let hash = super::hash([*context, question << 3 | index as u32]);
            let (slot, check) = ((hash >> (32 - COUNTER_BITS)) as usize, hash as u8);
            let counter = &mut self.counters[slot];
            if counter.check != check || counter.seen == 0 {
                *counter = Counter { one: 1 << 15, seen: 0, check };
            }
            let band = (counter.seen.max(1).ilog(3) as usize).min(BANDS - 1);
            let logit = i32::from(self.stretch[usize::from(counter.one >> 4)]);
            sum += i64::from(logit) * i64::from(weights[index][band]);
            inputs[index] = (slot, band, logit);
        }
        let one = squash((sum >> 16) as i32);
        let bit = coder.code(bit, one as u32);
        let target = if bit { i32::from(u16::MAX) } else { 0 };
        for (index, (slot, band, logit)) in inputs.into_iter().enumerate() {
            let step = ((target - one) * logit + (1 << (LEARNING_SHIFT - 1))) >> LEARNING_SHIFT;
            weights[index][band] = (weights[index][band] + step).clamp(-MAX_WEIGHT, MAX_WEIGHT);
            let counter = &mut self.counters[slot];
            let old = i32::from(counter.one);
            counter.one = (old + (target - old) * 2 / (2 * i32::from(counter.seen) + 3)) as u16;
            counter.seen = (counter.seen + 1).min(MEMORY);
        }
        bit
    }
}
