//! Tells the keys that a transform's author wrote from those that a publisher chose.
//!
//! A column that is missing for the first kind is waited for. Waiting for the second kind would let
//! any device stop the dispatcher with one message, so there the row is at fault.

use std::collections::HashSet;
use std::iter::Peekable;
use std::str::Chars;

/// The keys that a jq program spells out: in `{a, "b": 1, $c}`, and in `.d = 1`. Those of
/// nested objects and of patterns are no columns, and do not count.
pub(super) fn spelled_out(program: &str) -> HashSet<String> {
    let tokens = tokenize(program);
    let (mut keys, mut brackets) = (HashSet::new(), Vec::new());
    for (index, token) in tokens.iter().enumerate() {
        let sign = |step: isize| match tokens.get(index.checked_add_signed(step)?) {
            Some(Token::Sign(sign)) => Some(*sign),
            _ => None,
        };
        let word = |back: usize| match tokens.get(index.checked_sub(back)?) {
            Some(Token::Word(word)) => Some(word.as_str()),
            _ => None,
        };
        match token {
            Token::Sign('{') if sign(-1) == Some('=') || word(1) == Some("as") => {
                brackets.push(Bracket::Inner)
            }
            Token::Sign('{') if brackets.iter().all(|open| *open == Bracket::Other) => {
                brackets.push(Bracket::Row)
            }
            Token::Sign('{') => brackets.push(Bracket::Inner),
            Token::Sign('[' | '(') => brackets.push(Bracket::Other),
            Token::Sign('}' | ']' | ')') => _ = brackets.pop(),
            Token::Sign(_) => {}
            Token::Word(name) => {
                let is_key =
                    brackets.last() == Some(&Bracket::Row) && matches!(sign(-1), Some('{' | ','));
                let is_assigned = [sign(-1), sign(1)] == [Some('.'), Some('=')]
                    && sign(2) != Some('=')
                    && sign(-2) != Some(']')
                    && matches!(word(2), None | Some("then" | "else"));
                if is_key || is_assigned {
                    keys.insert(name.clone());
                }
            }
        }
    }
    keys
}

#[derive(PartialEq)]
enum Bracket {
    /// An object that may be an output.
    Row,
    /// Any other object, or a pattern.
    Inner,
    Other,
}

enum Token {
    /// A name, or a string's contents.
    Word(String),
    Sign(char),
}

fn tokenize(program: &str) -> Vec<Token> {
    let is_letter = |character: &char| character.is_alphanumeric() || *character == '_';
    let (mut tokens, mut rest) = (Vec::new(), program.chars().peekable());
    while let Some(first) = rest.next() {
        match first {
            '#' => _ = rest.find(|character| *character == '\n'),
            '"' => tokens.push(Token::Word(string(&mut rest))),
            _ if first == '$' || first.is_whitespace() => {}
            _ if is_letter(&first) => {
                let others = std::iter::from_fn(|| rest.next_if(is_letter));
                tokens.push(Token::Word([first].into_iter().chain(others).collect()));
            }
            _ => tokens.push(Token::Sign(first)),
        }
    }
    tokens
}

/// Takes the rest of a string. Quotes within `\( )` do not end it.
fn string(rest: &mut Peekable<Chars<'_>>) -> String {
    let (mut text, mut depth) = (String::from('"'), 0);
    while let Some(character) = rest.next() {
        text.push(character);
        match character {
            '\\' => {
                let escaped = rest.next();
                depth += usize::from(escaped == Some('('));
                text.extend(escaped);
            }
            '(' if depth > 0 => depth += 1,
            ')' if depth > 0 => depth -= 1,
            '"' if depth == 0 => break,
            _ => {}
        }
    }
    serde_json::from_str(&text).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_program_makes_a_key_counts() {
        for (program, expected) in [
            (".payload", &[][..]),
            ("select(.a == 1) | .payload | del(.b, .c) # {d}", &[]),
            (r#".payload + {time, "a \"b": ["c", "d", e], $f}"#, &["a \"b", "f", "time"]),
            (r#"{a: "\(.x | split("{"))", b: (.c, .d), (.e): 1}"#, &["a", "b"]),
            (".payload + {meta: {source: .topic}} | .a.b = 1 | .c = {d: 1}", &["c", "meta"]),
            (". as {payload: $p} | $p", &[]),
            (".topic as $t | .payload | .ship = $t", &["ship"]),
        ] {
            let mut keys = Vec::from_iter(spelled_out(program));
            keys.sort();
            assert_eq!(keys, expected, "{program}");
        }
    }
}
