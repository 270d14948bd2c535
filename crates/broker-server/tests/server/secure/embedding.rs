//! An embedder's own authenticator and authorizer, and the library's reload.

use std::sync::{Arc, mpsc};

use broker_server::auth::{
    AuthSettings, Authorizer, Credentials, Identity, Permissions, Topic, Verdict,
};
use broker_server::{Broker, Error, MemoryPersistence, Message, Settings};
use parking_lot::Mutex;

use super::*;
use crate::embedded::{receive, serve};
use crate::packets::{Client, dial};
use crate::process::PATIENCE;

fn authenticate(broker: &Broker, verify: impl Fn(&Credentials) -> Verdict + Send + Sync + 'static) {
    let mut settings = AuthSettings::default();
    settings.authenticator = Some(Arc::new(verify));
    broker.set_auth(&settings).unwrap();
}

fn login(user: &str) -> Login {
    signed(Login::clean(Version::V5, "ship"), user)
}

/// An authenticator that says when it is asked, and then waits to be told its verdict.
fn authenticate_by_hand(broker: &Broker) -> (mpsc::Receiver<()>, mpsc::Sender<Verdict>) {
    let ((asking, asked), (answer, answers)) = (mpsc::channel(), mpsc::channel());
    let answers = Mutex::new(answers);
    authenticate(broker, move |_| {
        asking.send(()).unwrap();
        answers.lock().recv_timeout(PATIENCE).unwrap()
    });
    (asked, answer)
}

#[test]
fn an_authenticators_verdict_becomes_the_connack() {
    let (broker, address) = serve(MemoryPersistence::new());
    authenticate(&broker, |credentials| {
        assert!(credentials.client_id == "ship" && credentials.peer.ip().is_loopback());
        assert!(
            credentials.password == password(&credentials.user).as_bytes()
                && !format!("{credentials:?}").contains("hunter2")
        );
        match &*credentials.user {
            "alice" => Verdict::Accepted,
            "bob" => Verdict::Refused,
            _ => panic!("the database is away"),
        }
    });
    assert_refused(&login("bob"), address, ReasonCode::BAD_USER_NAME_OR_PASSWORD);
    assert_refused(&login("carol"), address, ReasonCode::SERVER_BUSY);
    let mut alice = login("alice").open(address);
    broker.reload().unwrap();
    broker.disconnect_user("bob").unwrap();
    alice.ping();
    broker.disconnect_user("alice").unwrap();
    assert_thrown_out(alice);
}

#[test]
fn a_login_that_is_under_way_when_the_rules_change_is_decided_by_the_new_ones() {
    let (broker, address) = serve(MemoryPersistence::new());
    let (asked, answer) = authenticate_by_hand(&broker);
    let mut alice = login("alice").dial(address);
    alice.flush();
    asked.recv_timeout(PATIENCE).unwrap();
    authenticate(&broker, |_| Verdict::Refused);
    answer.send(Verdict::Accepted).unwrap();
    alice.expect(Event::Refused(ReasonCode::BAD_USER_NAME_OR_PASSWORD));
}

#[test]
fn a_login_may_wait_past_the_connect_timeout_but_not_once_its_client_has_left() {
    let mut settings = Settings::default();
    settings.connect_timeout = std::time::Duration::from_millis(500);
    let broker = Broker::start(MemoryPersistence::new(), settings).unwrap();
    let address = broker.listen("tcp://127.0.0.1:0").unwrap();
    let (_asked, answer) = authenticate_by_hand(&broker);
    let [mut patient, mut hasty] = ["alice", "bob"].map(|user| {
        let mut connection = login(user).dial(address);
        connection.flush();
        connection
    });
    // What follows the CONNECT does not hide that it has left.
    hasty.stream.write_all(b"\x30").unwrap();
    hasty.stream.shutdown(std::net::Shutdown::Write).unwrap();
    hasty.expect(Event::Closed);
    let http = broker.listen_http("127.0.0.1:0", &Default::default()).unwrap();
    let stats = crate::http::client::Client::new(http).api("GET", "stats").ok();
    assert_eq!(stats["refused"]["login_abandoned"], 1);
    Client(dial(address)).expect_close();
    (0..2).for_each(|_| answer.send(Verdict::Accepted).unwrap());
    patient.expect(Event::ConnAck { session_present: false });
}

struct OwnTopic(String);

impl Authorizer for OwnTopic {
    fn permissions(&self, client: &Identity<'_>) -> Box<dyn Permissions> {
        Box::new(Self(format!("{}/{}", self.0, client.user.unwrap_or_default())))
    }
}

impl Permissions for OwnTopic {
    fn may_publish(&self, topic: Topic<'_>) -> bool {
        topic.as_str() == self.0
    }

    fn may_read(&self, _: Topic<'_>) -> bool {
        false
    }
}

#[test]
fn an_authorizer_binds_clients_and_not_the_program_and_files_are_reloaded_by_a_call() {
    let ((broker, address), folder) = (serve(MemoryPersistence::new()), with_users(&["alice"]));
    let mut settings = AuthSettings::default();
    settings.password_file = Some(folder.path("passwords"));
    settings.authorizer = Some(Arc::new(OwnTopic("home".into())));
    broker.set_auth(&settings).unwrap();

    let (mut all, mut alice) = (broker.subscribe("#").unwrap(), login("alice").open(address));
    assert!(!may_publish(&mut alice, "home/bob") && may_publish(&mut alice, "home/alice"));
    broker.publish(&Message::new("any", "")).unwrap();
    assert_eq!([receive(&mut all).topic, receive(&mut all).topic], ["home/alice", "any"]);

    folder.write("passwords", "\nalice");
    assert!(matches!(broker.reload(), Err(Error::File { line: Some(2), .. })));
    alice.ping();
    folder.write("passwords", "");
    broker.reload().unwrap();
    assert_thrown_out(alice);
}
