//! When each part of the log was written, in memory that hardly grows with the log's age.
//!
//! Most messages carry no time. A *mark* pairs an offset with a time: a batch gets one if the last is a
//! second old, and a record is as old as the mark before it. Marks are thinned as they age, so an
//! age may be too high by a second or by 2%. A mark is written to the log only every ten seconds,
//! so after a restart the error may be ten seconds.

use std::time::Duration;

use segment_store::Offset;

use super::Timestamp;

const INTERVAL: Duration = Duration::from_secs(1);
const RECORDED_INTERVAL: Duration = Duration::from_secs(10);
/// Thinning leaves a gap between marks of at most their age divided by this.
const PARTS: u32 = 50;
/// Marks are thinned each time that this many have been added.
const ADDED_PER_THINNING: usize = 64;

/// No record from `offset` on was written much before `at`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mark {
    pub(crate) offset: Offset,
    pub(crate) at: Timestamp,
}

#[derive(Debug, Default)]
pub(crate) struct Marks {
    /// In order of offset.
    list: Vec<Mark>,
    thinned_len: usize,
    recorded_at: Option<Timestamp>,
}

impl Marks {
    /// The batch that starts at `offset` is about to be written. Returns marks to record in it.
    pub(crate) fn note_batch(&mut self, offset: Offset, now: Timestamp) -> Option<Vec<Mark>> {
        if self.list.last().is_some_and(|last| now.since(last.at) < INTERVAL) {
            return None;
        }
        let mark = Mark { offset, at: now };
        self.apply(&[mark]);
        if self.recorded_at.is_some_and(|at| now.since(at) < RECORDED_INTERVAL) {
            return None;
        }
        self.recorded_at = Some(now);
        Some(vec![mark])
    }

    /// Adds `marks`, replacing any known marks at or past the first of them.
    pub(crate) fn apply(&mut self, marks: &[Mark]) {
        let Some(first) = marks.first() else { return };
        self.list.truncate(self.list.partition_point(|mark| mark.offset < first.offset));
        self.list.extend(marks);
        if self.list.len() >= self.thinned_len + ADDED_PER_THINNING {
            self.thin();
        }
    }

    /// Forgets the times of the records below `oldest`, and returns the rest for a snapshot.
    pub(crate) fn write_snapshot(&mut self, oldest: Offset) -> Vec<Mark> {
        self.list.drain(..self.index_of(oldest));
        self.thin();
        self.list.clone()
    }

    /// When the record at `offset` was written, or the first mark's time if it is older.
    pub(crate) fn time_of(&self, offset: Offset) -> Option<Timestamp> {
        self.list.get(self.index_of(offset)).map(|mark| mark.at)
    }

    pub(crate) fn latest(&self) -> Option<Timestamp> {
        self.list.last().map(|mark| mark.at)
    }

    fn index_of(&self, offset: Offset) -> usize {
        self.list.partition_point(|mark| mark.offset <= offset).saturating_sub(1)
    }

    /// Drops each mark whose neighbours are close together for their age.
    fn thin(&mut self) {
        let Some(&last) = self.list.last() else { return };
        let mut kept: Vec<Mark> = Vec::with_capacity(self.list.len());
        for (mark, next) in self.list.iter().zip(&self.list[1..]) {
            let allowed = last.at.since(next.at) / PARTS;
            if kept.last().is_none_or(|before| next.at.since(before.at) > allowed) {
                kept.push(*mark);
            }
        }
        kept.push(last);
        (self.thinned_len, self.list) = (kept.len(), kept);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_are_right_to_a_second_or_a_fiftieth_over_years_with_few_marks() {
        let mut rng = fastrand::Rng::with_seed(3);
        let (mut marks, mut now, mut times) = (Marks::default(), Timestamp(0), Vec::new());
        for offset in 0..300_000 {
            let longest_ms =
                if rng.u32(..10_000) == 0 { 3_000_000_000 } else { 10 << rng.u32(..16) };
            now.0 += rng.u64(..longest_ms);
            marks.note_batch(Offset::new(offset), now);
            times.push(now);
            assert!(marks.list.len() < 1_500);
        }
        assert!(now.since(Timestamp(0)) > Duration::from_secs(365 * 86_400));
        for (offset, written) in (0..).map(Offset::new).zip(times) {
            let (age, told) = (now.since(written), now.since(marks.time_of(offset).unwrap()));
            assert!(age <= told && told <= age + INTERVAL.max(age / PARTS), "{age:?} {told:?}");
        }
    }
}
