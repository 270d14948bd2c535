//! What the app has taken: the digests of the latest items, in order.
//!
//! The last one tells the sender where to resume. The rest filter out the repeats from a sender
//! that was restored from a backup.

use std::collections::VecDeque;

use segment_store::{Batch, Offset, Pins};

use crate::delivery::machine::Saved;
use crate::delivery::stream::Digest;

/// A record's header: the format's version, and the kind. Digests follow it.
const DIGESTS_RECORD: [u8; 2] = [1, b'D'];
const REMEMBERED_ITEMS: usize = 10_000;

pub(crate) struct Taken {
    digests: VecDeque<Digest>,
    unsaved: Batch,
}

impl Taken {
    pub(super) fn contains(&self, digest: Digest) -> bool {
        self.digests.contains(&digest)
    }

    pub(super) fn last(&self) -> Digest {
        self.digests.back().copied().unwrap_or_default()
    }

    pub(super) fn push(&mut self, digest: Digest) {
        self.unsaved.push(&[], |body| body.extend(DIGESTS_RECORD.into_iter().chain(digest.0)));
        self.remember(digest);
    }

    fn remember(&mut self, digest: Digest) {
        if self.digests.len() == REMEMBERED_ITEMS {
            self.digests.pop_front();
        }
        self.digests.push_back(digest);
    }
}

impl Default for Taken {
    fn default() -> Self {
        Self { digests: VecDeque::new(), unsaved: Batch::new(Offset::ZERO) }
    }
}

impl Saved for Taken {
    const FOLDER: &str = "taken";

    fn replay(&mut self, body: &[u8]) -> Option<()> {
        let (digests, []) = body.strip_prefix(&DIGESTS_RECORD)?.as_chunks() else { return None };
        digests.iter().for_each(|&digest| self.remember(Digest(digest)));
        Some(())
    }

    fn unsaved(&mut self) -> &mut Batch {
        &mut self.unsaved
    }

    fn write_snapshot(&mut self) -> Pins {
        let digests = self.digests.iter().flat_map(|digest| digest.0);
        self.unsaved.push(&[], |body| body.extend(DIGESTS_RECORD.into_iter().chain(digests)));
        Pins::default()
    }

    fn live_bytes(&self) -> usize {
        self.digests.len() * size_of::<Digest>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::delivery::store::{Store, folder_of};

    fn open(body: &[u8]) -> Result<Taken, Error> {
        let state = folder_of("taken", &[(&[], body.into())]);
        Store::open(state.path()).map(|(_, taken)| taken)
    }

    #[test]
    fn version_1_is_read_and_written_and_a_newer_one_is_refused() {
        let mut taken = open(b"\x01DearliestLATEST..").unwrap();
        assert_eq!(taken.digests, [Digest(*b"earliest"), Digest(*b"LATEST..")]);
        taken.push(Digest(*b"and more"));
        assert_eq!(taken.unsaved.records().next().unwrap().body(), b"\x01Dand more");
        assert!(matches!(open(b"\x02Dearliest"), Err(Error::ForeignState(_))));
    }
}
