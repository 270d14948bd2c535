//! What the records of a stopped broker mean, for tools that look into its folder.
//!
//! The text is for people and their scripts. It follows the records, and so may grow in any release.

mod json;
mod losses;

pub use self::losses::explain_losses;
use crate::log::{PersistenceError, Record};

/// A record's body as one JSON object, or none if this release did not write it.
///
/// `kind` says what it is. Bytes are given as text if they are UTF-8, and otherwise under a name
/// that ends in `_base64`.
pub fn to_json(body: &[u8]) -> Option<String> {
    Record::decode(body).map(|record| json::record(&record).to_string())
}

/// Fails as a start would, if this release cannot read a record.
pub fn check(record: segment_store::Record<'_>) -> Result<(), PersistenceError> {
    let unknown = PersistenceError::UnknownRecord { offset: record.offset() };
    Record::decode(record.body()).map(drop).ok_or(unknown)
}
