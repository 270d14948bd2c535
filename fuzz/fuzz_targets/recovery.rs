//! A log whose files were damaged opens, shows no record that was not appended, reports each that
//! it has lost, loses none from a file that was not touched, and goes on.

#![no_main]

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::ControlFlow;
use std::path::Path;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use segment_store::disk::{Disk, SimDisk};
use segment_store::{
    Batch, Corruption, Error, Log, Offset, Options, Pins, QueueId, Record, Snapshot,
};

const DIR: &str = "data";
/// The first is pinned by every snapshot, and the second by none.
const QUEUES: [QueueId; 2] = [QueueId::new(1), QueueId::new(2)];

#[derive(Debug, Arbitrary)]
struct Input<'a> {
    is_closed: bool,
    damage: Vec<(u8, Damage<'a>)>,
    steps: Vec<Step>,
}

#[derive(Debug, Arbitrary)]
enum Step {
    /// The queues and the length of each record.
    Append([Option<(bool, u8)>; 3]),
    Snapshot,
}

#[derive(Debug, Arbitrary)]
enum Damage<'a> {
    Overwrite {
        position: u16,
        bytes: &'a [u8],
    },
    /// With bytes of the log's own, which look far more like records than any others do.
    Misdirect {
        position: u16,
        source: u8,
        from: u16,
        length: u8,
    },
    BadSector {
        position: u16,
    },
    Truncate {
        length: u16,
    },
    Remove,
}

#[derive(Debug, Default, PartialEq)]
struct Seen {
    records: BTreeSet<u64>,
    lost: Vec<Corruption>,
}

fuzz_target!(|input: Input<'_>| {
    let disk = SimDisk::new(0);
    let log = open(&disk).unwrap();
    let mut appended = Vec::new();
    input.steps.iter().take(40).for_each(|step| run(step, &log, &mut appended));
    let before = look(&log, &appended);
    assert_eq!(before.lost, []);
    if input.is_closed {
        log.close().unwrap();
    }

    let disk = disk.cut_power();
    let mut names = disk.list(DIR.as_ref()).unwrap();
    names.sort();
    let mut hit = BTreeSet::new();
    for (file, damage) in input.damage.iter().take(3) {
        let name = &names[usize::from(*file) % names.len()];
        // The file may have been removed already.
        if harm(&disk, name, damage, &names).is_ok() {
            hit.insert(Path::new(DIR).join(name));
        }
    }
    let has_hit_both_manifests =
        ["manifest.0", "manifest.1"].iter().all(|copy| hit.contains(&Path::new(DIR).join(copy)));
    let log = match open(&disk) {
        // With its segments gone too, nothing is left to tell that there was a log.
        Ok(log) if has_hit_both_manifests && log.next_offset() == Offset::ZERO => return,
        Ok(log) => log,
        Err(Error::ManifestLost { .. }) if has_hit_both_manifests => return,
        Err(error) => panic!("{error}"),
    };

    let after = look(&log, &appended);
    let has_hit_segment = hit.iter().any(|path| path.extension().is_some_and(|kind| kind == "mmm"));
    assert!(after.lost.iter().all(|loss| hit.contains(loss.path())), "{after:?}");
    for offset in before.records.difference(&after.records).copied().map(Offset::new) {
        let is_reported = after.lost.iter().any(|loss| loss.offsets().contains(&offset));
        // Without a clean stop, damage to the end cannot be told from a torn write.
        let is_cut_off = !input.is_closed && has_hit_segment && offset >= log.next_offset();
        assert!(is_reported || is_cut_off, "record {offset} is lost in silence, after {hit:?}");
    }

    appended.resize(log.next_offset().get() as usize, Vec::new());
    run(&Step::Append([Some((true, 9)); 3]), &log, &mut appended);
    let extended = look(&log, &appended);
    assert_eq!(extended.records.len(), after.records.len() + 3);
    assert_eq!(look(&open(&disk.cut_power()).unwrap(), &appended).records, extended.records);
});

fn open(disk: &SimDisk) -> Result<Log, Error> {
    let mut options = Options::default();
    options.segment_max_bytes = 600;
    Log::open_on(disk.clone(), DIR, options)
}

fn run(step: &Step, log: &Log, appended: &mut Vec<Vec<u8>>) {
    let mut batch = Batch::new(log.next_offset());
    let Step::Append(records) = step else {
        batch.push(&[], |_| {});
        append(&batch, log, appended);
        let mut pins = Pins::default();
        pins.keep_from(QUEUES[0], Offset::ZERO);
        return log
            .reclaim(&Snapshot::new(batch.first_offset()..batch.next_offset(), pins))
            .unwrap();
    };
    for &(is_pinned, length) in records.iter().flatten() {
        let filler = batch.next_offset().get() as u8;
        let queues = &QUEUES[usize::from(!is_pinned)..];
        batch.push(queues, |body| body.extend(vec![filler; length.into()]));
    }
    append(&batch, log, appended);
}

fn append(batch: &Batch, log: &Log, appended: &mut Vec<Vec<u8>>) {
    log.append(batch).unwrap();
    appended.extend(batch.records().map(|record| record.as_bytes().to_vec()));
}

/// All that a replay and a read show, each record checked against what was appended.
fn look(log: &Log, appended: &[Vec<u8>]) -> Seen {
    let mut seen = Seen::default();
    let mut visit = |found: Result<Record<'_>, Corruption>, last: &mut Option<Offset>| match found {
        Ok(record) => {
            assert_eq!(record.as_bytes(), appended[record.offset().get() as usize]);
            assert!(last.replace(record.offset()) < Some(record.offset()));
            seen.records.insert(record.offset().get());
        }
        Err(loss) => seen.lost.push(loss),
    };
    let (mut replayed, mut read) = (None, None);
    log.replay(|found| visit(found, &mut replayed)).unwrap();
    let all = Offset::ZERO..Offset::MAX;
    log.read(&QUEUES, all, |found| {
        visit(found, &mut read);
        ControlFlow::Continue(())
    })
    .unwrap();
    seen
}

fn harm(
    disk: &SimDisk,
    name: &OsString,
    damage: &Damage<'_>,
    names: &[OsString],
) -> std::io::Result<()> {
    let path = Path::new(DIR).join(name);
    let file = disk.open(&path)?;
    let len_bytes = file.len_bytes()?;
    let within = |position: u16| u64::from(position) % (len_bytes + 1);
    match *damage {
        Damage::Overwrite { position, bytes } => file.write_at(bytes, within(position))?,
        Damage::Misdirect { position, source, from, length } => {
            let source =
                disk.open(&Path::new(DIR).join(&names[usize::from(source) % names.len()]))?;
            let mut bytes = vec![0; length.into()];
            source.read_at(&mut bytes, u64::from(from) % (source.len_bytes()? + 1))?;
            file.write_at(&bytes, within(position))?;
        }
        Damage::BadSector { position } => disk.spoil_sector(&path, within(position))?,
        Damage::Truncate { length } => file.truncate(within(length))?,
        Damage::Remove => disk.remove(&path)?,
    }
    file.sync().and_then(|()| disk.sync_dir(DIR.as_ref()))
}
