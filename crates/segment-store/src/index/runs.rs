//! The index of the open segment: a few sorted runs that never change once readers can see them.
//!
//! Each batch adds a run, and neighbours of like size are merged until they are long. So there are
//! a few dozen at most, none is empty, and each covers later offsets than the one before it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::iter;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Row, sort, words};
use crate::Offset;

/// Merging runs past this many postings would stall an append, and save a reader little.
const LONG_RUN: usize = 8192;

/// With fewer postings than this for the average queue, counting them does not pay.
const MIN_ROWS_PER_QUEUE: usize = 8;

/// Cheap to clone: the runs are shared.
#[derive(Clone, Default)]
pub(crate) struct Runs(Vec<Arc<Run>>);

struct Run {
    offsets: Range<Offset>,
    rows: Vec<Row>,
}

impl Runs {
    /// The number of postings.
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|run| run.rows.len()).sum()
    }

    /// Adds the postings of the batch that took `offsets`.
    pub(crate) fn push(&mut self, mut offsets: Range<Offset>, mut rows: Vec<Row>) {
        if rows.is_empty() {
            return;
        }
        sort_batch(&mut rows);
        while let Some(older) =
            self.0.pop_if(|older| older.rows.len() < LONG_RUN.min(2 * rows.len()))
        {
            (offsets.start, rows) = (older.offsets.start, merge(&older.rows, &rows));
        }
        rows.shrink_to_fit();
        self.0.push(Arc::new(Run { offsets, rows }));
    }

    /// The runs that may have postings in `range`, oldest first.
    pub(crate) fn overlapping(&self, range: &Range<Offset>) -> impl Iterator<Item = &[Row]> {
        let runs = self.0.iter().skip_while(|run| run.offsets.end <= range.start);
        runs.take_while(|run| run.offsets.start < range.end).map(|run| run.rows.as_slice())
    }

    /// All postings in index order, as slices that each belong to one queue.
    pub(crate) fn merged(&self) -> impl Iterator<Item = &[Row]> {
        let mut rests = Vec::from_iter(self.0.iter().map(|run| run.rows.as_slice()));
        let firsts = rests.iter().enumerate().map(|(run, rows)| Reverse((queue(&rows[0]), run)));
        let mut heads = BinaryHeap::from_iter(firsts);
        iter::from_fn(move || {
            let mut lowest = heads.peek_mut()?;
            let Reverse((id, run)) = *lowest;
            let stretch = take_while(&mut rests[run], |queue| queue == id);
            match rests[run].first() {
                Some(next) => *lowest = Reverse((queue(next), run)),
                None => drop(PeekMut::pop(lowest)),
            }
            Some(stretch)
        })
    }
}

/// Sorts postings that are in order of offset. A batch usually has many for each queue, and then a
/// counting sort takes a fraction of the time.
fn sort_batch(rows: &mut Vec<Row>) {
    if rows.len() < MIN_ROWS_PER_QUEUE * MIN_ROWS_PER_QUEUE {
        return sort(rows);
    }
    let mut places = HashMap::<u64, usize>::default();
    for row in rows.iter() {
        *places.entry(queue(row)).or_default() += 1;
        if places.len() > rows.len() / MIN_ROWS_PER_QUEUE {
            return sort(rows);
        }
    }
    let mut counts = Vec::from_iter(places.iter_mut());
    counts.sort_unstable_by_key(|(queue, _)| **queue);
    counts.into_iter().fold(0, |start, (_, count)| start + std::mem::replace(count, start));
    let mut sorted = vec![[0; _]; rows.len()];
    for row in rows.iter() {
        let place = places.get_mut(&queue(row)).expect("every queue has been counted");
        sorted[*place] = *row;
        *place += 1;
    }
    *rows = sorted;
}

/// Within a queue, every posting of `older` precedes those of `newer`, so slices are copied whole.
fn merge(mut older: &[Row], mut newer: &[Row]) -> Vec<Row> {
    let mut merged = Vec::with_capacity(older.len() + newer.len());
    while let (Some(old), Some(new)) = (older.first().map(queue), newer.first().map(queue)) {
        merged.extend_from_slice(if old <= new {
            take_while(&mut older, |queue| queue <= new)
        } else {
            take_while(&mut newer, |queue| queue < old)
        });
    }
    merged.extend_from_slice(older);
    merged.extend_from_slice(newer);
    merged
}

fn take_while<'a>(rows: &mut &'a [Row], is_taken: impl Fn(u64) -> bool) -> &'a [Row] {
    let taken;
    (taken, *rows) = rows.split_at(rows.iter().take_while(|row| is_taken(queue(row))).count());
    taken
}

fn queue(row: &Row) -> u64 {
    words(row)[0]
}
