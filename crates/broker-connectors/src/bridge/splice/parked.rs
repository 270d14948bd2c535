//! Making dead letters, and holding those that a full store has no room for.
//!
//! Such a message stays unacknowledged, and so on disk, while those behind it go on. It may be that
//! only their going can make the room.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use mqtt_codec::PacketId;

use super::parcel::{Parcel, Stage};
use super::{Ends, Shared};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Parked {
    parcels: VecDeque<Parcel>,
    bytes: usize,
    retry_at: Option<Instant>,
}

/// The stage and refusals of each parked message, so that a later connection does not send it again.
#[derive(Default)]
pub(super) struct Verdicts(HashMap<PacketId, (Stage, u32)>);

impl Verdicts {
    pub(super) fn of(&mut self, parcel: &Parcel) -> Option<(Stage, u32)> {
        self.0.remove(&parcel.delivery.packet_id()?).filter(|_| parcel.dup)
    }
}

impl Parked {
    pub(super) fn len(&self) -> usize {
        self.parcels.len()
    }

    pub(super) fn len_bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry_at.filter(|_| !self.parcels.is_empty())
    }

    /// Gives a rejected parcel back once its dead letter is kept, or else parks it.
    pub(super) fn set_aside(
        &mut self,
        shared: &mut Shared<'_>,
        parcel: Parcel,
        ends: &mut impl Ends,
        now: Instant,
    ) -> Option<Parcel> {
        if keep_letter(shared, &parcel, ends) {
            return Some(parcel);
        }
        if self.parcels.is_empty() {
            shared.complain("storage has no room for a dead letter yet".into());
            self.retry_at = Some(now + RETRY);
        }
        let verdict =
            parcel.delivery.packet_id().map(|id| (id, (parcel.stage.clone(), parcel.refusals)));
        shared.memory.verdicts.0.extend(verdict);
        self.bytes += parcel.len_bytes();
        self.parcels.push_back(parcel);
        None
    }

    /// The oldest, if it is time to try again and its dead letter is now kept.
    pub(super) fn retry(
        &mut self,
        shared: &mut Shared<'_>,
        ends: &mut impl Ends,
        now: Instant,
    ) -> Option<Parcel> {
        self.deadline().filter(|at| *at <= now)?;
        let Some(parcel) = self.parcels.pop_front_if(|own| keep_letter(shared, own, ends)) else {
            self.retry_at = Some(now + RETRY);
            return None;
        };
        self.bytes -= parcel.len_bytes();
        shared.memory.verdicts.of(&parcel);
        Some(parcel)
    }
}

fn keep_letter(shared: &mut Shared<'_>, parcel: &Parcel, ends: &mut impl Ends) -> bool {
    let Stage::Rejected(cause) = &parcel.stage else {
        unreachable!("only a rejection is set aside")
    };
    let is_kept = ends.set_aside(parcel.rejection(cause), parcel.delivery.packet_id());
    if is_kept {
        tracing::warn!(topic = ?parcel.topic.as_str(), ?cause, "keeping a dead letter");
        shared.news.error = Some(format!("kept a dead letter: {cause}"));
    }
    is_kept
}
