use super::*;

/// Hashes of `PASSWORD`, made by `mosquitto_passwd` 2.0.11.
const SHA512: &str = "$6$BF0/Xt0igSURKjtN$pTF2pztvpmgCIX9yaBtAHeo4C/K3PCPBhzfiaSPzyG1TOquEakNkh3VXGL1V8flHGazbtvEuGG8Lb+Ty+kzm4Q==";
const PBKDF2: &str = "$7$101$0FwYV+IzQe5RT9If$WJNySsOXrlRM0Fd2HT6ytW2JrhhCnSMLxIq+R61O+LkSJvwifS89Dx3sqwpmYLS9B21cA9YWlcUxN1vzZAIm+g==";
const PASSWORD: &str = "pâss: word";
/// A hash of "password", from the tests of Argon2's reference implementation.
const ARGON2: &str =
    "$argon2id$v=19$m=256,t=2,p=1$c29tZXNhbHQ$nf65EOgLrQMR/uIPnA4rEsF5h7TKyQwu9U1bMCHGi/4";

fn file() -> String {
    format!("# The fleet.\nold:{SHA512}\nship 7:{PBKDF2}\n배:{ARGON2}\n")
}

fn parse(text: &str) -> Passwords {
    Passwords::parse(text.as_bytes()).unwrap()
}

fn accepts(passwords: &Passwords, user: &str, password: &str) -> bool {
    let password = password.as_bytes();
    passwords.attempt(user, password).is_some_and(|attempt| attempt.verify(password))
}

#[test]
fn each_kind_of_hash_accepts_its_password_alone_however_the_file_was_saved() {
    let saves: [fn(String) -> String; 5] = [
        |text| text,
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| text.replace('\n', "\r"),
        |text| text.replace('\n', " \u{a0}\n\n\t").replace(":$", " : $"),
        |text| text.trim().into(),
    ];
    for passwords in saves.map(|save| parse(&save(file()))) {
        for (user, password) in [("old", PASSWORD), ("ship 7", PASSWORD), ("배", "password")] {
            for (tried, is_right) in [("", false), (password, true), ("Password", false)] {
                assert_eq!(accepts(&passwords, user, tried), is_right, "{user} with {tried:?}");
            }
        }
    }
}

#[test]
fn a_hash_is_written_as_it_was_read() {
    for text in [SHA512, PBKDF2, ARGON2] {
        assert_eq!(text.parse::<Hash>().unwrap().to_string(), text);
    }
}

#[test]
fn an_unknown_user_costs_a_real_hash_and_never_passes() {
    let passwords = parse(&file());
    let mut borrowed = Vec::new();
    for user in (0..200).map(|number| format!("nobody-{number}")) {
        let attempts = [(); 2].map(|()| passwords.attempt(&user, b"").unwrap());
        assert!(Arc::ptr_eq(&attempts[0].entry, &attempts[1].entry));
        borrowed.push(attempts[0].entry.hash.clone());
    }
    assert!(passwords.entries.iter().all(|entry| borrowed.contains(&entry.hash)));

    let passwords = parse(&format!("ship:{PBKDF2}"));
    assert!(accepts(&passwords, "ship", PASSWORD) && !accepts(&passwords, "Ship", PASSWORD));
    assert!(!accepts(&parse(""), "ship", PASSWORD));
}

#[test]
fn a_verified_password_needs_no_hash_again_until_it_changes() {
    let is_cached = |passwords: &Passwords, user, password: &str| {
        passwords.attempt(user, password.as_bytes()).unwrap().is_cached()
    };
    let old = parse(&file());
    assert!(!is_cached(&old, "old", PASSWORD));
    assert!(accepts(&old, "old", PASSWORD) && accepts(&old, "ship 7", PASSWORD));
    assert!(is_cached(&old, "old", PASSWORD) && !is_cached(&old, "old", "wrong"));

    let mut new = parse(&file().replace(PBKDF2, ARGON2));
    new.inherit(&old);
    assert!(is_cached(&new, "old", PASSWORD) && !accepts(&new, "ship 7", PASSWORD));
}

#[test]
fn a_bad_line_is_named_and_not_quoted() {
    for (line, reason) in [
        ("hunter2".into(), "expected USER:HASH"),
        (format!(":{PBKDF2}"), "expected USER:HASH"),
        ("new:hunter2".into(), "not a $6$, $7$ or $argon2id$ hash"),
        ("new:".into(), "not a $6$"),
        (format!("new:$6$hunter2${}", "a".repeat(86)), "crypt(3)'s"),
        (format!("new:{}", &PBKDF2[..PBKDF2.len() - 4]), "damaged or cut short"),
        (format!("new:{}", ARGON2.rsplit_once('$').unwrap().0), "damaged or cut short"),
        (format!("new:{}", PBKDF2.replace("$101$", "$0$")), "from 1 to 1000000"),
        (format!("new:{}", PBKDF2.replace("$101$", "$1000001$")), "from 1 to 1000000"),
        (format!("new:{}", ARGON2.replace("m=256", "m=262145")), "m=262144 and t=16 at most"),
        (format!("new:{}", ARGON2.replace("t=2", "t=17")), "at most"),
        (format!("old:{PBKDF2}"), "\"old\" has an earlier line"),
        ("n\0e\0w\0".into(), "save the file as UTF-8"),
    ] {
        let fault = Passwords::parse((file() + &line).as_bytes()).err().expect(&line);
        assert!(fault.number == 5 && fault.reason.contains(reason), "{line}: {fault:?}");
        assert!(!fault.reason.contains("hunter2"));
    }
}

#[test]
fn an_edit_changes_one_user_and_keeps_every_other_byte() {
    let hash = SHA512.parse().unwrap();
    let edited = |text: &[u8], user, hash| edit(text, user, hash);
    let text = b"# caf\xE9\r\n#b:0\na:1\r\n b :2\nbb:3";
    let with_b = [b"# caf\xE9\r\n#b:0\na:1\r\nb:", SHA512.as_bytes(), b"\nbb:3\n"].concat();
    assert_eq!(edited(text, "b", Some(&hash)), (with_b, true));
    assert_eq!(edited(text, "b", None), (b"# caf\xE9\r\n#b:0\na:1\r\nbb:3\n".into(), true));
    assert_eq!(edited(b"a:1", "c", Some(&hash)), (format!("a:1\nc:{SHA512}\n").into(), false));
}

#[test]
fn a_utf_16_file_is_read_and_an_edit_turns_it_into_utf_8() {
    let text = format!("\u{feff}{}", file());
    let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    assert!(accepts(&Passwords::parse(&wide).unwrap(), "배", "password"));
    let without_old = file().replace(&format!("old:{SHA512}\n"), "");
    assert_eq!(edit(&wide, "old", None), (without_old.into(), true));
}
