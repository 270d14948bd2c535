//! What keeps one user's texts in order.
//!
//! A receiver picks a random *place* each time it starts, and accepts only an item sealed for that
//! place. The next place is a hash of this one and the item. So an item is accepted only directly
//! after its predecessor, and a replayed item matches no place.

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::fields::prefixed;
use crate::{MessageId, TextType};

/// How many items, and how many bytes of them, may be on their way to one user. The item that
/// crosses the byte limit is still sent, however large.
pub(crate) const WINDOW_ITEMS: usize = 64;
pub(crate) const WINDOW_BYTES: usize = 32 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place(pub(crate) [u8; 4]);

/// Identifies an item by its id and content, so that a reused id cannot confirm another text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Digest(pub(crate) [u8; 8]);

/// The hash of a text and its type, computed once for all its recipients' digests.
pub(crate) struct ContentHash([u8; 32]);

impl Place {
    pub(crate) fn after(self, item: Digest) -> Self {
        Self(hash(&[b"P", &self.0, &item.0]))
    }
}

impl Digest {
    pub(crate) fn of_text(id: MessageId, content: &ContentHash) -> Self {
        Self(hash(&[b"T", &id.to_bytes(), &content.0]))
    }

    /// The digest of the gap that replaces the text with this digest.
    pub(crate) fn gap(self) -> Self {
        Self(hash(&[b"G", &self.0]))
    }
}

impl ContentHash {
    pub(crate) fn new(text_type: &TextType, text: &[u8]) -> Self {
        Self(hash(&[&prefixed(text_type.as_str()), text]))
    }
}

fn hash<const BYTES: usize>(parts: &[&[u8]]) -> [u8; BYTES] {
    let whole = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    std::array::from_fn(|index| whole[index])
}
