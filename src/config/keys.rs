//! Finding the key of PyTorch's that a word was meant for.

use vramsim_core::Key;

pub(super) const BACKEND: &str = "backend";
pub(super) const EXPANDABLE: &str = "expandable_segments";
pub(super) const MAX_SPLIT: &str = "max_split_size_mb";
pub(super) const COLLECTION: &str = "garbage_collection_threshold";
pub(super) const RESERVE: &str = "expandable_segments_reserve";
pub(super) const FRACTION: &str = "per_process_memory_fraction";

pub(super) fn of_pytorch() -> impl Iterator<Item = &'static Key> {
    Key::ALL.iter().filter(|key| key.since.is_some())
}

pub(super) fn named(name: &str) -> Option<&'static Key> {
    of_pytorch().find(|key| key.name == name)
}

/// A name without its case and punctuation.
pub(super) fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|it| it.to_ascii_lowercase()).collect()
}

/// The name that a word is a misspelling of, if it is nearer to one than to all others.
pub(super) fn nearest<'a>(word: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = letters(word);
    let distance = |name: &'a str| {
        let name_letters = letters(name);
        let most = (name_letters.len() / 4).max(2);
        let is_alike = word.len().abs_diff(name_letters.len()) <= most;
        let distance = is_alike.then(|| strsim::osa_distance(&word, &name_letters))?;
        (distance <= most).then_some((distance, name))
    };
    let mut near: Vec<_> = names.filter_map(distance).collect();
    near.sort_unstable();
    near.first().filter(|first| near.get(1).is_none_or(|next| next.0 > first.0)).map(|it| it.1)
}

/// The key that a word was meant for.
pub(super) fn meant(word: &str) -> Option<&'static Key> {
    named(match letters(word).as_str() {
        "expandable" => EXPANDABLE,
        "maxsplit" | "maxsplitmb" => MAX_SPLIT,
        "gcthreshold" | "garbagecollection" => COLLECTION,
        "memoryfraction" => FRACTION,
        _ => nearest(word, of_pytorch().map(|key| key.name))?,
    })
}
