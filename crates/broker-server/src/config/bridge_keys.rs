//! The keys of `[[bridge]]`.
