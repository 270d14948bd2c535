//! The outbox on a real log.

use std::path::Path;

use segment_store::QueueId;

use super::*;
use crate::Error;
use crate::delivery::store::{Store, folder_of};

fn push(outbox: &mut Outbox, to: &[&str], text: &str) -> Vec<MessageId> {
    let to: Vec<UserName> = to.iter().map(|name| name.parse().unwrap()).collect();
    outbox.push(&to, &TextType::default(), text, 1)
}

fn folder_bytes(dir: &Path) -> u64 {
    dir.read_dir().unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum()
}

#[test]
fn delivered_texts_leave_the_disk_while_a_waiting_one_stays() {
    let dir = tempfile::tempdir().unwrap();
    let (mut store, mut outbox) = Store::open::<Outbox>(dir.path()).unwrap();
    let shared = push(&mut outbox, &["here", "away"], "for both");
    outbox.set_stage(shared[0], Stage::Delivered);
    for _ in 0..60 {
        let id = push(&mut outbox, &["here"], &"x".repeat(500_000))[0];
        store.commit(&mut outbox).unwrap();
        outbox.set_stage(id, Stage::Delivered);
        store.commit(&mut outbox).unwrap();
    }
    assert!(folder_bytes(&dir.path().join(Outbox::FOLDER)) < 10_000_000);

    drop(store);
    let (store, outbox) = Store::open::<Outbox>(dir.path()).unwrap();
    assert_eq!(outbox.messages().filter(|message| message.stage == Stage::Delivered).count(), 61);
    let waiting = outbox.queue(&"away".parse().unwrap(), None).next().unwrap();
    let record = store.read(waiting.text_offset()).unwrap().unwrap();
    assert_eq!((waiting.id, Outbox::text_of(&record)), (shared[1], Some(&b"for both"[..])));
}

#[test]
fn history_is_bounded_and_never_costs_a_waiting_message() {
    let mut outbox = Outbox::default();
    let waiting = push(&mut outbox, &["away"], "a")[0];
    let ids = push(&mut outbox, &["here"; HISTORY_MESSAGES + 1], "b");
    ids.iter().for_each(|&id| outbox.set_stage(id, Stage::Delivered));
    assert_eq!(outbox.messages().count(), HISTORY_MESSAGES + 1);
    assert!(outbox.get(waiting).is_some() && outbox.get(ids[0]).is_none());
    assert_eq!(outbox.text_bytes, 1);
}

/// Version 1 of a message's record, which every later release must read.
fn stored(id: u64, stage: &str) -> Vec<u8> {
    let fields = [
        &format!(r#""id":{id},"to":"ship-7","text_type":"order","stage":"{stage}""#),
        r#""text_offset":0,"digest":[1,2,3,4,5,6,7,8],"preview":"Go","text_bytes":3"#,
        r#""envelope_bytes":43,"stored_unix_ms":9"#,
    ];
    format!("\x01M{{{}}}", fields.join(",")).into()
}

#[test]
fn an_outbox_of_version_1_is_read_whole_and_written_alike() {
    let stages = [
        (Stage::Cancelled, "Cancelled"),
        (Stage::Delivered, "Delivered"),
        (Stage::Queued, "Queued"),
        (Stage::Tampered, "Tampered"),
        (Stage::Recalling, "Recalling"),
        (Stage::Cancelling, "Cancelling"),
    ];
    let bodies = Vec::from_iter((1..).zip(stages).map(|(id, (_, name))| stored(id, name)));
    let texts = [QueueId::new(1)];
    let mut records = vec![(&texts[..], b"\x01TGo!".to_vec())];
    records.extend(bodies.iter().map(|body| (&[][..], body.clone())));
    let state = folder_of("outbox", &records);

    let (store, mut outbox) = Store::open::<Outbox>(state.path()).unwrap();
    assert!(outbox.messages().map(|message| message.stage).eq(stages.map(|(stage, _)| stage)));
    let waiting = outbox.queue(&"ship-7".parse().unwrap(), None).next().unwrap();
    let record = store.read(waiting.text_offset()).unwrap().unwrap();
    assert_eq!((u64::from(waiting.id), Outbox::text_of(&record)), (3, Some(&b"Go!"[..])));
    outbox.write_snapshot();
    assert!(outbox.unsaved.records().map(|record| record.body()).eq(&bodies));
}

#[test]
fn a_newer_version_kind_or_stage_is_refused() {
    let newer = [&[2], &stored(1, "Queued")[1..]].concat();
    for body in [newer, b"\x02TGo!".into(), b"\x01X".into(), stored(1, "Expired")] {
        let state = folder_of("outbox", &[(&[], body)]);
        assert!(matches!(Store::open::<Outbox>(state.path()), Err(Error::ForeignState(_))));
    }
}
