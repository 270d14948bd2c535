//! Decoding a stopped broker's records, for tools that look into its data folder.
//!
//! [`to_json`] shows a record, [`check`] tests that this release can read it, and
//! [`explain_losses`] says what damage has cost. The output may gain fields in any release.

mod json;
mod losses;

pub use self::losses::explain_losses;
use crate::log::{PersistenceError, Record};

/// A record's body as one JSON object, or `None` if this release cannot read it.
///
/// The `kind` field names the type of record. Bytes are given as text if they are UTF-8, and
/// otherwise under a name that ends in `_base64`.
pub fn to_json(body: &[u8]) -> Option<String> {
    Record::decode(body).map(|record| json::record(&record).to_string())
}

/// Returns the error that recovery would give, if this release cannot read `record`.
pub fn check(record: segment_store::Record<'_>) -> Result<(), PersistenceError> {
    let unknown = PersistenceError::UnknownRecord { offset: record.offset() };
    Record::decode(record.body()).map(drop).ok_or(unknown)
}
