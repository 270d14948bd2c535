//! Giving up a history's oldest messages: for their age, for its size, or for the store's sake.
//!
//! Histories leave a quarter of the store free, or more if the largest packet needs that. As other
//! data grows they shrink, and they are empty before any backlog can be oversized. Space comes back
//! only after a snapshot, so publishers who outrun that get backpressure instead of a refusal.

use segment_store::Offset;

use super::{Histories, Kept};
use crate::log::{Capacity, Journal, Released, Uncounted};
use crate::settings::Settings;
use crate::time::{Mark, Timestamp};

/// What has been given up, and may still take space.
#[derive(Debug, Default)]
pub(super) struct Freeing {
    /// Bytes given up since the last snapshot began.
    unsnapshotted_bytes: u64,
    /// The offset at which each later snapshot began, and the bytes that it will free.
    snapshots: Vec<(Offset, u64)>,
    /// The size of a message that was refused, and should fit when it comes again.
    wanted_bytes: u64,
    /// Whether publishers are to wait for the space.
    is_awaited: bool,
    /// Whether a history has ever had to give way to the store, in this run.
    has_given_way: bool,
}

impl Freeing {
    fn bytes(&self) -> u64 {
        self.unsnapshotted_bytes + self.snapshots.iter().map(|(_, bytes)| bytes).sum::<u64>()
    }
}

impl Histories {
    pub(crate) fn enforce_limits(
        &mut self,
        settings: &Settings,
        capacity: &Capacity,
        journal: &Journal,
        released: &mut Released,
        now: Timestamp,
    ) {
        let Self { list, freeing, .. } = self;
        let mut give_up = |kept: &mut Kept, freeing: &mut Freeing| {
            let (start, bytes) = (kept.stored.start, kept.give_up_oldest());
            released.add_counted(start, bytes, now);
            freeing.unsnapshotted_bytes += bytes;
        };
        for kept in list.iter_mut() {
            while kept.is_past_its_limits(now) {
                give_up(kept, freeing);
            }
        }
        if capacity.space().is_none() {
            return;
        }

        let (size_bytes, room_bytes) = (capacity.size_bytes(), capacity.room_bytes(journal));
        let wanted_bytes = std::mem::take(&mut freeing.wanted_bytes);
        let for_packet_bytes = settings.max_packet_bytes as u64 + size_bytes / 8;
        let headroom_bytes = for_packet_bytes.clamp(size_bytes / 4, size_bytes / 2);
        let kept_bytes = |list: &[Kept]| list.iter().map(|kept| kept.bytes).sum::<u64>();
        let open_bytes = room_bytes.saturating_add(freeing.bytes() + kept_bytes(list));
        let open_bytes = open_bytes.saturating_sub(wanted_bytes);
        let allowed_bytes = (open_bytes.saturating_sub(headroom_bytes))
            .max(open_bytes.saturating_sub(size_bytes / 12) / 4);
        while kept_bytes(list) > allowed_bytes
            && let Some(largest) = list.iter_mut().max_by_key(|kept| kept.bytes)
        {
            if !std::mem::replace(&mut freeing.has_given_way, true) {
                tracing::warn!(
                    allowed_bytes,
                    "the store has no room for all the history that is configured, so its oldest \
                     messages go sooner"
                );
            }
            give_up(largest, freeing);
        }

        let is_worth_waiting = freeing.bytes() > room_bytes / 2;
        freeing.is_awaited = is_worth_waiting && room_bytes < headroom_bytes / 2;
        if freeing.unsnapshotted_bytes > 0 && (freeing.is_awaited || wanted_bytes > 0) {
            released.add(Offset::ZERO, Uncounted::Awaited);
        }
    }

    /// Whether publishers must wait until what has been given up is freed.
    #[inline]
    pub(crate) fn is_space_awaited(&self) -> bool {
        self.freeing.is_awaited
    }

    /// Notes that a message of `bytes` was refused, so that room is made for its return.
    pub(crate) fn note_refused(&mut self, bytes: usize) {
        self.freeing.wanted_bytes = self.freeing.wanted_bytes.max(bytes as u64);
    }

    /// A snapshot begins at `start`, and pins nothing that has been given up so far.
    pub(crate) fn note_snapshot(&mut self, start: Offset) {
        let Freeing { snapshots, unsnapshotted_bytes, .. } = &mut self.freeing;
        let bytes = std::mem::take(unsnapshotted_bytes);
        // A store that is never measured must not make the list grow.
        match snapshots.len() {
            _ if bytes == 0 => {}
            ..16 => snapshots.push((start, bytes)),
            _ => snapshots[15] = (start, snapshots[15].1 + bytes),
        }
    }

    /// The store has been measured after reclaiming for the snapshot that began at `start`.
    pub(crate) fn note_reclaimed(&mut self, start: Offset) {
        self.freeing.snapshots.retain(|(began, _)| *began > start);
    }
}

impl Kept {
    /// The newest slice stays under any `max_bytes`, so that one large message can be replayed.
    fn is_past_its_limits(&self, now: Timestamp) -> bool {
        let Some(oldest) = self.stored.slices.first() else { return false };
        let age_ms = now.0.saturating_sub(oldest.last_at.0);
        self.stored.keep_ms.is_some_and(|keep_ms| age_ms > keep_ms)
            || (self.stored.slices.len() > 1
                && self.stored.max_bytes.is_some_and(|max_bytes| self.bytes > max_bytes))
    }

    /// Gives up the oldest slice, which must exist, and returns its size.
    fn give_up_oldest(&mut self) -> u64 {
        let stored = &mut self.stored;
        let oldest = stored.slices.remove(0);
        let after = Mark { offset: oldest.end, at: Timestamp(oldest.last_at.0 + 1) };
        (stored.start, stored.whole_from) = (oldest.end, stored.whole_from.max(after));
        self.bytes -= oldest.bytes;
        oldest.bytes
    }
}
