//! Gives each message an identity that outlasts restores, and remembers a destination's commits.
//!
//! An offset alone is no identity: a broker that is restored from a backup, or copied, gives it to
//! another message. So each start of the broker begins an *epoch* with a random id. Two logs that
//! share an epoch have the same message at each of its offsets that both have.

use std::collections::BTreeMap;
use std::ops::Range;

use segment_store::Offset;

use crate::ids::DispatcherId;
use crate::log::{Commit, Epoch, Journal, Provenance, ProvenanceChange, Record};

/// Messages of older epochs pass to the oldest that is kept, so they may be written again.
const MAX_EPOCHS: usize = 1024;
const MAX_REWINDS: usize = 64;
const MAX_COMMITS: usize = 64;

/// With its offset, this tells a message from every other message of every broker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// The id of the epoch in which the message was stored.
    pub epoch: u64,
    /// The id of the latest rewind that asked for the message again, if one did.
    pub rewind: Option<u64>,
    /// Whether it had been finished, and comes again because the destination has lost data.
    pub is_resent: bool,
}

impl Provenance {
    /// A random number that only copies of this dispatcher share.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// `is_rewound` says whether the message's topic has been moved back over it. A rewind leaves
    /// alone the topics that no history has.
    pub(crate) fn identity(&self, offset: Offset, is_rewound: bool) -> Identity {
        let rewind = self.rewinds.iter().rfind(|rewind| is_rewound && rewind.contains(&offset));
        let rewind = rewind.map(|rewind| self.epoch(rewind.end).wrapping_add(rewind.end.get()));
        let is_resent = is_rewound && offset < self.resent_below;
        Identity { epoch: self.epoch(offset), rewind, is_resent }
    }

    /// What the destination has confirmed, oldest first.
    pub fn commits(&self) -> &[Commit] {
        &self.commits
    }

    fn epoch(&self, offset: Offset) -> u64 {
        let begun = self.epochs.partition_point(|epoch| epoch.start <= offset);
        self.epochs.get(begun.saturating_sub(1)).map_or(self.id, |epoch| epoch.id)
    }

    /// Over the limit, merges the two neighbours that span the fewest messages for their age.
    fn add_commit(&mut self, commit: Commit) {
        self.commits.push(commit);
        if self.commits.len() <= MAX_COMMITS {
            return;
        }
        let cost = |three: &[Commit]| {
            let span = three[2].messages.saturating_sub(three[0].messages);
            let age = commit.messages.saturating_sub(three[2].messages);
            span as f64 / (age + 1) as f64
        };
        let costs = self.commits.windows(3).map(cost).zip(1..);
        let cheapest = costs.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(0, |(_, index)| index);
        let earlier = self.commits.remove(cheapest);
        self.commits[cheapest] = merged(earlier, self.commits[cheapest]);
    }
}

fn merged(earlier: Commit, later: Commit) -> Commit {
    Commit { lowest: earlier.lowest.min(later.lowest), ..later }
}

/// The provenance of each dispatcher that has asked for one.
#[derive(Debug, Default)]
pub(crate) struct Provenances {
    by_id: BTreeMap<DispatcherId, Provenance>,
    /// These changes join the next batch, and cause none. So they are durable as soon as any
    /// message or checkpoint that depends on them.
    unrecorded: BTreeMap<DispatcherId, Unrecorded>,
}

#[derive(Debug)]
enum Unrecorded {
    Whole,
    Commit(Commit),
}

impl Provenances {
    pub(crate) fn get(&self, id: DispatcherId) -> Option<&Provenance> {
        self.by_id.get(&id)
    }

    /// Notes that the broker has started, with its log ending at `end`.
    pub(crate) fn begin_epoch(&mut self, end: Offset) {
        for (id, provenance) in &mut self.by_id {
            provenance.unnamed_from.get_or_insert(end);
            self.unrecorded.insert(*id, Unrecorded::Whole);
        }
    }

    /// Gives the present epoch the id `random`, unless it has one.
    pub(crate) fn name_epoch(&mut self, journal: &mut Journal, id: DispatcherId, random: u64) {
        let new = Provenance { id: random, unnamed_from: Some(Offset::ZERO), ..Default::default() };
        let Provenance { epochs, unnamed_from, .. } = self.by_id.entry(id).or_insert(new);
        let Some(start) = unnamed_from.take() else { return };
        epochs.push(Epoch { start, id: random });
        epochs.drain(..epochs.len().saturating_sub(MAX_EPOCHS));
        self.record(journal, id);
    }

