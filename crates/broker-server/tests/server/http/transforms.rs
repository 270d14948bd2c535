//! What a jq program may compute, and what it may not do.

use broker_connectors::dispatcher::Transform;

use crate::process::Folder;

fn run(program: &str, input: &str) -> Result<String, String> {
    Ok(Transform::new(program)?.apply_to_json(input)?.join(" "))
}

#[track_caller]
fn assert_fails(program: &str, input: &str, cause: &str) {
    let error = run(program, input).expect_err(program);
    assert!(error.contains(cause) && error.len() < 1500, "{program}: {error:.1500}");
}

#[test]
fn programs_compute_as_in_jq_and_untouched_numbers_keep_their_digits() {
    let input = r#"{"t":"ship/a b/é","n":[3,1,2],"x":10.50,"big":123456789012345678901234567890}"#;
    for (program, expected) in [
        ("{x, big}", r#"{"x":10.50,"big":123456789012345678901234567890}"#),
        (".x * 2, .big + 1, 007, nan, 1e3", "21.0 123456789012345678901234567891 7 null 1e3"),
        ("select(.x > 11)", ""),
        (r#".t | split("/")[1], length, .[-1:], indices("/")"#, r#""a b" 10 "é" [4,8]"#),
        (r#""", "ab" | split("")"#, r#"[] ["a","b"]"#),
        (
            ".n | sort, add, map(. + 1), index(2), has(3), contains([1])",
            "[1,2,3] 6 [4,2,3] 2 false true",
        ),
        (".n[1:] = [9] | .n[0] += 1 | del(.t, .x, .big) | .m = true", r#"{"n":[4,9],"m":true}"#),
        (r#"{a: 1} | with_entries(.key += "b") | [paths], tojson"#, r#"[["ab"]] "{\"ab\":1}""#),
        (
            r#".t | test("^SHIP"; "i"), gsub("[/ ]"; "_"), capture("/(?<s>.)").s"#,
            r#"true "ship_a_b_é" "a""#,
        ),
        (
            r#".t | match("é").offset, [scan("[ab]")], [splits(" ")]"#,
            r#"9 ["a","b"] ["ship/a","b/é"]"#,
        ),
        (r#""1.50" | tonumber, @base64, type"#, r#"1.50 "MS41MA==" "string""#),
        (r#"0 | todate, strftime("%Y")"#, r#""1970-01-01T00:00:00Z" "1970""#),
        (
            r#"try (.n[] |= error("no")) catch ., (try (.x | .a) catch "caught")"#,
            r#""no" "caught""#,
        ),
        (r#"[1, "a\"b", null, false, ""] | @csv"#, r#""1,\"a\"\"b\",,false,\"\"""#),
        ("{} | .a.b = 1", r#"{"a":{"b":1}}"#),
        ("def twice(f): f | f; 1 | twice(. * 3)", "9"),
        ("reduce range(2000) as $n ({}; .[$n % 500 | tostring] = $n) | length", "500"),
    ] {
        assert_eq!(run(program, input).as_deref(), Ok(expected), "{program}");
    }
}

#[test]
fn a_fault_in_a_program_is_placed_by_line_and_column() {
    for (program, fault) in [
        (".a |\n  selct(.b)", "line 2, column 3 of the program: there is no filter selct/1"),
        ("\"é\" | $x", "line 1, column 7 of the program: there is no variable $x"),
        (".a | | .b", "line 1, column 6 of the program: expected term"),
        ("{a: 1", "line 1, column 6 of the program: expected closing brace, and found the end"),
        ("", "line 1, column 1"),
    ] {
        assert_fails(program, "1", fault);
    }
    assert_fails(&"(".repeat(16_000), "1", "expected closing");
}

#[test]
fn a_program_reaches_no_file_variable_or_log() {
    for program in ["env", "$ENV", "input", "input_filename", "debug", "halt", "localtime"] {
        assert_fails(program, "1", "there is no");
    }
    assert_fails(r#"include "a"; ."#, "1", "can import nothing");
    assert_fails(r#"import "a" as $a; $a"#, "1", "can import nothing");
    assert_fails(r#""UTC" | jaq_strptime("%:Q")"#, "1", "may not have %Q");
}

#[test]
fn a_program_that_would_never_end_is_stopped_and_cannot_catch_that() {
    for program in ["try (def f: f; f) catch 1", "last(range(infinite))"] {
        assert_fails(program, "1", "more than 1 s");
    }
    assert_fails("def f: 1 + f; try f catch 1", "1", "recurses too deeply");
    assert_fails("repeat(1)", "1", "more than 10000 outputs");
    assert_fails(r#"repeat("x" * 100000)"#, "1", "outputs take more than");
    assert_fails("last(recurse([.]))", "1", "nests a value too deeply");
}

#[test]
fn a_program_cannot_take_much_memory() {
    for program in [
        r#""x" * 1000000000000"#,
        r#""x" | last(recurse(. + .))"#,
        "last(recurse([., .])) | tojson",
        "3 | last(recurse(. * .))",
        r#"[repeat("x" * 1000000)]"#,
        r#"def f: ("x" * 1000000) as $kept | f, $kept; f"#,
    ] {
        assert_fails(program, "1", "too much memory");
    }
    // Each builds one of jaq's own lists. Which limit comes first depends on the machine.
    for program in ["def f(g): f(g | .); f(.)", "last(path(null | recurse(.a)))", "def f: f, 1; f"]
    {
        assert_fails(program, "null", "the transform failed");
    }
}

#[test]
fn a_hostile_payload_fails_only_its_own_run() {
    let text = |text: String| serde_json::to_string(&text).unwrap();
    assert_fails(".", &"[".repeat(1_000_000), "nested more than");
    assert_fails("fromjson", &text("[".repeat(1_000_000)), "nested more than");
    assert_fails("fromjson", &text(format!("#\"\n{}", "[".repeat(1_000_000))), "not JSON");
    assert_fails(".", &"9".repeat(1_000_000), "digits");
    assert_fails(".", &format!("[{}0]", "{},".repeat(1_000_000)), "too much memory");
    assert_fails(r#"[scan(".*[^A]|A")]"#, &text("A".repeat(50_000)), "more than 1 s");
    assert_fails(r#"test("(a{100}){100}")"#, &text("a".repeat(1_000_000)), "regular expression");
    assert_fails(".a.b", &text("x".repeat(1_000_000)), "cannot index");
}

#[test]
fn no_text_breaks_out_of_the_line_protocol() {
    let point = r#"{"measurement":"a b,c","tags":{"k=":"x y,\nz\\=","none":null,"empty":""},
        "fields":{"n":1.50,"s":"say \"hi\"\\","b":true},"time":"2026-01-01T00:00:00.001Z"}"#;
    let line: String = serde_json::from_str(&run("line_protocol", point).unwrap()).unwrap();
    let expected =
        r#"a\ b\,c,k\==x\ y\,\nz\\\= n=1.50,s="say \"hi\"\\",b=true 1767225600001000000"#;
    assert_eq!(line, expected);
    assert_eq!(run(r#"@lp "m,t=\(.) v=1""#, r#""a b""#).unwrap(), r#""m,t=a\\ b v=1""#);
    assert_fails("@lp", r#""ends\\""#, "end in a backslash");
    assert_fails(".fields = {a: null} | line_protocol", point, "no fields");
    assert_fails(".time = 1.5 | line_protocol", point, "whole nanoseconds");
}

#[test]
fn the_manuals_transforms_take_what_a_bridge_delivers() {
    let manual = include_str!("../../../../../docs/dispatchers.md");
    let programs = Vec::from_iter(
        manual
            .split("\ntransform = ")
            .skip(1)
            .map(|rest| rest.trim_start_matches('\'').split('\'').next().unwrap()),
    );
    let [chat, http, postgres, influx, local] = programs[..] else { panic!("{programs:?}") };
    let output = |program: &str, topic: &str, payload: &str| {
        run(
            program,
            &format!(r#"{{"time":"1970-01-01T00:00:09Z","topic":"{topic}","payload":{payload}}}"#),
        )
    };
    let alarm = output(chat, "fleet/7/ship/alarm/fire", r#""engine room""#);
    assert_eq!(alarm.unwrap(), r#"{"text":"ship 7, fire: engine room"}"#);
    let (topic, timed) = ("fleet/7/ship/engine/1", r#"{"rpm":720,"time":"1970-01-01T00:00:01Z"}"#);
    for (payload, second) in [(timed, 1), (r#"{"rpm":720}"#, 9)] {
        let row = format!(
            r#"{{"time":"1970-01-01T00:00:0{second}Z","ship":"7","engine":"1","rpm":720}}"#
        );
        assert_eq!(output(http, topic, payload).unwrap(), row);
        assert_eq!(output(postgres, topic, payload).unwrap(), row);
        let point = format!(r#""engine,ship=7,engine=1 rpm=720 {second}000000000""#);
        assert_eq!(output(influx, topic, payload).unwrap(), point);
    }
    assert!(output(influx, topic, r#"{"rpm":"x"}"#).is_err());
    assert!(output(local, "engine/1", r#"{"rpm":950}"#).unwrap().contains("ship/engine/1"));
}

#[test]
fn check_compiles_a_transform_and_the_command_tries_one_on_a_sample() {
    let folder = Folder::with("broker.toml", super::orders("http://a", "transform = '.a | nope'"));
    let fault = [":5: dispatcher.transform", "line 1, column 6", "no filter nope/0"];
    folder.run("check --config broker.toml").failed_with(&fault);

    let tried =
        folder.run("transform .topic,.payload[] --topic a/b --payload [1.50,2]").succeeded();
    assert_eq!(tried.stdout, "\"a/b\"\n1.50\n2\n");
    let silent = folder.run("transform empty --payload 1");
    assert!(silent.status.success() && silent.stdout.is_empty());
    assert!(silent.stderr.contains("no output"), "{}", silent.stderr);
    let failed = folder.run("transform .payload.a --payload text");
    assert!(!failed.status.success() && failed.stderr.contains(r#"cannot index "text" with "a""#));
}
