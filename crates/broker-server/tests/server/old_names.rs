//! Names with characters that the broker now refuses, as format version 1 could store them.

use segment_store::{Batch, Log, Options, QueueId};

use crate::process::Folder;

/// Gives the store in `folder` a session for each name, and a retained message at QoS 1 whose topic
/// and payload are the name.
pub(crate) fn store(folder: &Folder, names: &[&str]) {
    let log = Log::open(folder.path("data"), Options::default()).unwrap();
    let mut batch = Batch::new(log.next_offset());
    for name in names {
        let (session, text) = (leb128(batch.next_offset().get()), text(name));
        batch.push(&[], |body| body.extend([&[2], &*session, &text, &[0]].concat()));
        let message = [&[1, 0, 0, 1, 1, 0], &*text, &[0], &text].concat();
        batch.push(&[QueueId::new(0)], |body| body.extend(message));
    }
    log.append(&batch).unwrap();
    log.close().unwrap();
}

fn text(text: &str) -> Vec<u8> {
    [leb128(text.len() as u64), text.into()].concat()
}

fn leb128(number: u64) -> Vec<u8> {
    match number {
        0..0x80 => vec![number as u8],
        _ => [vec![number as u8 | 0x80], leb128(number >> 7)].concat(),
    }
}
