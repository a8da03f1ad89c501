//! The grammar of `PYTORCH_CUDA_ALLOC_CONF`, quirks included.

use super::keys::{Key, LARGE_SEGMENT};
use super::tokens::tokenize;
use super::value::Value;
use super::{Settings, SettingsError};

type Parsed<T> = Result<T, SettingsError>;

/// Which keys a string may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Every key of every PyTorch release, and vramsim's own.
    Vramsim,
    /// Only what the settings' PyTorch release knows.
    Torch,
}

/// Applies a string on top of `settings`, which is unspecified after an error.
pub(super) fn apply(settings: &mut Settings, text: &str, dialect: Dialect) -> Parsed<()> {
    let tokens = tokenize(text);
    // Other keys are checked against the large segment size, wherever in the string it stands.
    for position in (0..tokens.len()).filter(|&position| tokens[position] == LARGE_SEGMENT) {
        apply_item(settings, &tokens[position..], dialect)?;
    }
    let large_segment_bytes = settings.large_segment_bytes;
    let mut rest = tokens.as_slice();
    while !rest.is_empty() {
        // Like PyTorch, skip one token as the comma without looking at it.
        rest = apply_item(settings, rest, dialect)?.get(1..).unwrap_or_default();
        settings.large_segment_bytes = large_segment_bytes;
    }
    Ok(())
}

/// Applies the `key:value` that starts `tokens`, and returns what follows it.
fn apply_item<'a>(
    settings: &mut Settings,
    tokens: &'a [String],
    dialect: Dialect,
) -> Parsed<&'a [String]> {
    let name = &tokens[0];
    let key = Key::named(name).ok_or_else(|| SettingsError::UnknownKey { key: name.clone() })?;
    let version = settings.torch_version;
    let is_known = key.since.is_some_and(|since| version >= since);
    let is_for_pytorch = dialect == Dialect::Torch;
    if is_for_pytorch && !is_known {
        return Err(SettingsError::NotInVersion { key: key.name, version });
    }
    let mut value =
        Value { key: key.name, expected: key.accepts, is_for_pytorch, tokens: &tokens[1..] };
    value.skip_separator()?;
    (key.read)(&mut value, settings)?;
    Ok(value.tokens)
}
