//! Each kind of record as JSON. Times are milliseconds on the broker's own timeline.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use mqtt_codec::{Properties, Property};
use segment_store::{Offset, QueueId};
use serde_json::{Value, json};

use crate::access::Owner;
use crate::log::{
    BridgeChange, Commit, Delivery, Detour, DispatchChange, ForbiddenChange, Origin,
    ProvenanceChange, Record, Replay, SessionChange, SkippedFor, Source, StoredHistory,
    StoredMessage, StoredReader, TopicProgress, WillChange,
};
use crate::subscription::{Feed, Purpose, Subscription};
use crate::time::Timestamp;

pub(super) fn record(record: &Record<'_>) -> Value {
    match record {
        Record::Message(stored) => message(stored),
        Record::SessionOpened(number, client_id, whose) => json!({
            "kind": "session_opened", "session": number.0.get(), "client_id": client_id,
            "owner": owner(whose),
        }),
        Record::SessionEnded(number) => json!({"kind": "session_ended", "session": number.0.get()}),
        Record::Session(number, change) => with(session(change), "session", number.0.get()),
        Record::Retained(topic, message) => json!({
            "kind": "retained", "topic": topic.as_str(), "message": message.offset.get(),
            "expires_at": time(message.expires_at),
        }),
        Record::WillByClientId(client_id, change) => with(will(change), "client_id", *client_id),
        Record::Will(client_id, whose, change) => {
            with(with(will(change), "client_id", *client_id), "owner", owner(whose))
        }
        Record::Forbidden(change) => forbidden(change),
        Record::TextChecked => json!({"kind": "text_checked"}),
        Record::Group(group) => json!({
            "kind": "group", "filter": group.filter.as_str(), "checkpoint": group.checkpoint.get(),
            "unsettled": offsets(&group.unsettled), "handed_over": offsets(&group.handed_over),
        }),
        Record::GroupHandover(id, offset) => {
            json!({"kind": "group_handover", "queue": queue(*id), "message": offset.get()})
        }
        Record::GroupEnded(id) => json!({"kind": "group_ended", "queue": queue(*id)}),
        Record::Clock(note) => {
            json!({"kind": "clock", "now": note.now.0, "wall_ahead_ms": note.wall_ahead_ms})
        }
        Record::Marks(marks) => {
            let marks =
                marks.iter().map(|mark| json!({"offset": mark.offset.get(), "at": mark.at.0}));
            json!({"kind": "marks", "marks": Value::from_iter(marks)})
        }
        Record::Bridge(BridgeChange::RemoteSession(name, remote)) => json!({
            "kind": "far_session", "bridge": name, "url": remote.url, "client_id": remote.client_id,
            "has_own_ids": remote.has_own_ids,
            "filters": Value::from_iter(remote.filters.iter().map(|filter| filter.as_str())),
        }),
        Record::Bridge(BridgeChange::Markers(name, markers)) => json!({
            "kind": "bridge_markers", "bridge": name, "generation": markers.generation,
            "probes": markers.probes,
            "tokens": Value::from_iter(markers.tokens.iter().map(|token| json!({
                "value": token.value, "reads_left": token.reads_left, "is_placed": token.is_placed,
            }))),
        }),
        Record::Bridge(BridgeChange::Prefixes(name, prefixes)) => json!({
            "kind": "bridge_prefixes", "bridge": name, "local": prefixes.local,
            "remote": prefixes.remote,
        }),
        Record::Bridge(BridgeChange::Ceded(name, filters)) => json!({
            "kind": "bridge_ceded", "bridge": name,
            "filters": Value::from_iter(filters.iter().map(|filter| filter.as_str())),
        }),
        Record::Bridge(BridgeChange::Usage(name, budgets)) => json!({
            "kind": "bridge_usage", "bridge": name,
            "budgets": Value::from_iter(budgets.iter().map(|usage| json!({
                "link": usage.link, "period_end_secs": usage.period_end_secs, "bytes": usage.bytes,
            }))),
        }),
        Record::Bridge(BridgeChange::Site(site)) => {
            let object = json!({
                "kind": "site", "client_id": &*site.client_id, "user": site.owner.user(),
                "lane": site.lane, "unix_ms": site.unix_ms,
            });
            with_bytes(object, "report", &site.report)
        }
        Record::Bridge(BridgeChange::DeadLetter(letter, list)) => {
            with(dispatch(&DispatchChange::DeadLetter(*letter)), "properties", properties(*list))
        }
        Record::Dispatch(change) => dispatch(change),
        Record::Histories(all) => {
            json!({"kind": "histories", "histories": Value::from_iter(all.iter().map(history))})
        }
        Record::Calendar(eras) => {
            let eras =
                eras.iter().map(|era| json!({"from": era.from.0, "wall_ahead_ms": era.ahead_ms}));
            json!({"kind": "calendar", "eras": Value::from_iter(eras)})
        }
        Record::Provenance(id, change) => with(provenance(change), "dispatcher", id.0.get()),
        Record::Detour(reader, changes) => detour(*reader, changes),
        Record::Skipped(skipped) => {
            let reader = match &skipped.reader {
                SkippedFor::Session(client_id, whose) => {
                    json!({"client_id": client_id, "owner": owner(whose)})
                }
                SkippedFor::Group(filter) => json!({"group": filter.as_str()}),
            };
            let letter =
                with(dispatch(&DispatchChange::DeadLetter(skipped.letter)), "skipped_for", reader);
            with(letter, "properties", properties(skipped.properties))
        }
        Record::DeadLetterQueue(name) => json!({"kind": "dead_letter_queue", "name": name}),
    }
}

