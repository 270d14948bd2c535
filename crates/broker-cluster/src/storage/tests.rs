use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use openraft::storage::{RaftLogStorage, RaftStateMachine};
use openraft::testing::{StoreBuilder, Suite};
use openraft::{CommittedLeaderId, EntryPayload, RaftLogReader, RaftSnapshotBuilder};
use segment_store::disk::{Fault, SimDisk};
use segment_store::{Batch, Pins, QueueId, Snapshot};

use super::record::{Record, State};
use super::*;
use crate::raft::{Command, Entry, Member, Outcome, StorageError, Types, Vote};

const QUEUE: QueueId = QueueId::new(5);

fn try_open(disk: &SimDisk) -> Result<Arc<Storage>, Error> {
    let mut options = Options::default();
    options.segment_max_bytes = 4 << 10;
    Storage::open(Volume::on(disk.clone(), "/data".into()), 1, options).map(Arc::new)
}

fn open(disk: &SimDisk) -> Arc<Storage> {
    try_open(disk).unwrap()
}

fn id(term: u64, index: u64) -> LogId {
    LogId::new(CommittedLeaderId::new(term, 1), index)
}

fn entry(index: u64, command: Command) -> Entry {
    Entry { log_id: id(1, index), payload: EntryPayload::Normal(command) }
}

fn batch(offsets: Range<u64>, fill: u8) -> Bytes {
    let mut batch = Batch::new(Offset::new(offsets.start));
    for _ in offsets {
        batch.push(&[QUEUE], |body| body.extend([fill; 500]));
    }
    encode_batch(&batch)
}

fn part(index: u64, epoch: u64, is_last: bool, bytes: Bytes) -> Entry {
    entry(index, Command::Part { epoch, is_last, bytes })
}

/// Entry 0 opens a leader epoch, and each after it holds one record.
fn history(indexes: Range<u64>, fill: u8) -> Vec<Entry> {
    let at = |index| match index {
        0 => entry(0, Command::Open),
        _ => part(index, 0, true, batch(index - 1..index, fill)),
    };
    indexes.map(at).collect()
}

/// The first byte of each record in the store.
fn fills(storage: &Storage) -> Vec<u8> {
    let mut fills = Vec::new();
    let visit = |found: Result<segment_store::Record<'_>, _>| {
        fills.push(found.unwrap().body()[0]);
        ControlFlow::Continue(())
    };
    storage.replica.with(|log| log.read(&[QUEUE], Offset::ZERO..Offset::MAX, visit)).unwrap();
    fills
}

/// The cases of `Suite::test_all`, which would spend 8 s asleep on a clock that cannot be paused.
#[tokio::test(start_paused = true)]
async fn openrafts_own_storage_suite_passes() {
    struct Builder;
    impl StoreBuilder<Types, LogStore, StateMachine> for Builder {
        async fn build(&self) -> Result<((), LogStore, StateMachine), StorageError> {
            let storage = open(&SimDisk::new(0));
            Ok(((), LogStore(Arc::clone(&storage)), StateMachine::new(storage)))
        }
    }
    type Cases = Suite<Types, LogStore, StateMachine, Builder, ()>;
    macro_rules! run {
        ($($case:ident)*) => {$(
            let ((), log, machine) = Builder.build().await.unwrap();
            Cases::$case(log, machine).await.unwrap();
        )*};
    }
    run! {
        last_membership_in_log_initial last_membership_in_log last_membership_in_log_multi_step
        get_membership_initial get_membership_from_log_and_empty_sm
        get_membership_from_empty_log_and_sm get_membership_from_log_le_sm_last_applied
        get_membership_from_log_gt_sm_last_applied_1 get_membership_from_log_gt_sm_last_applied_2
        get_initial_state_without_init get_initial_state_membership_from_log_and_sm
        get_initial_state_with_state get_initial_state_last_log_gt_sm
        get_initial_state_last_log_lt_sm get_initial_state_log_ids
        get_initial_state_re_apply_committed save_vote get_log_entries limited_get_log_entries
        try_get_log_entry initial_logs get_log_state get_log_id last_id_in_log last_applied_state
        purge_logs_upto_0 purge_logs_upto_5 purge_logs_upto_20 delete_logs_since_11
        delete_logs_since_0 append_to_log snapshot_meta apply_single apply_multiple
    }
    Cases::transfer_snapshot(&Builder).await.unwrap();
}

