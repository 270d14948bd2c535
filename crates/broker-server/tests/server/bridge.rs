//! Bridges to a second broker.