fn provenance(change: &ProvenanceChange) -> Value {
    let hex = |id: u64| format!("{id:016x}");
    let commit = |&Commit { writer, number, messages, lowest }: &Commit| json!({"writer": hex(writer), "number": number, "messages": messages, "lowest": lowest});
    let whole = match change {
        ProvenanceChange::Confirmed(last) => return with(commit(last), "kind", "confirmed"),
        ProvenanceChange::Whole(whole) => whole,
    };
    let epochs = whole.epochs.iter().map(|at| json!({"start": at.start.get(), "id": hex(at.id)}));
    let rewinds = whole.rewinds.iter().map(|range| json!([range.start.get(), range.end.get()]));
    json!({
        "kind": "provenance", "id": hex(whole.id), "epochs": Value::from_iter(epochs),
        "unnamed_from": whole.unnamed_from.map(|offset| offset.get()),
        "rewinds": Value::from_iter(rewinds), "resent_below": whole.resent_below.get(),
        "commits": Value::from_iter(whole.commits.iter().map(commit)),
    })
}

fn message(StoredMessage { origin, time: at, publisher, message }: &StoredMessage<'_>) -> Value {
    let object = json!({
        "kind": "message", "topic": message.topic.as_str(), "qos": message.qos as u8,
        "retain": message.retain, "expires_at": time(message.expires_at),
        "publisher": publisher.map(|sender| sender.client_id),
        "user": publisher.and_then(|sender| sender.named_user()),
        "properties": properties(message.properties),
    });
    let object = at.iter().fold(object, |object, at| with(object, "time", at.0));
    let object = match origin {
        Origin::Plain => object,
        Origin::Receipt(number, id) => {
            with(object, "receipt", json!({"session": number.0.get(), "packet_id": id.get()}))
        }
        Origin::Will(client_id) => with(object, "will_of", *client_id),
        Origin::Posted(at) => with(object, "posted_at", at.0),
        Origin::Republished(path) => {
            let ids = path.as_chunks().0.iter().map(|id| u64::from_le_bytes(*id));
            with(object, "republished_by", Value::from_iter(ids))
        }
    };
    with_bytes(object, "payload", message.payload)
}

