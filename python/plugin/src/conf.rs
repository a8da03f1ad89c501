//! The settings that the allocator runs under inside PyTorch.

use vramsim_core::{Backend, Key, Settings, SettingsError, TorchVersion, Warning};

/// A settings string that names its back end, and what it means.
#[derive(Clone, Debug, PartialEq)]
pub struct Conf {
    pub(crate) text: String,
    pub(crate) settings: Settings,
}

impl Conf {
    /// Reads a user's string. The back end is `compact` unless it names another.
    pub fn parse(text: &str, version: TorchVersion) -> Result<Self, SettingsError> {
        // Files of environment variables pass quotes on as they are.
        let text: String = text.trim().trim_matches(['"', '\'']).split_whitespace().collect();
        // A back end's bare name can mean nothing else.
        let text = if Settings::parse(&format!("backend:{text}")).is_ok() && !text.contains(':') {
            format!("backend:{text}")
        } else {
            text
        };
        let own = Settings::parse(&text)?;
        let on_compact = format!("backend:{},{text}", Backend::Compact);
        let settings = Settings::parse(&on_compact)?.with_torch_version(version);
        let text = if own.backend() == settings.backend() { text } else { on_compact };
        Ok(Self { text: text.trim_end_matches(',').to_owned(), settings })
    }

    /// A warning for each key that `text` names and that does nothing under these settings, even if
    /// its value is the default.
    pub(crate) fn unused_keys(&self, text: &str) -> impl Iterator<Item = Warning> {
        let keys = text.split(',').filter_map(|item| Key::named(item.split(':').next()?));
        keys.filter_map(|key| key.unused_under(self.settings.backend()))
    }

    /// The string, with its back end spelled out.
    pub fn text(&self) -> &str {
        &self.text
    }
}
