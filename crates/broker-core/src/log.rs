//! The write-ahead log: its records, the batch being filled, reads, and the space that is left.

mod capacity;
mod journal;
mod page;
mod payload;
mod persistence;
mod record;
mod released;
mod selection;

pub(crate) use self::capacity::Capacity;
pub(crate) use self::capacity::backlogs::Account;
pub(crate) use self::journal::{Gate, Journal, RECORD_OVERHEAD_BYTES};
pub(crate) use self::page::{LoggedMessage, MAX_PAGE_MESSAGES, Page, Query, readable};
pub(crate) use self::payload::{
    MAX_PIECE_BYTES, MIN_PIECE_BYTES, PayloadPlace, Piece, PieceRead, StoredPayload,
};
pub(crate) use self::persistence::Result;
pub use self::persistence::contract::check_contract;
pub use self::persistence::memory::MemoryPersistence;
pub use self::persistence::segment::SegmentPersistence;
pub use self::persistence::{Persistence, PersistenceError};
pub(crate) use self::record::bridge::{BridgeChange, StoredSite};
pub use self::record::bridge::{Markers, Prefixes, RemoteSession, Token, Usage};
pub use self::record::dispatch::ImportMark;
pub(crate) use self::record::dispatch::{
    Checkpoint, DeadMessage, Definition, DispatchChange, ForbiddenChange, ForbiddenLetter,
    LetterList, ListedLetter, Period, Retention, StoredLetter, TopicProgress,
};
pub(crate) use self::record::history::{
    Detour, Replay, SkippedFor, SkippedLetter, Slice, StoredHistory, StoredReader,
};
pub use self::record::provenance::{Commit, Provenance};
pub(crate) use self::record::provenance::{Epoch, ProvenanceChange};
pub(crate) use self::record::session::{
    Delivery, GroupProgress, LatestMessage, Presence, Progress, SessionChange, Source, Stage,
};
pub(crate) use self::record::will::{Will, WillChange};
pub(crate) use self::record::{Origin, Record, RetainedMessage, StoredMessage};
pub(crate) use self::released::{Released, Uncounted};
pub(crate) use self::selection::{Selection, Topics, scan_briefly};
