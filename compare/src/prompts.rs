//! The text of a prompt, from the ids of its blocks.

use fastrand::Rng;

/// Common tokenizers make one token of each of these, with the space before it.
const WORDS: [&str; 64] = [
    "the", "and", "for", "are", "but", "not", "you", "all", "any", "can", "had", "her", "was", "one", "our",
    "out", "day", "get", "has", "him", "his", "how", "man", "new", "now", "old", "see", "two", "way", "who",
    "boy", "did", "its", "let", "put", "say", "she", "too", "use", "air", "big", "car", "cut", "end", "eye",
    "far", "few", "got", "job", "key", "law", "lot", "low", "may", "off", "own", "pay", "red", "run", "sea",
    "set", "six", "top", "try",
];

#[derive(Clone)]
pub struct Prompt {
    pub block_ids: Vec<u64>,
    pub block_words: usize,
    /// The last block is cut to make this many in all.
    pub words: usize,
}

impl Prompt {
    /// Under one salt, prompts share text as they share blocks. Under two, they share none, so that no trial gains from
    /// what another has left in a cache.
    pub fn text(&self, salt: u64) -> String {
        let words_of = |id: &u64| {
            let mut rng = Rng::with_seed(Rng::with_seed(salt).u64(..) ^ Rng::with_seed(*id).u64(..));
            (0..self.block_words).map(move |_| WORDS[rng.usize(..WORDS.len())])
        };
        Vec::from_iter(self.block_ids.iter().flat_map(words_of).take(self.words)).join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_share_the_blocks_that_their_ids_do_and_only_under_one_salt() {
        let text = |ids: &[u64], salt| Prompt { block_ids: ids.into(), block_words: 8, words: 20 }.text(salt);
        let shared_words =
            |a: String, b: String| a.split(' ').zip(b.split(' ')).take_while(|(a, b)| a == b).count();
        assert_eq!(text(&[1, 2, 3], 7).split(' ').count(), 20);
        assert_eq!(shared_words(text(&[1, 2, 3], 7), text(&[1, 2, 4], 7)), 16);
        assert_eq!(shared_words(text(&[1, 2, 3], 7), text(&[1, 2, 3], 8)), 0);
    }
}