fn session(change: &SessionChange) -> Value {
    match change {
        SessionChange::Presence(presence) => json!({
            "kind": "presence", "expiry_secs": presence.expiry_secs,
            "closed_at": time(presence.closed_at),
        }),
        SessionChange::Subscribed(subscription) => subscribed(subscription),
        SessionChange::Unsubscribed(id) => json!({"kind": "unsubscribed", "queue": queue(*id)}),
        SessionChange::Progress(progress) => json!({
            "kind": "progress", "checkpoint": progress.checkpoint.get(),
            "qos2_end": progress.qos2_end.get(), "next_sequence": progress.next_sequence.0,
            "deliveries": Value::from_iter(progress.deliveries.iter().map(delivery)),
        }),
        SessionChange::Published(sent) => with(delivery(sent), "kind", "published"),
        SessionChange::Released(sequence) => json!({"kind": "released", "sequence": sequence.0}),
        SessionChange::Completed(sequence) => json!({"kind": "completed", "sequence": sequence.0}),
        SessionChange::ReceiptHeld(id) => json!({"kind": "receipt_held", "packet_id": id.get()}),
        SessionChange::Narrowed(id, feeds) => json!({
            "kind": "narrowed", "queue": queue(*id),
            "feeds": feeds.as_ref().map(|feeds| Value::from_iter(feeds.iter().map(feed))),
        }),
        SessionChange::Latest(topic, message) => json!({
            "kind": "latest", "topic": topic.as_str(), "bytes": message.bytes,
            "message": message.source.location().map(|(_, offset)| offset.get()),
        }),
        SessionChange::LatestTaken(topic) => {
            json!({"kind": "latest_taken", "topic": topic.as_str()})
        }
        SessionChange::ReceiptReleased(id) => {
            json!({"kind": "receipt_released", "packet_id": id.get()})
        }
    }
}

fn feed(Feed { queue: id, scope, span }: &Feed) -> Value {
    let except = scope.iter().flat_map(|scope| &scope.except).map(|filter| filter.as_str());
    json!({
        "queue": queue(*id), "filter": scope.as_ref().map(|scope| scope.filter.as_str()),
        "except": Value::from_iter(except), "span": range(span),
    })
}

fn forbidden(change: &ForbiddenChange<'_>) -> Value {
    match change {
        ForbiddenChange::Letter(forbidden) => {
            let publish = json!({
                "publisher": forbidden.sender.client_id, "user": forbidden.sender.named_user(),
                "qos": forbidden.qos as u8, "retain": forbidden.retain,
            });
            with(dispatch(&DispatchChange::DeadLetter(forbidden.letter)), "publish", publish)
        }
        ForbiddenChange::Removed(letters) => {
            json!({"kind": "forbidden_removed", "letters": offsets(letters)})
        }
        ForbiddenChange::Listed(user, letters) => json!({
            "kind": "forbidden_listed", "user": user,
            "letters": offsets(letters.iter().map(|letter| &letter.offset)),
        }),
    }
}

fn owner(owner: &Owner) -> Value {
    match owner {
        Owner::Anybody => Value::Null,
        Owner::User(name) => json!({"user": **name}),
        Owner::Program => "program".into(),
        Owner::Bridge => "bridge".into(),
    }
}

fn subscribed(subscription: &Subscription) -> Value {
    let Subscription { filter, options, id, purpose, span, retained } = subscription;
    let replay_from =
        if let Purpose::Replay(from) = purpose { Some(from.to_string()) } else { None };
    let cursor = retained.as_ref().map(|cursor| {
        let after = cursor.after.as_ref().map(|topic| topic.as_str());
        json!({"as_of": cursor.as_of.get(), "after": after})
    });
    json!({
        "kind": "subscribed", "filter": filter.as_str(), "qos": options.qos as u8,
        "queue": queue(QueueId::named(filter.as_str())), "no_local": options.no_local,
        "retain_as_published": options.retain_as_published,
        "retain_handling": options.retain_handling as u8, "id": id, "span": range(span),
        "raises_from_qos": subscription.raises_from().map(|qos| qos as u8),
        "replay_from": replay_from, "retained_cursor": cursor,
    })
}

