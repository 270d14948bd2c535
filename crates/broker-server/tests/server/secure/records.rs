//! The sizes of the TLS records that the broker sends.

use std::io::Read;

use rustls::ClientConnection;
use tokio_tungstenite::tungstenite;

use super::authority::{Authority, TlsStream};
use super::tls::TLS;
use super::*;
use crate::packets::{self, CONNACK, Client, PUBACK, SUBACK, dial};

/// A broker with a TLS listener, and a retained message of each of these sizes. Also returns how many
/// bytes those come to for a subscriber.
fn start(listener: &str, sizes: &[usize]) -> (Site, TlsStream, usize) {
    let (folder, authority) = (Folder::new(), Authority::new("first"));
    authority.equip(&folder);
    let mut site = Site::start(folder, &[listener, "\n", TCP]);
    let mut publisher = Client::connect(site.server.stderr.listening("tcp"), "publisher");
    let mut total_bytes = 0;
    for (number, size) in sizes.iter().enumerate() {
        let (topic, payload) = (format!("t/{number:03}"), vec![7; *size]);
        publisher.exchange(&packets::retain(&topic, &payload), PUBACK);
        total_bytes += packets::retained(&topic, &payload).len();
    }
    let stream = authority.client(None)(dial(site.address));
    (site, stream, total_bytes)
}

/// Reads records until they have held `plain_bytes`, and returns the size of each on the wire.
fn record_sizes(stream: &mut TlsStream, mut plain_bytes: usize) -> Vec<usize> {
    let take = |connection: &mut ClientConnection, mut record: &[u8]| {
        while !record.is_empty() {
            connection.read_tls(&mut record).unwrap();
        }
        let length = connection.process_new_packets().unwrap().plaintext_bytes_to_read();
        connection.reader().read_exact(&mut vec![0; length]).unwrap();
        length
    };
    let mut sizes = Vec::new();
    while plain_bytes > 0 {
        let mut record = vec![0; 5];
        stream.sock.read_exact(&mut record).unwrap();
        record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
        stream.sock.read_exact(&mut record[5..]).unwrap();
        plain_bytes = plain_bytes.saturating_sub(take(&mut stream.conn, &record));
        sizes.push(record.len());
    }
    sizes
}

/// The records in which a subscriber to all of these retained messages gets them.
fn subscribe(listener: &str, sizes: &[usize]) -> Vec<usize> {
    let (_site, mut stream, total_bytes) = start(listener, sizes);
    stream.write_all(&[packets::connect("device"), packets::subscribe("#")].concat()).unwrap();
    stream.flush().unwrap();
    record_sizes(&mut stream, CONNACK.len() + SUBACK.len() + total_bytes)
}

#[test]
fn small_packets_share_records_of_4_kib_at_most() {
    for count in [30, 400] {
        let records = subscribe(TLS, &vec![200; count]);
        assert!(records.iter().all(|size| *size <= 4096), "{records:?}");
        assert!(records.len() < count / 3, "{records:?}");
    }
}

#[test]
fn a_large_packet_fills_whole_records_and_takes_no_small_ones_along() {
    let records = subscribe(TLS, &[&[200; 30][..], &[3 << 14], &[200; 30]].concat());
    let long = Vec::from_iter(records.iter().filter(|size| **size > 4096));
    assert!(long.len() == 3 && long.iter().all(|size| **size > 1 << 14), "{records:?}");
}

#[test]
fn a_listeners_own_limit_holds_for_packets_of_any_size() {
    let records = subscribe(&format!("{TLS}max_tls_record_bytes = 512"), &[200, 200, 200, 20_000]);
    assert!(records.iter().all(|size| *size <= 512), "{records:?}");
}

#[test]
fn small_packets_keep_to_short_records_inside_websocket_frames() {
    let (_site, stream, total_bytes) = start(&TLS.replace("tls:", "wss:"), &[200; 100]);
    let (mut page, _) = tungstenite::client("wss://127.0.0.1/", stream).unwrap();
    page.send(packets::connect("page").into()).unwrap();
    assert_eq!(page.read().unwrap().into_data(), CONNACK);
    page.send(packets::subscribe("#").into()).unwrap();
    let records = record_sizes(page.get_mut(), total_bytes);
    assert!(records.iter().all(|size| *size <= 4096), "{records:?}");
}
