//! What identifies a node.

/// A node's number, from 1 up. It belongs to one data folder for as long as that is a member.
pub type NodeId = u64;

/// Chosen at random when a data folder is first used. A wiped node gets a new one, so it cannot
/// pass for the member that voted and stored entries under its number.
pub(crate) type FolderId = [u8; 16];
