//! An Ant-style pattern matches just what trying every split matches.

#![no_main]

use broker_core::dispatch::Pattern;
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &str| {
    let Some((pattern, topic)) = input.split_once(' ').filter(|_| input.len() < 200) else {
        return;
    };
    let [wanted, found] = [pattern, topic].map(|text| Vec::from_iter(text.split('.')));
    let [named_wanted, named_found] = [&wanted, &found]
        .map(|segments| Vec::from_iter(segments.iter().copied().filter(|text| !text.is_empty())));
    let expected = matches(&wanted, &found)
        || (named_found.len() < found.len() && matches(&named_wanted, &named_found));
    assert_eq!(Pattern::new(pattern).matches(topic), expected);
});

fn matches(pattern: &[&str], topic: &[&str]) -> bool {
    glob(pattern, topic, "**", |wanted, segment| {
        let [wanted, segment] = [wanted, segment].map(|text| Vec::from_iter(text.chars()));
        glob(&wanted, &segment, '*', |wanted, found| wanted == '?' || wanted == found)
    })
}

/// Keeps, for each prefix of `text`, whether the pattern so far can cover it.
fn glob<T: Copy + PartialEq>(
    pattern: &[T],
    text: &[T],
    star: T,
    one: impl Fn(T, T) -> bool,
) -> bool {
    let mut covered = Vec::from_iter((0..=text.len()).map(|end| end == 0));
    for &wanted in pattern {
        covered = Vec::from_iter((0..=text.len()).map(|end| {
            if wanted == star {
                covered[..=end].contains(&true)
            } else {
                end > 0 && covered[end - 1] && one(wanted, text[end - 1])
            }
        }));
    }
    covered[text.len()]
}
