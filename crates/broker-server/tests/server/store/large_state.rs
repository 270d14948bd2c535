//! A store that fills up with sessions, each of which every snapshot must write again.
//!
//! The driver panics if a commit finds no room, which is where a broker would be stuck.

use std::time::Duration;

use segment_store::Options;

use super::driver::Driver;
use super::wire::{self, PUBACK, answer, publish};
use crate::packets::connect;

const MAX_BYTES: u64 = 4 << 20;

fn device(number: usize) -> String {
    format!("{number:0100}")
}

fn wait(driver: &mut Driver) {
    (0..20).for_each(|_| driver.pass(Duration::from_secs(1)));
}

/// Returns whether the broker took it.
fn add_session(driver: &mut Driver, client_id: &str) -> bool {
    let id = driver.connect(&[]);
    let replies =
        driver.send(id, &[wire::resume(client_id), wire::subscribe(client_id, 1)].concat());
    driver.hang_up(id);
    driver.pass(Duration::from_millis(10));
    replies[0].1 == [0, 0]
}

#[test]
fn sessions_are_refused_while_a_snapshot_still_fits_and_the_full_store_drains() {
    let (dir, mut options) = (tempfile::tempdir().unwrap(), Options::default());
    options.max_bytes = Some(MAX_BYTES);
    let mut driver = Driver::open_with(dir.path(), options.clone());
    assert!(add_session(&mut driver, "absent"));
    let sender = driver.connect(&connect("sender"));
    driver.send(sender, &publish("absent", 1, 1, [0; 4000]).repeat(100));
    let count = (0..).take_while(|number| add_session(&mut driver, &device(*number))).count();
    assert!(count > 500, "only {count} sessions fitted");

    drop(driver);
    let mut driver = Driver::open_with(dir.path(), options);
    wait(&mut driver);
    let absent = driver.connect(&[]);
    let backlog = driver.send(absent, &wire::resume("absent")).split_off(1);
    assert_eq!(backlog.len(), 100);
    driver.send(absent, &answer(PUBACK, &backlog));
    wait(&mut driver);
    for number in 0..count * 2 / 3 {
        let id = driver.connect(&connect(&device(number)));
        driver.hang_up(id);
        driver.pass(Duration::from_millis(10));
    }
    wait(&mut driver);
    assert!(!driver.broker.is_full());
    assert!(add_session(&mut driver, "newcomer"));
}