#[test]
fn the_format_stays_as_it_is() {
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    let encoded = |record: Record<'_>| {
        let mut body = Vec::new();
        record.encode(&mut body);
        assert_eq!(format!("{:?}", Record::decode(&body).unwrap()), format!("{record:?}"));
        hex(&body)
    };
    let member = Member { address: "a:1".into(), folder: [0xbb; 16] };
    let members = openraft::Membership::new(vec![[1].into()], BTreeMap::from([(1, member)]));
    let membership = Membership::new(Some(id(2, 3)), members.clone());
    let state = State {
        node: 1,
        folder: [0xaa; 16],
        vote: Some(Vote::new_committed(7, 2)),
        purged: Some(id(2, 4)),
        live_offset: 300,
        checkpoint: Checkpoint { last: Some(id(2, 5)), membership, epoch: Some(4), next: 9 },
        is_installing: true,
    };
    let (aa, bb) = ("aa".repeat(16), "bb".repeat(16));
    let members_hex = format!("010101 0101 03613a31{bb}");
    let payload = |payload| encoded(Record::Entry(Cow::Owned(Entry { log_id: id(2, 6), payload })));
    let part = Command::Part { epoch: 4, is_last: true, bytes: "hi".into() };
    let mut records = Batch::new(Offset::new(9));
    records.push(&[], |body| body.push(0xcc));
    let mut pins = Pins::default();
    pins.keep_from(QUEUE, Offset::new(1));
    pins.keep(QUEUE, Offset::new(2));
    let reclaim =
        encode_reclaim(&Snapshot::new(Offset::new(3)..Offset::new(4), pins).with_len_bytes(9));
    let mut pins = Pins::default();
    pins.keep_range(QUEUE, Offset::new(1)..Offset::new(2));
    let ranged =
        encode_reclaim(&Snapshot::new(Offset::new(3)..Offset::new(4), pins).with_len_bytes(9));
    let word = |number: u64| hex(&number.to_le_bytes());
    let [one, two, three, four, five, nine] = [1, 2, 3, 4, 5, 9].map(word);
    for (found, expected) in [
        (
            encoded(Record::State(Cow::Owned(state))),
            format!(
                "0100 01{aa} 01070201 01020104 ac02 01020105 01020103 {members_hex} 0104 09 01"
            ),
        ),
        (payload(EntryPayload::Blank), "0101 020106 00".into()),
        (payload(EntryPayload::Normal(Command::Open)), "0101 020106 0100".into()),
        (payload(EntryPayload::Normal(part)), "0101 020106 0101 04 01 026869".into()),
        (payload(EntryPayload::Membership(members)), format!("0101 020106 02 {members_hex}")),
        (encoded(Record::Truncated(6)), "0102 06".into()),
        (hex(&encode_batch(&records)), format!("01 {nine} 02000000 00cc")),
        (hex(&reclaim), format!("02 {three}{four}{nine} 00{five}{one} 01{five}{two}")),
        (hex(&ranged), format!("02 {three}{four}{nine} 02{five}{one}{two}")),
    ] {
        assert_eq!(found, expected.replace(' ', ""));
    }
    assert!(matches!(Record::decode(&[2, 2, 6]), Err(Error::UnknownRecord)));
}

#[tokio::test]
async fn a_write_is_void_unless_its_epoch_and_first_offset_match() {
    let storage = open(&SimDisk::new(0));
    let whole = batch(1..3, 4);
    let entries = [
        part(0, 0, true, batch(0..1, 9)),
        entry(1, Command::Open),
        part(2, 1, true, batch(0..1, 1)),
        part(3, 1, true, batch(0..1, 9)),
        entry(4, Command::Open),
        part(5, 4, true, batch(2..3, 9)),
        entry(6, Command::Open),
        part(7, 6, false, whole.slice(..100)),
        // A new leader, in the middle of a write.
        Entry { log_id: id(1, 8), payload: EntryPayload::Blank },
        part(9, 6, true, whole.slice(100..)),
        entry(10, Command::Open),
        entry(11, Command::Open),
        part(12, 11, false, whole.slice(..100)),
        part(13, 10, true, batch(1..2, 9)),
        part(14, 11, true, whole.slice(100..)),
    ];
    let mut machine = StateMachine::new(Arc::clone(&storage));
    let outcomes = machine.apply(entries).await.unwrap();
    let void = (0..).zip(outcomes).filter(|(_, outcome)| *outcome == Outcome::Void);
    assert_eq!(Vec::from_iter(void.map(|(index, _)| index)), [0, 3, 5, 9, 13]);
    assert_eq!(fills(&storage), [1, 4, 4]);

    // A leader with this log would have ended its epoch at the first void part.
    assert!(machine.apply([part(15, 10, true, batch(3..4, 9))]).await.is_err());
    assert!(matches!(storage.failure.get(), Some(Error::Forked)));
}

