//! Dispatchers and dead-letter queues that come, change and go at a reload.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};

use super::*;
use crate::process::PATIENCE;

struct Consumer(TcpListener);

impl Consumer {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        socket2::SockRef::from(&listener).set_read_timeout(Some(PATIENCE)).unwrap();
        Self(listener)
    }

    fn table(&self) -> String {
        let address = self.0.local_addr().unwrap();
        format!(
            "[[dispatcher]]\nname = 'd'\nurl = 'http://{address}'\nfilters = ['t']\nack = 'status'\nattempts = 1\n"
        )
    }

    /// The next request, which must be for this number.
    #[track_caller]
    fn expect(&self, number: u32) -> TcpStream {
        let stream = self.0.accept().unwrap().0;
        let mut parts = BufReader::new(&stream).split(b'}');
        let content = String::from_utf8(parts.nth(1).unwrap().unwrap()).unwrap();
        assert_eq!(content, format!(",\"content\":{number}"));
        stream
    }
}

fn answer(mut stream: TcpStream, status: u16) {
    write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        .unwrap();
}

fn publish(connection: &mut Connection, number: u32) {
    connection.publish(&Publication::new("t", number.to_string(), QoS::AtLeastOnce));
}

fn configure(site: &mut Site, tables: &str) {
    site.folder.write("broker.toml", [TCP, tables].concat());
    site.reload();
}

#[test]
fn a_dispatcher_is_added_moved_removed_and_brought_back_without_a_loss() {
    let (mut site, first, second) =
        (Site::start(Folder::new(), &[TCP]), Consumer::new(), Consumer::new());
    let mut client = Login::clean(Version::V5, "ship").open(site.address);
    configure(&mut site, &first.table());
    publish(&mut client, 1);
    let request = first.expect(1);
    // One that has not changed keeps its request.
    site.reload();
    answer(request, 200);
    publish(&mut client, 2);

    let _unanswered = first.expect(2);
    configure(&mut site, &second.table());
    answer(second.expect(2), 200);

    configure(&mut site, "");
    publish(&mut client, 3);
    configure(&mut site, &first.table());
    answer(first.expect(3), 200);
}

#[test]
fn a_dead_letter_queue_that_changes_takes_over_the_letters_that_wait() {
    let consumer = Consumer::new();
    let tables = |queue: &str| {
        format!("{}dead_letters = ['q']\n[[dead_letter]]\nname = 'q'\n{queue}", consumer.table())
    };
    let mut site = Site::start(Folder::new(), &[TCP, &tables("dir = 'old'\ncount = 9")]);
    let mut client = Login::clean(Version::V5, "ship").open(site.address);
    (1..=2).for_each(|number| publish(&mut client, number));
    answer(consumer.expect(1), 400);
    answer(consumer.expect(2), 200);

    site.folder.write("broker.toml", [TCP, &tables("dir = 'broker.toml/new'\ncount = 1")].concat());
    assert!(site.fail_to_reload().contains("broker.toml/new"));
    configure(&mut site, &tables("dir = 'new'\ninterval = '1h'"));
    // A timer queue hands over when it stops.
    configure(&mut site, "");
    let letters = |dir| fs::read_to_string(site.folder.path(dir).join("dead-letters-q.json"));
    assert_eq!(["old", "new"].map(|dir| letters(dir).unwrap_or_default().lines().count()), [0, 1]);
}
