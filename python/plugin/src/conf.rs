//! The settings that the allocator runs under inside PyTorch.

use vramsim_core::{Backend, Settings, SettingsError, TorchVersion};

const NATIVE_KEYS: [&str; 5] = [
    "expandable_segments:False",
    "garbage_collection_threshold",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
];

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

    /// A sentence for each setting that is accepted and has no effect under PyTorch.
    pub(crate) fn idle_keys(&self) -> impl Iterator<Item = String> {
        let is_compact = self.settings.backend() == Backend::Compact;
        self.text.split(',').filter_map(move |item| {
            if item.starts_with("pinned_") {
                return Some(format!(
                    "{item} does nothing here; put it in PYTORCH_CUDA_ALLOC_CONF"
                ));
            }
            let needs_native = is_compact && NATIVE_KEYS.iter().any(|key| item.starts_with(key));
            needs_native.then(|| format!("{item} does nothing without backend:native"))
        })
    }

    /// The string, with its back end spelled out.
    pub fn text(&self) -> &str {
        &self.text
    }
}