#[tokio::test]
async fn no_checkpoint_falls_inside_a_write() {
    let storage = open(&SimDisk::new(0));
    let mut machine = StateMachine::new(Arc::clone(&storage));
    machine.apply(history(0..2, 1)).await.unwrap();
    machine.apply([part(2, 0, false, batch(1..2, 1).slice(..9))]).await.unwrap();
    assert_eq!(storage.checkpoint().unwrap().last, Some(id(1, 1)));
}

/// Runs `prepare` and `work`, cutting the power at each of `work`'s disk operations in turn. `check`
/// gets the storage after the restart, and whether `work` had finished.
async fn crash_everywhere(
    prepare: impl AsyncFn(&Arc<Storage>),
    work: impl AsyncFn(&Arc<Storage>) -> Result<(), StorageError>,
    check: impl AsyncFn(Arc<Storage>, bool),
) {
    for step in 0.. {
        let disk = SimDisk::new(step);
        let storage = open(&disk);
        prepare(&storage).await;
        disk.fail_after(step, Fault::Halt);
        let is_done = work(&storage).await.is_ok();
        // The start that follows may be cut short too.
        let disk = disk.cut_power();
        disk.fail_after(step * 7 % 60, Fault::Halt);
        drop(try_open(&disk));
        check(open(&disk.cut_power()), is_done).await;
        if is_done {
            return assert!(step > 20, "only {step} operations were tried");
        }
    }
}

#[tokio::test]
async fn a_crash_between_applying_and_trimming_loses_and_repeats_nothing() {
    crash_everywhere(
        async |storage| storage.log.append(history(0..25, 1)).unwrap(),
        async |storage| {
            let (mut log, mut machine) =
                (LogStore(storage.clone()), StateMachine::new(storage.clone()));
            for end in [10, 20] {
                machine.apply(history(end - 10..end, 1)).await?;
                machine.get_snapshot_builder().await.build_snapshot().await?;
                log.purge(id(1, end - 1)).await?;
                storage.log.maintain()?;
            }
            machine.apply(history(20..25, 1)).await.map(drop)
        },
        async |storage, _| {
            let (mut log, mut machine) =
                (LogStore(storage.clone()), StateMachine::new(storage.clone()));
            let next = machine.applied_state().await.unwrap().0.map_or(0, |last| last.index + 1);
            let rest = log.try_get_log_entries(next..).await.unwrap();
            assert_eq!(rest.len() as u64, 25 - next);
            assert!(!machine.apply(rest).await.unwrap().contains(&Outcome::Void));
            assert_eq!(fills(&storage), [1; 24]);
        },
    )
    .await;
}

#[tokio::test]
async fn a_crash_during_an_installation_leaves_the_old_store_or_the_new() {
    let source = open(&SimDisk::new(0));
    let mut leader = StateMachine::new(source.clone());
    leader.apply(history(0..16, 2)).await.unwrap();
    source.checkpoint().unwrap();
    // The copy is ahead of its checkpoint.
    leader.apply(history(16..19, 2)).await.unwrap();
    crash_everywhere(
        async |storage| {
            StateMachine::new(storage.clone()).apply(history(0..13, 1)).await.unwrap();
            storage.checkpoint().unwrap();
        },
        async |storage| {
            let snapshot = StateMachine::new(source.clone()).get_current_snapshot().await?.unwrap();
            StateMachine::new(storage.clone())
                .install_snapshot(&snapshot.meta, snapshot.snapshot)
                .await
        },
        async |storage, is_done| {
            let mut machine = StateMachine::new(storage.clone());
            if machine.applied_state().await.unwrap().0 == Some(id(1, 12)) && !is_done {
                return assert_eq!(fills(&storage), [1; 12]);
            }
            assert!(!machine.apply(history(16..21, 2)).await.unwrap().contains(&Outcome::Void));
            assert_eq!(fills(&storage), [2; 20]);
        },
    )
    .await;
}

