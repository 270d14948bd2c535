//! Chooses a dictionary's phrases, as a greedy weighted cover.
//!
//! Every run of [`GRAM_BYTES`] bytes is worth the number of other texts that also contain it. The
//! texts are cut into pieces, and the piece worth most is taken, after which its runs are worth
//! nothing to any other piece.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

const GRAM_BYTES: usize = 8;
/// Long enough to hold a whole stock phrase, and short enough to leave out one-off prose.
const PIECE_BYTES: usize = 256;

type Gram = [u8; GRAM_BYTES];

/// At most `max_bytes` of phrases. The best come last, where deflate's distances are shortest.
pub(super) fn recurring_phrases(texts: &[&str], max_bytes: usize) -> String {
    let mut worth = shared_grams(texts);
    let score = |piece: &str, worth: &HashMap<Gram, u64>| -> u64 {
        distinct_grams(piece).iter().filter_map(|gram| worth.get(gram)).sum()
    };

    let pieces: Vec<&str> = texts.iter().flat_map(|text| pieces(text)).collect();
    let scores = pieces.iter().map(|piece| score(piece, &worth));
    let mut candidates: BinaryHeap<_> = scores.zip((0_usize..).map(Reverse)).collect();
    let (mut chosen, mut room) = (Vec::new(), max_bytes);
    while let Some((earlier_score @ 1.., Reverse(index))) = candidates.pop() {
        let piece = pieces[index];
        if piece.len() > room {
            break;
        }
        // Scores only fall, so a piece that has kept its score is still the best.
        let current_score = score(piece, &worth);
        if current_score < earlier_score {
            candidates.push((current_score, Reverse(index)));
            continue;
        }
        for gram in distinct_grams(piece) {
            worth.remove(&gram);
        }
        room -= piece.len();
        chosen.push(piece);
    }
    chosen.into_iter().rev().collect()
}

/// For each gram that is in several texts, the number of those texts less one.
fn shared_grams(texts: &[&str]) -> HashMap<Gram, u64> {
    let mut grams: Vec<Gram> = texts.iter().flat_map(|text| distinct_grams(text)).collect();
    grams.sort_unstable_by_key(|gram| u64::from_ne_bytes(*gram));
    let runs = grams.chunk_by(|a, b| a == b);
    runs.filter(|run| run.len() > 1).map(|run| (run[0], run.len() as u64 - 1)).collect()
}

fn distinct_grams(text: &str) -> Vec<Gram> {
    let mut grams: Vec<Gram> = text.as_bytes().array_windows().copied().collect();
    grams.sort_unstable_by_key(|gram| u64::from_ne_bytes(*gram));
    grams.dedup();
    grams
}

/// Cuts at the last line end that keeps a piece within [`PIECE_BYTES`], if there is one.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let longest = text.floor_char_boundary(PIECE_BYTES);
        let line_end = text[..longest].rfind('\n').filter(|_| longest < text.len());
        let (piece, rest) = text.split_at(line_end.map_or(longest, |at| at + 1));
        text = rest;
        (!piece.is_empty()).then_some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_one_text_says_is_left_out() {
        let texts = ["Gale warning in force.", "A private remark.", "Gale warning in force."];
        assert_eq!(recurring_phrases(&texts, 1000), "Gale warning in force.");
    }

    #[test]
    fn the_most_shared_phrase_is_kept_when_room_is_short() {
        let (common, rare) = ("风力七到八级，阵风九级", "能见度不良，注意瞭望");
        let texts = [rare, common, rare, common, common];
        assert_eq!(recurring_phrases(&texts, common.len()), common);
        assert_eq!(recurring_phrases(&texts, 1000), format!("{rare}{common}"));
    }

    #[test]
    fn pieces_cover_a_text_without_splitting_a_character() {
        let text = format!("{}\n{}", "海".repeat(50), "风".repeat(200));
        assert_eq!(pieces(&text).collect::<String>(), text);
        assert!(pieces(&text).all(|piece| piece.len() <= PIECE_BYTES));
    }
}
