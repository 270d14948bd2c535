//! The `passwd` command.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::thread;

use super::*;

fn users(folder: &Folder) -> Vec<String> {
    let text = fs::read_to_string(folder.path("passwords")).unwrap();
    text.lines().map(|line| line.split(':').next().unwrap().into()).collect()
}

#[test]
fn a_new_file_is_private_and_an_old_one_keeps_its_mode_and_its_link() {
    let folder = with_users(&["alice"]);
    let mode = || fs::metadata(folder.path("passwords")).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(), 0o600);

    fs::set_permissions(folder.path("passwords"), Permissions::from_mode(0o644)).unwrap();
    symlink("passwords", folder.path("link")).unwrap();
    assert!(passwd(&folder, "link bob", "x").succeeded().stderr.contains("anybody can read link"));
    assert_eq!((mode(), users(&folder)), (0o644, vec!["alice".into(), "bob".into()]));
    assert_eq!(folder.path("").read_dir().unwrap().count(), 2);
}

#[test]
fn the_password_is_the_first_line_with_its_spaces() {
    let folder = Folder::new();
    passwd(&folder, "passwords alice", " two words \r\nmore\n").succeeded();
    let site = Site::start(folder, &[PASSWORDS, TCP]);
    Login::clean(Version::V5, "ship").as_user("alice", " two words ").open(site.address);
}

#[test]
fn a_password_may_be_piped_as_utf_16_or_as_bytes_that_are_no_text() {
    let folder = Folder::new();
    // In UTF-16 the first letter has the byte of a line feed.
    let wide = "\u{feff}上海\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    passwd(&folder, "passwords alice", Vec::from_iter(wide)).succeeded();
    passwd(&folder, "passwords bob", b"caf\xe9\n").succeeded();
    let site = Site::start(folder, &[PASSWORDS, TCP]);
    Login::clean(Version::V5, "ship").as_user("alice", "上海").open(site.address);

    let mut bob = std::net::TcpStream::connect(site.address).unwrap();
    bob.write_all(b"\x10\x17\0\x04MQTT\x04\xc2\0\0\0\0\0\x03bob\0\x04caf\xe9").unwrap();
    let mut connack = [0; 4];
    std::io::Read::read_exact(&mut bob, &mut connack).unwrap();
    assert_eq!(connack, *b"\x20\x02\0\0");
}

#[test]
fn commands_that_run_at_once_lose_no_user() {
    let folder = &Folder::new();
    thread::scope(|scope| {
        for number in 0..8 {
            scope.spawn(move || passwd(folder, &format!("passwords u{number}"), "x").succeeded());
        }
    });
    assert_eq!(users(folder).len(), 8);
}

#[test]
fn a_mistake_changes_nothing() {
    let folder = with_users(&["alice"]);
    folder.write("broker.toml", TCP);
    for (arguments, input, cause) in [
        ("passwords bob", "\n", "the password is empty"),
        ("passwords bob", "x\0y\0", "the password has a null byte"),
        ("passwords a:b", "x", "it has a colon"),
        ("passwords #bob", "x", "as a comment does"),
        ("passwords bob --delete", "", "passwords has no user \"bob\""),
        ("absent bob --delete", "", "cannot change absent: No such file"),
        ("broker.toml bob", "x", "broker.toml:1: expected USER:HASH"),
    ] {
        passwd(&folder, arguments, input).failed_with(&[cause]);
    }
    assert_eq!(users(&folder), ["alice"]);
    assert_eq!(fs::read_to_string(folder.path("broker.toml")).unwrap(), TCP);
}
