//! What is said to go before a change, and that no more than that does.

use mqtt_codec::{QoS, Version};
use serde_json::json;

use super::message;
use crate::http::consumer::{ClosedPort, Consumer};
use crate::http::{Server, orders, wait_until};
use crate::mqtt::Login;
use crate::process::Folder;

#[test]
fn a_groups_messages_count_as_lost_with_its_last_member_alone() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    ["first", "last"].into_iter().for_each(|id| server.leave_session(id, "$share/crew/jobs"));
    server.publish((0..40).map(|_| message("jobs", "scrub")));
    let admin = |server: &Server, words: &str| {
        server.admin(&folder, &Vec::from_iter(words.split(' '))).succeeded().stdout
    };
    let loss = server.http.change("sessions/loss", &json!({ "client_id": "last" })).ok();
    assert_eq!(loss, json!({ "messages": 0, "groups": 0, "follows_disconnect": false }));
    assert_eq!(admin(&server, "sessions drop first"), "dropped the session \"first\"\n");

    let as_confirmed = json!({ "client_id": "last", "max_groups": 0 });
    server.http.change("sessions/drop", &as_confirmed).refused(409, "more shared groups");
    let what = "the session \"last\", with 1 shared group and 40 messages\n";
    assert_eq!(admin(&server, "sessions drop last --dry-run"), format!("would drop {what}"));
    server.publish([message("jobs", "since the last count")]);
    let what = what.replace("40", "41");
    assert_eq!(admin(&server, "sessions drop last"), format!("dropped {what}"));
    assert!(server.http.list("groups?").is_empty());
}

#[test]
fn a_disconnect_counts_what_goes_with_a_clean_session() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    let client = Login::clean(Version::V5, "silent").open(server.mqtt);
    let _client =
        client.subscribed("own", QoS::AtLeastOnce).subscribed("$share/g/jobs", QoS::AtLeastOnce);
    server.publish(["own", "own", "jobs"].map(|topic| message(topic, "unanswered")));

    let as_confirmed = json!({ "client_id": "silent", "max_groups": 0 });
    server.http.change("clients/disconnect", &as_confirmed).refused(409, "more shared groups");
    assert_eq!(
        server.admin(&folder, &["clients", "disconnect", "silent"]).succeeded().stdout,
        "disconnected \"silent\", which ended its session, with 1 shared group and 3 messages\n"
    );
}

#[test]
fn dropping_checkpoints_counts_the_messages_of_the_suspended_topics_alone() {
    let (folder, port) = (Folder::new(), ClosedPort::new());
    let mut server = Server::start(&folder, &orders(&port.url(), ""));
    for topic in ["order.a", "order.a", "order.b", "order.kept"] {
        server.http.post(topic, 1);
    }
    server.kill();

    let narrower = orders(&port.url(), "").replace("order.*", "order.kept");
    let mut server = Server::start(&folder, &narrower);
    let as_confirmed = "dispatchers?dispatcher=orders&max_topics=1";
    server.http.api("DELETE", as_confirmed).refused(409, "more topics are suspended");
    let what = "2 checkpoints of \"orders\", with 3 messages\n";
    let drop = |more: &[&str]| {
        server.admin(&folder, &[&["dispatchers", "drop", "orders"], more].concat()).succeeded()
    };
    assert_eq!(drop(&["--dry-run"]).stdout, format!("would drop {what}"));
    assert_eq!(drop(&[]).stdout, format!("dropped {what}"));
    wait_until(|| server.http.list("dispatchers?")[0]["backlog"]["messages"] == 1);
}

#[test]
fn a_retained_message_that_has_replaced_the_confirmed_one_stays() {
    let folder = Folder::new();
    let mut server = Server::start(&folder, "");
    let retain = |server: &mut Server, payload: &str| {
        server.publish([message("state", payload).retained()]);
        json!({ "topic": "state", "id": server.http.list("retained?")[0]["id"] })
    };
    let (old, new) = (retain(&mut server, "old"), retain(&mut server, "new"));
    server.http.change("retained/delete", &old).refused(409, "a newer message");
    assert_eq!(server.http.change("retained/delete", &new).ok(), json!({ "deleted": 1 }));
}

#[test]
fn the_command_purges_through_an_id_and_never_takes_a_limit_for_all() {
    let (folder, consumer) = (Folder::new(), Consumer::start());
    let mut server = Server::start(&folder, &orders(&consumer.url, "attempts = 1"));
    for number in 0..3 {
        server.http.post("order.new", number);
        consumer.expect(number).nack();
    }
    server.http.status_at("dead_letters", 3);
    let letters = server.http.letters();
    let admin = |words: &str| server.admin(&folder, &Vec::from_iter(words.split(' ')));
    admin("dead-letters --limit 1 purge --dispatcher orders").failed_with(&["--through"]);
    let purge = format!("dead-letters purge --dispatcher orders --through {}", letters[1]["id"]);
    assert_eq!(admin(&purge).succeeded().stdout, "dead letters purged: 2\n");
    assert_eq!(server.http.letters(), letters[2..]);
}
