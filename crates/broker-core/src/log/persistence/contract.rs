//! The tests that every [`Persistence`] must pass.

use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicU64, Ordering};

use segment_store::{Batch, Offset, Pins, QueueId, Record, Snapshot};

use super::Persistence;

const A: QueueId = QueueId::new(0);
const B: QueueId = QueueId::new(7);
const C: QueueId = QueueId::new(u64::MAX);
const UNUSED: QueueId = QueueId::new(8);

/// Checks that an implementation does what a broker relies on. Power loss is not tested.
///
/// `open` is given a name that is safe in a path, and returns the store of that name: empty the
/// first time, and after that as it was left. The store was dropped in between, with or without
/// [`Persistence::close`].
///
/// # Panics
///
/// At the first rule that is broken, with a message that names the rule.
pub fn check_contract<P: Persistence>(mut open: impl FnMut(&str) -> P) {
    committed_records_survive_reopening(&mut || open("reopen"));
    reads_merge_queues_in_order(&mut || open("read"));
    parts_of_a_record_can_be_read(&mut || open("parts"));
    reclaiming_keeps_what_is_pinned(&mut || open("reclaim"));
    reads_and_reclaims_run_beside_commits(&mut || open("threads"));
}

/// The queues and body of each record follow from its offset, so any read can be checked.
fn queues_at(offset: u64) -> &'static [QueueId] {
    [&[][..], &[A], &[B], &[A, B], &[C, A]][(offset % 5) as usize]
}

fn body_at(offset: u64) -> Vec<u8> {
    let length = if offset == 13 { 3 << 20 } else { offset as usize % 7 * 50 };
    offset.to_le_bytes().into_iter().cycle().take(length).collect()
}

fn commit(store: &impl Persistence, offsets: Range<u64>) {
    let mut batch = Batch::new(Offset::new(offsets.start));
    for offset in offsets {
        batch.push(queues_at(offset), |body| body.extend(body_at(offset)));
    }
    store.commit(&batch).expect("a commit succeeds");
}

fn checked(record: Record<'_>) -> u64 {
    let offset = record.offset().get();
    assert!(
        record.queues().eq(queues_at(offset).iter().copied()),
        "record {offset} keeps its queues"
    );
    assert!(record.body() == body_at(offset), "record {offset} keeps its body");
    offset
}

/// The offsets replayed, and the next one.
fn replay(store: &impl Persistence) -> (Vec<u64>, u64) {
    let mut offsets = Vec::new();
    let next = store.replay(&mut |actual| offsets.push(checked(actual.expect("no damage"))));
    (offsets, next.expect("a replay succeeds").get())
}

