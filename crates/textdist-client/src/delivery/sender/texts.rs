//! Caches a compressed text, so that it is compressed once for all its recipients.

use segment_store::Offset;

use crate::Dictionary;
use crate::envelope::Encoded;

#[derive(Default)]
pub(super) struct Texts {
    /// The last text compressed without a dictionary, and the last with one.
    compressed: [Option<(Offset, Encoded)>; 2],
}

impl Texts {
    /// The smallest encoding of `text`, whose record is at `at`.
    pub(super) fn encode(&mut self, at: Offset, text: &[u8], with: Option<&Dictionary>) -> Encoded {
        let last = &mut self.compressed[usize::from(with.is_some())];
        last.take_if(|(compressed, _)| *compressed != at);
        last.get_or_insert_with(|| (at, Encoded::smallest(text, with))).1.clone()
    }
}