    pub(crate) fn note_rewind(
        &mut self,
        journal: &mut Journal,
        id: DispatcherId,
        range: Range<Offset>,
    ) {
        let Some(Provenance { rewinds, resent_below, .. }) = self.by_id.get_mut(&id) else {
            return;
        };
        rewinds.retain(|earlier| earlier.start < range.start);
        rewinds.push(range);
        rewinds.drain(..rewinds.len().saturating_sub(MAX_REWINDS));
        *resent_below = Offset::ZERO;
        self.record(journal, id);
    }

    pub(crate) fn confirm(&mut self, id: DispatcherId, commit: Commit) {
        let Some(provenance) = self.by_id.get_mut(&id) else { return };
        provenance.add_commit(commit);
        match self.unrecorded.entry(id).or_insert(Unrecorded::Commit(commit)) {
            Unrecorded::Commit(earlier) => *earlier = merged(*earlier, commit),
            Unrecorded::Whole => {}
        }
    }

    /// Forgets all but the first `surviving` commits. Returns the part of the log to send again.
    pub(crate) fn forget_commits(
        &mut self,
        journal: &mut Journal,
        id: DispatcherId,
        surviving: usize,
    ) -> Option<Range<Offset>> {
        let Provenance { commits, resent_below, .. } = self.by_id.get_mut(&id)?;
        let lowest = commits.get(surviving..)?.iter().map(|commit| commit.lowest).min()?;
        commits.truncate(surviving);
        let end = journal.next_offset();
        *resent_below = end;
        self.record(journal, id);
        Some(Offset::new(lowest)..end)
    }

    pub(crate) fn apply(&mut self, id: DispatcherId, change: ProvenanceChange) {
        match (change, self.by_id.get_mut(&id)) {
            (ProvenanceChange::Whole(whole), _) => _ = self.by_id.insert(id, whole),
            (ProvenanceChange::Confirmed(commit), Some(known)) => known.add_commit(commit),
            (ProvenanceChange::Confirmed(_), None) => {}
        }
    }

    pub(crate) fn remove(&mut self, id: DispatcherId) {
        self.by_id.remove(&id);
        self.unrecorded.remove(&id);
    }

    /// Call this before a batch is closed.
    #[inline]
    pub(crate) fn record_changes(&mut self, journal: &mut Journal) {
        while let Some((id, change)) = self.unrecorded.pop_first() {
            match change {
                Unrecorded::Whole => self.record(journal, id),
                Unrecorded::Commit(commit) => {
                    journal.append(&Record::Provenance(id, ProvenanceChange::Confirmed(commit)));
                }
            }
        }
    }

    pub(crate) fn write_snapshot(&self, journal: &mut Journal) {
        self.by_id.keys().for_each(|id| self.append_whole(journal, *id));
    }

    fn record(&mut self, journal: &mut Journal, id: DispatcherId) {
        self.unrecorded.remove(&id);
        self.append_whole(journal, id);
    }

    fn append_whole(&self, journal: &mut Journal, id: DispatcherId) {
        journal.append(&Record::Provenance(id, ProvenanceChange::Whole(self.by_id[&id].clone())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinned_commits_cover_all_that_any_restore_loses_and_not_much_more() {
        const COUNT: u64 = 100_000;
        let mut provenance = Provenance::default();
        for number in 1..=COUNT {
            provenance.add_commit(Commit { writer: 1, number, messages: number, lowest: number });
        }
        assert_eq!(provenance.commits.len(), MAX_COMMITS);
        for restored_to in 0..COUNT {
            let lost = provenance.commits.iter().filter(|commit| commit.number > restored_to);
            let from = lost.map(|commit| commit.lowest).min().unwrap();
            assert!(from <= restored_to + 1, "{restored_to}: {from}");
            assert!(COUNT - from <= 2 * (COUNT - restored_to), "{restored_to}: {from}");
        }
    }

    #[test]
    fn a_later_and_shorter_rewind_leaves_the_rest_of_an_earlier_one() {
        let (id, at) = (DispatcherId(Offset::ZERO), Offset::new);
        let (mut all, mut journal) = (Provenances::default(), Journal::new(at(100)));
        all.name_epoch(&mut journal, id, 1000);
        all.note_rewind(&mut journal, id, at(10)..at(50));
        all.note_rewind(&mut journal, id, at(40)..at(60));
        let rewinds =
            [9, 10, 40, 60].map(|offset| all.get(id).unwrap().identity(at(offset), true).rewind);
        assert_eq!(rewinds, [None, Some(1050), Some(1060), None]);
    }
}