fn delivery(delivery: &Delivery) -> Value {
    let source = match delivery.source {
        Source::Unstored => "unstored",
        Source::Subscription(..) => "subscription",
        Source::Retained(_) => "retained",
        Source::Group(..) => "group",
        Source::Replayed(..) => "replayed",
    };
    let (id, offset) = delivery.source.location().unzip();
    json!({
        "sequence": delivery.sequence.0, "stage": format!("{:?}", delivery.stage), "source": source,
        "queue": id.map(queue), "message": offset.map(Offset::get), "qos": delivery.options.qos as u8,
        "retain": delivery.options.retain, "subscription_ids": Vec::from_iter(delivery.options.subscription_ids.iter()),
    })
}

fn will(change: &WillChange) -> Value {
    match change {
        WillChange::Cleared => json!({"kind": "will_cleared"}),
        WillChange::DueAt(due) => json!({"kind": "will_due", "due_at": due.0}),
        WillChange::Set(will) => {
            let object = json!({
                "kind": "will", "topic": will.topic.as_str(), "qos": will.qos as u8,
                "retain": will.retain, "delay_secs": will.delay_secs,
                "expiry_secs": will.expiry_secs, "owner": owner(&will.owner),
                "properties": properties(will.properties.as_properties()),
            });
            with_bytes(object, "payload", &will.payload)
        }
    }
}

fn dispatch(change: &DispatchChange<'_>) -> Value {
    match change {
        DispatchChange::Topic(progress) => topic_queue(progress),
        DispatchChange::TopicEnded(id) => json!({"kind": "topic_queue_ended", "queue": queue(*id)}),
        DispatchChange::Dispatcher(definition) => json!({
            "kind": "dispatcher", "dispatcher": definition.id.0.get(), "name": definition.name,
            "seed": format!("{:016x}", definition.seed),
            "patterns": Value::from_iter(definition.patterns.iter().map(|pattern| pattern.as_str())),
            "filters": Value::from_iter(definition.filters.iter().map(|filter| filter.as_str())),
        }),
        DispatchChange::DispatcherEnded(id) => {
            json!({"kind": "dispatcher_ended", "dispatcher": id.0.get()})
        }
        DispatchChange::DeadLetter(letter) => {
            let object = json!({
                "kind": "dead_letter", "dispatcher": letter.dispatcher, "cause": letter.cause,
                "attempts": letter.attempts, "unix_ms": letter.unix_ms,
                "topic": letter.topic.as_str(),
            });
            with_bytes(object, "payload", letter.payload)
        }
        DispatchChange::DeadMessage(dead) => {
            let mut about = *dead;
            about.stored.message.payload = &[];
            let letter = dispatch(&DispatchChange::DeadLetter(dead.letter()));
            with(letter, "message", message(&about.stored))
        }
        DispatchChange::Letters(id, list) => json!({
            "kind": "dead_letter_list", "queue": queue(*id), "range": range(&list.range),
            "count": list.count, "removed": offsets(&list.removed),
        }),
        DispatchChange::Retention(retention) => {
            let periods = retention.periods.iter().map(|period| {
                json!({
                    "ends_at": period.ends_at.0, "end": period.end.get(), "posts": period.posts,
                    "bytes": period.bytes,
                })
            });
            let periods = Value::from_iter(periods);
            json!({"kind": "retention", "horizon": retention.horizon.get(), "periods": periods})
        }
        DispatchChange::Rewinding(id, left) => json!({
            "kind": "rewinding", "dispatcher": id.0.get(), "replay": left.as_ref().map(replay),
        }),
        DispatchChange::Imported(topic, mark) => json!({
            "kind": "imported", "topic": topic.as_str(), "position": mark.position,
            "fingerprint": format!("{:016x}", mark.fingerprint),
        }),
    }
}

