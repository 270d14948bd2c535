//! Dispatchers into a real PostgreSQL. The ignored tests need its server programs, and start their
//! own: `cargo test --test server -- --ignored postgres::`.

mod access;
mod database;
mod exactly_once;
mod proxy;
mod rows;

use std::net::SocketAddr;
use std::ops::Range;

use self::database::{Database, PASSWORD};
use crate::fleet::SHIPS;
use crate::process::Folder;

/// No constraint keeps a row from being written twice.
const READINGS: &str = "CREATE TABLE readings (id bigint GENERATED ALWAYS AS IDENTITY, n int)";
const NUMBERS: &str = "table = 'readings'\ntransform = '{n: .payload.n}'";

fn dispatcher(url: &str, keys: &str) -> String {
    format!("[[dispatcher]]\nname = 'fleet'\nurl = '{url}'\nfilters = ['ship/#']\n{keys}\n")
}

fn writing_to(address: SocketAddr, keys: &str) -> String {
    dispatcher(&format!("postgres://holdfast:{PASSWORD}@{address}/postgres?sslmode=disable"), keys)
}

impl Database {
    fn numbers(&self) -> Vec<u64> {
        let rows = self.query("SELECT n FROM readings ORDER BY id");
        rows.lines().map(|line| line.parse().unwrap()).collect()
    }

    #[track_caller]
    fn assert_has_once(&self, expected: Range<u64>) {
        let mut numbers = self.numbers();
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(expected));
    }

    #[track_caller]
    fn assert_rises_in_each_topic(&self) {
        let numbers = self.numbers();
        for ship in 0..SHIPS {
            let of_ship = numbers.iter().filter(|number| *number % SHIPS == ship);
            assert!(of_ship.is_sorted_by(|a, b| a < b), "a repeat or a swap in {numbers:?}");
        }
    }
}

#[test]
fn check_names_what_is_wrong_and_never_shows_the_password() {
    let check = |url: &str, keys: &str| {
        let ended =
            Folder::with("broker.toml", dispatcher(url, keys)).run("check --config broker.toml");
        assert!(!format!("{ended:?}").contains(PASSWORD), "{ended:?}");
        ended
    };
    let url = format!("postgres://holdfast:{PASSWORD}@127.0.0.1:1/fleet");
    let shown = check(&url, NUMBERS).succeeded().stdout;
    assert!(shown.contains("postgres://holdfast:<hidden>@127.0.0.1:1/fleet"), "{shown}");
    check(&url, "").failed_with(&["needs a table"]);
    check(&format!("{url}?sslmode=maybe"), NUMBERS).failed_with(&["sslmode is"]);
    check(&format!("{url}?sslmode=verify-ca"), NUMBERS).failed_with(&["needs a ca"]);
    check(&format!("{url}?sslmode=require&sslrootcert=system"), NUMBERS)
        .failed_with(&["verify-full"]);
    check(&format!("{url}?colour=red"), NUMBERS).failed_with(&["colour"]);
    check(&url, "table = 't'\npassword_file = 'p'").failed_with(&["both a password"]);
    check("http://127.0.0.1:1", "table = 't'").failed_with(&["table"]);
}
