//! The encoding of a leader's write: a batch, or a snapshot that lets older records be reclaimed.
//!
//! | Kind | Then |
//! |---|---|
//! | 1 | The first offset, and each record after its length in 4 bytes |
//! | 2 | The snapshot's two offsets and size, and each pin: 0 for a tail, 1 for one record or 2 for a range; queue; offset; and a range's end |
//!
//! Integers are little-endian, and 8 bytes long unless said otherwise.

use bytes::{Buf, BufMut, Bytes};
use segment_store::{Batch, Offset, Pins, QueueId, Record, Snapshot};

const BATCH: u8 = 1;
const RECLAIM: u8 = 2;

// The kinds of pin.
const TAIL: u8 = 0;
const SINGLE: u8 = 1;
const RANGE: u8 = 2;

pub(super) enum Write {
    /// Its records are in the batch that was passed to [`decode`].
    Batch,
    Reclaim(Snapshot),
}

pub(crate) fn encode_batch(batch: &Batch) -> Bytes {
    let mut out = Vec::with_capacity(9 + batch.len_bytes());
    out.put_u8(BATCH);
    out.put_u64_le(batch.first_offset().get());
    for record in batch.records() {
        out.put_u32_le(record.as_bytes().len() as u32);
        out.put_slice(record.as_bytes());
    }
    out.into()
}

pub(crate) fn encode_reclaim(snapshot: &Snapshot) -> Bytes {
    let mut out = vec![RECLAIM];
    out.put_u64_le(snapshot.records().start.get());
    out.put_u64_le(snapshot.records().end.get());
    out.put_u64_le(snapshot.len_bytes());
    let ranges = snapshot.pins().ranges().map(|(queue, range)| match range.end {
        Offset::MAX => (TAIL, queue, range.start, None),
        end => (RANGE, queue, range.start, Some(end)),
    });
    let singles = snapshot.pins().singles().map(|(queue, offset)| (SINGLE, queue, offset, None));
    for (kind, queue, offset, end) in ranges.chain(singles) {
        out.put_u8(kind);
        out.put_u64_le(queue.get());
        [offset].into_iter().chain(end).for_each(|offset| out.put_u64_le(offset.get()));
    }
    out.into()
}

pub(super) fn decode(mut bytes: &[u8], batch: &mut Batch) -> Option<Write> {
    let offset = |bytes: &mut &[u8]| bytes.try_get_u64_le().ok().map(Offset::new);
    match bytes.try_get_u8().ok()? {
        BATCH => {
            batch.reset(offset(&mut bytes)?);
            while !bytes.is_empty() {
                let len_bytes = bytes.try_get_u32_le().ok()? as usize;
                let record = bytes.split_off(..len_bytes)?;
                batch.push_record(Record::from_bytes(batch.next_offset(), record)?);
            }
            Some(Write::Batch)
        }
        RECLAIM => {
            let (records, mut pins) = (offset(&mut bytes)?..offset(&mut bytes)?, Pins::default());
            let len_bytes = bytes.try_get_u64_le().ok()?;
            while let Ok(kind) = bytes.try_get_u8() {
                let queue = QueueId::new(bytes.try_get_u64_le().ok()?);
                match kind {
                    TAIL => pins.keep_from(queue, offset(&mut bytes)?),
                    SINGLE => pins.keep(queue, offset(&mut bytes)?),
                    RANGE => pins.keep_range(queue, offset(&mut bytes)?..offset(&mut bytes)?),
                    _ => return None,
                }
            }
            Some(Write::Reclaim(Snapshot::new(records, pins).with_len_bytes(len_bytes)))
        }
        _ => None,
    }
}
