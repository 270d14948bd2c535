//! Runs with a `sync` interval, in which the broker acknowledges batches before they are durable.
//!
//! A power cut may then lose what was acknowledged since the last sync, and nothing else. To check
//! exactly that, power fails only while those acknowledgements are still in the network, which
//! loses them too. Once a client has seen one, the next crash is a kill, which must lose nothing.

use super::World;
use crate::chance::Chance;
use crate::process::StoreResult;
use crate::report::{Count, note};

impl World {
    /// Whether clients and consumers may hear from the broker in this step.
    pub(super) fn may_listen(&mut self) -> StoreResult<bool> {
        let Some(process) = self.process.as_mut().filter(|process| process.is_unsynced) else {
            return Ok(true);
        };
        if self.rng.one_in(6) {
            return self.sync().map(|()| true);
        }
        self.is_exposed |= process.is_heard_early;
        Ok(self.is_exposed)
    }

    /// Syncs, as when the interval runs out.
    pub(super) fn sync(&mut self) -> StoreResult<()> {
        if let Some(process) = self.process.as_mut().filter(|process| process.is_unsynced) {
            note!(self.model.report, "disk syncs, as its interval is over");
            process.sync()?;
            self.is_exposed = false;
        }
        Ok(())
    }

    /// Before the process ends, drops the unread acknowledgements of unsynced batches.
    pub(super) fn lose_early_answers(&mut self, cuts_power: bool) {
        if !self.process().is_unsynced {
            return;
        }
        if self.is_exposed {
            return self.model.report.count(Count::UnsyncedKills);
        }
        self.clients.iter().for_each(|client| client.lose_unread());
        if cuts_power {
            self.model.report.count(Count::UnsyncedPowerCuts);
        }
    }
}