fn read(store: &impl Persistence, queues: &[QueueId], range: Range<u64>, limit: usize) -> Vec<u64> {
    let mut offsets = Vec::new();
    let read =
        store.read(queues, Offset::new(range.start)..Offset::new(range.end), &mut |actual| {
            offsets.push(checked(actual.expect("no damage")));
            if offsets.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
    read.expect("a read succeeds");
    offsets
}

fn naming(queues: &[QueueId], range: Range<u64>) -> Vec<u64> {
    range.filter(|offset| queues_at(*offset).iter().any(|queue| queues.contains(queue))).collect()
}

fn committed_records_survive_reopening<P: Persistence>(open: &mut dyn FnMut() -> P) {
    let mut end = 0;
    for closes in [false, true, false, true] {
        let store = open();
        assert_eq!(
            replay(&store),
            ((0..end).collect(), end),
            "replay gives all that was committed"
        );
        assert_eq!(read(&store, &[A], 0..end, usize::MAX), naming(&[A], 0..end), "queues survive");
        commit(&store, end..end + 1);
        commit(&store, end + 1..end + 20);
        end += 20;
        if closes {
            store.close().expect("closing succeeds");
        }
    }
}

fn reads_merge_queues_in_order<P: Persistence>(open: &mut dyn FnMut() -> P) {
    let store = open();
    replay(&store);
    (0..10).for_each(|batch| commit(&store, batch * 10..batch * 10 + 10));
    for queues in [&[][..], &[UNUSED], &[A], &[C], &[B, A], &[A, UNUSED, C, B]] {
        for range in [0..100, 18..19, 19..57, 40..40, 99..100] {
            let all = naming(queues, range.clone());
            let actual = read(&store, queues, range.clone(), usize::MAX);
            assert_eq!(
                actual, all,
                "a read of {queues:?} in {range:?} gives each record once, in order"
            );
            let actual = read(&store, queues, range, 3);
            assert_eq!(actual, all[..all.len().min(3)], "a read stops when its visitor breaks");
        }
    }
}

fn parts_of_a_record_can_be_read<P: Persistence>(open: &mut dyn FnMut() -> P) {
    let check = |store: &P| {
        let (at, body) = (Offset::new(13), body_at(13));
        // The record starts with the number of its queues, and their two ids.
        let head_bytes = 1 + 2 * size_of::<u64>();
        for part in [0..1, 5..70_000, body.len() - 3..body.len()] {
            let actual = store.read_part(B, at, head_bytes + part.start..head_bytes + part.end);
            assert!(
                actual.expect("a read succeeds").as_deref() == Some(&body[part]),
                "a part is the record's bytes"
            );
        }
        let actual = store.read_part(UNUSED, at, 0..1).expect("a read succeeds");
        assert_eq!(actual, None, "a record is found only through its own queues");
    };
    let store = open();
    replay(&store);
    commit(&store, 0..20);
    check(&store);
    drop(store);
    let store = open();
    replay(&store);
    check(&store);
}

fn reclaiming_keeps_what_is_pinned<P: Persistence>(open: &mut dyn FnMut() -> P) {
    let mut pins = Pins::default();
    pins.keep_from(B, Offset::new(150));
    pins.keep(C, Offset::new(24));
    pins.keep_range(A, Offset::new(30)..Offset::new(90));
    let (starts, end) = ([300, 700, 1100], 1200);
    let check = |store: &P| {
        assert_eq!(read(store, &[C], 24..25, 1), [24], "a pinned record stays");
        assert_eq!(
            read(store, &[A], 30..90, usize::MAX),
            naming(&[A], 30..90),
            "a pinned range stays"
        );
        assert_eq!(
            read(store, &[B], 150..end, usize::MAX),
            naming(&[B], 150..end),
            "a pinned tail stays"
        );
        if store.keeps_every_queue_of_a_pin() {
            assert_eq!(read(store, &[A], 24..25, 1), [24], "a pinned record keeps every queue");
        }
        let newest = read(store, &[A], 1100..end, usize::MAX);
        assert_eq!(newest, naming(&[A], 1100..end), "all from the snapshot on stays");
    };

    let store = open();
    replay(&store);
    for first in (0..end).step_by(50) {
        commit(&store, first..first + 50);
        if starts.contains(&first) {
            let snapshot = Snapshot::new(Offset::new(first)..Offset::new(first + 10), pins.clone());
            store.reclaim(&snapshot).expect("reclaiming succeeds");
        }
    }
    check(&store);
    drop(store);

    let store = open();
    let (offsets, next) = replay(&store);
    let first = offsets.first().copied().unwrap_or(end);
    assert!(first == 0 || starts.contains(&first), "replay starts at a snapshot, not at {first}");
    assert_eq!((offsets, next), ((first..end).collect(), end), "replay leaves no gap");
    check(&store);
}

fn reads_and_reclaims_run_beside_commits<P: Persistence>(open: &mut dyn FnMut() -> P) {
    let (store, durable) = (open(), AtomicU64::new(0));
    replay(&store);
    let mut pins = Pins::default();
    pins.keep_from(B, Offset::ZERO);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for end in (20..=1000).step_by(20) {
                commit(&store, end - 20..end);
                durable.store(end, Ordering::Release);
            }
        });
        let mut reclaimed = 0;
        while !writer.is_finished() {
            let end = durable.load(Ordering::Acquire);
            let actual = read(&store, &[B], 14..end.max(14), usize::MAX);
            assert_eq!(
                actual,
                naming(&[B], 14..end),
                "a record is readable once its commit returns"
            );
            if end > reclaimed {
                let snapshot = Snapshot::new(Offset::new(end - 1)..Offset::new(end), pins.clone());
                store.reclaim(&snapshot).expect("reclaiming succeeds");
                reclaimed = end;
            }
        }
    });
}
