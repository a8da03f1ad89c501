//! What PyTorch does with a settings string, and what was meant by one that it refuses.

pub(crate) mod errors;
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
    /// Whether the text is an error or a warning of PyTorch's about a string, and not a string.
    pub is_message: bool,
    /// The port of PyTorch, such as torch_npu, whose variable the line sets.
    pub port: Option<&'static str>,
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
                format!("{key} is a real setting, but is newer than PyTorch {version}")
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
    /// Judges a settings string, a whole line that sets one, or PyTorch's error about one.
    pub fn new(text: &str, version: TorchVersion, shell: Shell) -> Self {
        let Some(error) = errors::find(text) else { return Self::of_string(text, version, shell) };
        // The line that set the string may have been pasted too, and has more of it than the error.
        let mut lines = text.lines().map(|line| Self::of_string(line, version, shell));
        let whole =
            lines.find_map(|line| line.corrected.filter(|_| !line.valid && !error.is_harmless));
        let meant = whole.or(error.meant).filter(|conf| parse(conf, NEWEST_RELEASE).is_ok());
        let of_meant = Self::of_string(meant.as_deref().unwrap_or_default(), version, shell);
        let (warning, problem) = match error.is_harmless {
            true => (Some(format!("It does no harm: {}.", error.problem)), None),
            false => (None, Some(error.problem)),
        };
        Self {
            valid: error.is_harmless,
            command: meant.as_ref().map(|conf| shell.command(conf)),
            accepted_since: of_meant.accepted_since.filter(|_| meant.is_some()),
            corrected: meant,
            warnings: warning.into_iter().chain(of_meant.warnings).collect(),
            problem,
            is_message: true,
            ..of_meant
        }
    }

    fn of_string(text: &str, version: TorchVersion, shell: Shell) -> Self {
        let pasted = pasted::unwrap(text);
        let refusal = parse(pasted.value, version).err();
        let usable = match refusal {
            None if pasted.call.is_some() && pasted.problem.is_some() => None,
            None => Some(pasted.value.to_owned()),
            Some(_) => corrected(pasted.value, version),
        };
        let is_unread = pasted.variable == Some(NEW_VARIABLE) && version < TorchVersion::new(2, 10);
        let unread = is_unread.then(|| format!("before 2.10, the variable is {VARIABLE}"));
        let lost = pasted.problem.clone().or(unread);
        let is_read_at_import = lost.is_none() && pasted.call.is_none();
        let aborts =
            is_read_at_import && refusal.is_some() && aborts_at_import(pasted.value, version);
        let is_slip = usable.is_none() && parse(pasted.value, NEWEST_RELEASE).is_err();
        let later = corrected(pasted.value, NEWEST_RELEASE).filter(|_| is_slip);
        let conf = usable.as_deref().or(later.as_deref()).unwrap_or(pasted.value);
        let mut releases = RELEASES.map(|minor| TorchVersion::new(2, minor));
        let accepted = releases.find_map(|release| Some((release, parse(conf, release).ok()?)));
        let (settings, mut warnings) = review::settings_of(accepted.as_ref().map_or("", |_| conf));
        warnings
            .extend(accepted.iter().flat_map(|(_, parsed)| review::conflicts(&settings, parsed)));
        if pasted.call.is_some() && settings.iter().any(|it| it.key == keys::BACKEND) {
            warnings.push(format!("A call cannot change backend: set that in {VARIABLE}."));
        }
        if pasted.variable == Some(NEW_VARIABLE) && !is_unread {
            warnings
                .push(format!("{NEW_VARIABLE} is not read if {VARIABLE} is set, even to nothing."));
        }
        let refusal = refusal.map(|refusal| match &later {
            Some(later) => format!("{refusal}; you probably meant {later}"),
            None => refusal,
        });
        let problem = match (lost, pasted.port, refusal) {
            (Some(lost), Some(_), None) => Some(lost + "; its value is well formed"),
            (Some(lost), Some(_), Some(refusal)) => Some(format!(
                "{lost}. The port has keys of its own, but by PyTorch's rules: {refusal}"
            )),
            (lost, _, refusal) => lost.or(refusal),
        };
        Self {
            valid: problem.is_none(),
            command: usable.as_ref().map(|conf| pasted.command(conf, shell)),
            corrected: usable.filter(|conf| conf != text.trim()),
            warnings,
            problem,
            aborts_at_import: aborts,
            torch_version: version.to_string(),
            accepted_since: accepted.map(|(release, _)| release.to_string()),
            settings,
            is_message: false,
            port: pasted.port,
        }
    }
}