fn topic_queue(progress: &TopicProgress) -> Value {
    let checkpoints = progress.checkpoints.iter();
    let checkpoints = checkpoints
        .map(|at| json!({"dispatcher": at.dispatcher.0.get(), "checkpoint": at.offset.get()}));
    json!({
        "kind": "topic_queue", "queue": queue(progress.queue),
        "topic": progress.name.as_ref().map(|name| name.as_str()),
        "range": range(&(progress.start..progress.end)), "posted_end": progress.posted_end.get(),
        "checkpoints": Value::from_iter(checkpoints),
    })
}

fn history(history: &StoredHistory) -> Value {
    let (filters, former, slices) = (&history.filters, &history.former_filters, &history.slices);
    json!({
        "queue": queue(history.queue), "keep_ms": history.keep_ms, "max_bytes": history.max_bytes,
        "filters": Value::from_iter(filters.iter().map(|(filter, _)| filter.as_str())),
        "former_filters": Value::from_iter(former.iter().map(|(filter, _)| filter.as_str())),
        "checkpoint": history.start.get(), "whole_from": history.whole_from.at.0,
        "messages": slices.iter().map(|slice| slice.messages).sum::<u64>(),
        "bytes": slices.iter().map(|slice| slice.bytes).sum::<u64>(),
    })
}

fn detour(reader: StoredReader, detour: &Detour) -> Value {
    let object = json!({
        "kind": "detour", "skipped": offsets(&detour.skipped),
        "replays": Value::from_iter(detour.replays.iter().map(replay)),
        "replayed": offsets(detour.replayed.keys()), "rewound_below": detour.rewound_below.get(),
    });
    match reader {
        StoredReader::Session(number) => with(object, "session", number.0.get()),
        StoredReader::Group(id) => with(object, "queue", queue(id)),
        StoredReader::Dispatcher(dispatcher, id) => {
            with(with(object, "dispatcher", dispatcher.0.get()), "queue", queue(id))
        }
    }
}

fn replay(replay: &Replay) -> Value {
    json!({
        "subscription": replay.subscription.map(queue), "range": range(&replay.range),
        "since": replay.since.0,
    })
}

/// Properties as a JSON array, since user properties may repeat and their order matters.
fn properties(list: Properties<'_>) -> Value {
    Value::from_iter(list.iter().map(|property| match property {
        Property::PayloadFormatIndicator(is_text) => json!({"payload_is_text": is_text}),
        Property::ContentType(text) => json!({"content_type": text}),
        Property::ResponseTopic(topic) => json!({"response_topic": topic.as_str()}),
        Property::CorrelationData(bytes) => with_bytes(json!({}), "correlation_data", bytes),
        Property::UserProperty(name, value) => json!({"user_property": [name, value]}),
        other => json!({"other": format!("{other:?}")}),
    }))
}

fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}

fn with_bytes(object: Value, key: &str, bytes: &[u8]) -> Value {
    match str::from_utf8(bytes) {
        Ok(text) => with(object, key, text),
        Err(_) => with(object, &format!("{key}_base64"), BASE64_STANDARD.encode(bytes)),
    }
}

/// A queue id as a string, because many JSON parsers round a number this large.
fn queue(id: QueueId) -> String {
    id.to_string()
}

fn time(time: Option<Timestamp>) -> Option<u64> {
    time.map(|time| time.0)
}

fn offsets<'a>(offsets: impl IntoIterator<Item = &'a Offset>) -> Value {
    Value::from_iter(offsets.into_iter().map(|offset| offset.get()))
}

/// A range as `[start, end]`, where `end` is null if the range is open.
fn range(range: &Range<Offset>) -> Value {
    json!([range.start.get(), (range.end < Offset::MAX).then_some(range.end.get())])
}