#[tokio::test]
async fn the_log_is_not_trimmed_for_a_snapshot_until_that_is_installed() {
    let storage = open(&SimDisk::new(0));
    let _lock = storage.lock_incoming().await;
    let mut waiting = std::pin::pin!(storage.wait_for_installation(id(1, 3)));
    assert!(futures_util::FutureExt::now_or_never(&mut waiting).is_none());
    StateMachine::new(storage.clone()).apply(history(0..4, 1)).await.unwrap();
    storage.checkpoint().unwrap();
    waiting.await;
}

#[tokio::test]
async fn the_log_matches_a_model_across_power_cuts() {
    for seed in 0..4 {
        let (mut rng, mut disk) = (fastrand::Rng::with_seed(seed), SimDisk::new(seed));
        let mut log = LogStore(open(&disk));
        let (mut model, mut next, mut term) = (Vec::<LogId>::new(), 0, 1);
        let mut vote = None;
        for _ in 0..150 {
            match rng.u8(..10) {
                0 if !model.is_empty() => {
                    let gone = model.split_off(rng.usize(..model.len()));
                    (next, term) = (gone[0].index, term + 1);
                    log.truncate(gone[0]).await.unwrap();
                }
                1 | 2 if !model.is_empty() => {
                    let last = model.drain(..=rng.usize(..model.len())).next_back().unwrap();
                    log.purge(last).await.unwrap();
                    log.0.log.maintain().unwrap();
                }
                3 => log.save_vote(vote.insert(Vote::new(term, rng.u64(1..4)))).await.unwrap(),
                4 => {
                    disk = disk.cut_power();
                    log = LogStore(open(&disk));
                }
                _ => {
                    let ids = Vec::from_iter((next..next + rng.u64(1..5)).map(|at| id(term, at)));
                    let entry = |&log_id| Entry { log_id, ..part(0, 0, true, batch(0..2, 0)) };
                    log.0.log.append(ids.iter().map(entry).collect()).unwrap();
                    next += ids.len() as u64;
                    model.extend(ids);
                }
            }
            let found = log.try_get_log_entries(..).await.unwrap();
            assert_eq!(
                Vec::from_iter(found.iter().map(|entry| entry.log_id)),
                model,
                "seed {seed}"
            );
            assert_eq!(log.read_vote().await.unwrap(), vote);
        }
    }
}

#[tokio::test]
async fn old_entries_come_from_the_disk_a_request_at_a_time() {
    let mut log = LogStore(open(&SimDisk::new(0)));
    let entries = (0..160).map(|index| part(index, 0, false, vec![index as u8; 75 << 10].into()));
    log.0.log.append(entries.collect()).unwrap();
    let found = log.limited_get_log_entries(2, 160).await.unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|entry| entry.log_id.index)), [2, 3, 4, 5]);
}

#[test]
fn a_node_that_may_have_forgotten_something_does_not_start() {
    let disk = SimDisk::new(0);
    let storage = open(&disk);
    storage.log.append(history(0..3, 1)).unwrap();
    storage.close(true).unwrap();
    let other = Storage::open(Volume::on(disk.clone(), "/data".into()), 2, Options::default());
    assert_eq!(other.err().unwrap().to_string(), "\"/data\" belongs to node 1, not to node 2");

    let file = disk.open("/data/cluster/log/000000000001.mmm".as_ref()).unwrap();
    file.write_at(b"x", 700).unwrap();
    assert!(matches!(try_open(&disk), Err(Error::Damaged(_))));
}

#[test]
fn a_store_that_is_behind_its_checkpoint_does_not_start() {
    let disk = SimDisk::new(0);
    open(&disk).log.change(|state| state.checkpoint.next = 3).unwrap();
    assert!(matches!(try_open(&disk), Err(Error::Diverged { .. })));
}

#[test]
fn an_incoming_file_stays_in_its_folder() {
    let mut incoming = open(&SimDisk::new(0)).replica.incoming().unwrap();
    for name in ["", "..", "../manifest.0", "/etc/a.b", "a/b.c", "cluster", "lock"] {
        assert!(incoming.start_file(name).is_err(), "{name}");
    }
    incoming.start_file("000000000001.mmm").unwrap();
}
