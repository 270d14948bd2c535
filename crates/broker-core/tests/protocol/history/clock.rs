//! The times of messages under a wrong clock.

use super::*;

const YEAR: std::time::Duration = secs(365 * 86_400);

fn times(rig: &Rig) -> Vec<SystemTime> {
    run(rig, query("#", "earliest")).iter().map(|message| message.time.unwrap()).collect()
}

fn with_one_message() -> Rig {
    let rig = keeping(Rig::new());
    rig.publish(qos1("ship/a", "first"));
    rig.advance(secs(1));
    rig.stop();
    rig
}

#[test]
fn messages_from_a_start_in_1970_get_their_true_times_once_the_clock_is_set() {
    let rig = with_one_message();
    rig.crash_and_set_clock(|_| SystemTime::UNIX_EPOCH);
    rig.publish(qos1("ship/a", "second"));
    rig.advance(secs(3600));
    assert_eq!(times(&rig), [after_start(0), after_start(1000)]);

    rig.step_wall_clock(|_| after_start(0) + YEAR + secs(3600));
    rig.restart();
    assert_eq!(times(&rig), [after_start(0), after_start(0) + YEAR]);
    assert_eq!(texts(&run(&rig, query("#", "-2h"))), ["second"]);
}

#[test]
fn a_run_ten_years_ahead_expires_nothing_and_is_corrected_afterwards() {
    let rig = with_one_message();
    rig.reload(|settings| settings.history[0].keep = Some(secs(3600)));
    rig.crash_and_set_clock(|wall| wall + 10 * YEAR);
    rig.publish(qos1("ship/a", "second"));
    rig.advance(secs(1));
    rig.stop();
    rig.crash_and_set_clock(|wall| wall - 10 * YEAR);
    rig.publish(qos1("ship/a", "third"));
    assert_eq!(times(&rig), [0, 1000, 2000].map(after_start));
}

#[test]
fn a_clock_that_is_set_back_keeps_the_order_and_is_believed_once_it_has_settled() {
    let rig = keeping(Rig::new());
    rig.publish(qos1("ship/a", "first"));
    rig.advance(secs(7200));
    rig.step_wall_clock(|wall| wall - secs(3600));
    rig.publish(qos1("ship/a", "second"));
    assert_eq!(times(&rig), [0, 7_200_000].map(after_start));
    rig.advance(secs(600));
    rig.publish(qos1("ship/a", "third"));
    assert_eq!(times(&rig), [0, 3_600_000, 4_200_000].map(after_start));
}

#[test]
fn starts_at_a_firmwares_date_misdate_nothing_once_the_clock_is_set() {
    let rig = with_one_message();
    for payload in ["second", "third"] {
        rig.crash_and_set_clock(|_| after_start(0) - 4 * YEAR);
        rig.publish(qos1("ship/a", payload));
        rig.advance(secs(1000));
        rig.stop();
    }
    rig.crash_and_set_clock(|_| after_start(0) + secs(2301));
    assert_eq!(times(&rig), [0, 301_000, 1_301_000].map(after_start));
}
