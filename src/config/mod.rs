//! What PyTorch does with a settings string, and what was meant by one that it refuses.

mod keys;
mod pasted;
mod render;
mod repair;
mod review;

use pasted::{NEW_VARIABLE, VARIABLE};
use serde::Serialize;
use vramsim_core::{Backend, Key, Settings, SettingsError, TorchVersion, Warning};

use crate::job::{items_of, key_of};
use crate::shell::Shell;

/// The minor numbers of the 2.x releases whose parsers are known.
const RELEASES: std::ops::RangeInclusive<u16> = 1..=16;
pub(crate) const NEWEST_RELEASE: TorchVersion = TorchVersion::new(2, *RELEASES.end());
const COMPACT: &str = "backend:compact";

/// The answer of `vramsim config`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the release gets the string and accepts it.
    pub valid: bool,
    /// The string to use, if it is not what was typed and can be told.
    pub corrected: Option<String>,
    /// What will do nothing, or not what it seems to, in the string to use.
    pub warnings: Vec<String>,
    /// Why it is not valid.
    pub problem: Option<String>,
    /// Whether the process is aborted by `import torch`, with no Python exception.
    pub aborts_at_import: bool,
    /// The release that was asked about.
    pub torch_version: String,
    /// The oldest release, from 2.1 on, that accepts the string to use, or else the typed one.
    pub accepted_since: Option<String>,
    /// What the string to use does.
    pub settings: Vec<Setting>,
    /// The line that sets it.
    pub command: Option<String>,
}

/// One setting, as PyTorch reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Setting {
    /// Its name.
    pub key: &'static str,
    /// Its value, without what PyTorch ignores.
    pub value: String,
    /// What it does, in a sentence.
    pub effect: String,
}

/// The settings in a string or in a line that sets it, if that release accepts them or they choose
/// a back end of vramsim's own. The error says why not, and what was probably meant.
pub(crate) fn accept(text: &str, version: TorchVersion) -> Result<String, String> {
    let value = pasted::unwrap(text).value;
    let Err(problem) = parse(value, version) else { return Ok(value.to_owned()) };
    let items = items_of(value);
    let is_compact = items.iter().any(|item| item == COMPACT);
    let keys = items.iter().filter_map(|item| Key::named(key_of(item)));
    let mut warnings = keys.filter_map(|key| key.unused_under(Backend::Native));
    let needs_compact = warnings.any(|it| matches!(it, Warning::NeedsCompact { .. }));
    let meant = match Settings::parse(value) {
        Ok(settings) if !settings.backend().is_in_pytorch() => return Ok(value.to_owned()),
        // PyTorch's complaint would be about the back end, and not about the mistake.
        Err(error) if is_compact => return Err(error.to_string()),
        Ok(_) if needs_compact && items.iter().all(|item| key_of(item) != keys::BACKEND) => {
            Some(format!("{COMPACT},{value}"))
        }
        _ => corrected(value, version),
    };
    Err(meant.map_or(problem.clone(), |meant| format!("{problem}; did you mean {meant}?")))
}

fn parse(conf: &str, version: TorchVersion) -> Result<Settings, String> {
    match Settings::parse(conf).map(|settings| settings.backend()) {
        Ok(backend) if !backend.is_in_pytorch() => {
            Err(format!("backend:{backend} is vramsim's own, and PyTorch does not have it"))
        }
        _ => Settings::parse_as_torch(conf, version).map_err(|error| match error {
            SettingsError::NotInVersion { key, .. } if keys::named(key).is_none() => {
                format!("{key} is vramsim's own, and PyTorch does not have it")
            }
            SettingsError::NotInVersion { key, .. } => {
                format!("{key} is newer than PyTorch {version}")
            }
            other => other.to_string(),
        }),
    }
}

fn corrected(conf: &str, version: TorchVersion) -> Option<String> {
    repair::repaired(conf).filter(|repaired| parse(repaired, version).is_ok())
}

/// From 2.11 the string is scanned while the library loads, and a last key with no value is fatal.
fn aborts_at_import(conf: &str, version: TorchVersion) -> bool {
    let conf: String = conf.split_whitespace().collect();
    // A list counts as one value.
    let outside = conf.split('[').enumerate().map(|(index, part)| match index {
        0 => part,
        _ => part.find(']').map_or("", |end| &part[end..]),
    });
    let outside: String = outside.collect();
    let words = outside.split([',', ':']).filter(|word| !word.is_empty()).count();
    let tokens = words + outside.matches([',', ':']).count();
    version >= TorchVersion::new(2, 11) && matches!(tokens % 4, 1 | 2)
}

impl Report {
    /// Judges a settings string, or a whole line that sets one.
    pub fn new(text: &str, version: TorchVersion, shell: Shell) -> Self {
        let pasted = pasted::unwrap(text);
        let refusal = parse(pasted.value, version).err();
        let usable = match refusal {
            None => Some(pasted.value.to_owned()),
            Some(_) => corrected(pasted.value, version),
        };
        let is_unread = pasted.variable == Some(NEW_VARIABLE) && version < TorchVersion::new(2, 10);
        let unread = is_unread.then(|| format!("before 2.10, the variable is {VARIABLE}"));
        let lost = pasted.problem.or(unread);
        let aborts = lost.is_none() && refusal.is_some() && aborts_at_import(pasted.value, version);
        let (settings, mut warnings) = review::settings_of(usable.as_deref().unwrap_or_default());
        if let Some(parsed) = usable.as_ref().and_then(|conf| parse(conf, version).ok()) {
            warnings.extend(review::conflicts(&settings, &parsed));
        }
        if pasted.variable == Some(NEW_VARIABLE) && !is_unread {
            warnings
                .push(format!("{NEW_VARIABLE} is not read if {VARIABLE} is set, even to nothing."));
        }
        let mut releases = RELEASES.map(|minor| TorchVersion::new(2, minor));
        let conf = usable.as_deref().unwrap_or(pasted.value);
        let accepted_since = releases.find(|&release| parse(conf, release).is_ok());
        let problem = lost.or(refusal);
        Self {
            valid: problem.is_none(),
            command: usable.as_ref().map(|conf| shell.command(conf)),
            corrected: usable.filter(|conf| conf != text.trim()),
            warnings,
            problem,
            aborts_at_import: aborts,
            torch_version: version.to_string(),
            accepted_since: accepted_since.map(|release| release.to_string()),
            settings,
        }
    }
}
