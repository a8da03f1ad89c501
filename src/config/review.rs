//! What an accepted string does, and which parts of it do nothing.

use vramsim_core::{Backend, Settings, ValueKind as Kind};

use super::Setting;
use super::keys::{self, COLLECTION, EXPANDABLE, FRACTION, MAX_SPLIT, RESERVE};
use crate::job::items_of;

/// No block is as large as this, in MiB.
const BEYOND_ANY_GPU: f64 = 300_000.0;

/// The settings that take effect, in order, and warnings about how their values were read.
pub(super) fn settings_of(conf: &str) -> (Vec<Setting>, Vec<String>) {
    let (mut settings, mut warnings) = (Vec::<Setting>::new(), Vec::new());
    for item in items_of(conf) {
        let found =
            item.split_once(':').and_then(|(name, value)| Some((keys::named(name)?, value)));
        let Some((key, typed)) = found else { continue };
        let value = match key.kind {
            Kind::Flag | Kind::Backend => typed,
            Kind::Divisions if typed.starts_with('[') => typed,
            _ if key.name == RESERVE && typed.ends_with(['G', 'g']) => typed,
            kind => number_in(typed, kind),
        };
        warnings.extend(misreading(key.name, key.kind, typed, value));
        if let Some(at) = settings.iter().position(|earlier| earlier.key == key.name) {
            let (name, earlier) = (key.name, settings.remove(at).value);
            warnings.push(format!("{name} is given twice; {value} replaces {earlier}."));
        }
        let effect = match value {
            "False" | "native" => "That is the default.".to_owned(),
            "0" | "1" if key.kind == Kind::Divisions => "That is the default.".to_owned(),
            _ => key.effect.replace("{}", value),
        };
        settings.push(Setting { key: key.name, value: value.to_owned(), effect });
    }
    (settings, warnings)
}

/// The part of a value that PyTorch reads.
fn number_in(typed: &str, kind: Kind) -> &str {
    let is_part = |it: char| {
        it.is_ascii_digit() || "+-".contains(it) || kind == Kind::Fraction && ".eE".contains(it)
    };
    &typed[..typed.find(|it| !is_part(it)).unwrap_or(typed.len())]
}

fn misreading(name: &str, kind: Kind, typed: &str, value: &str) -> Option<String> {
    let unit = if kind == Kind::Mebibytes { " MiB" } else { "" };
    if typed != value {
        let ignored = &typed[value.len()..];
        return Some(format!("PyTorch ignores \"{ignored}\" in {name}, and reads {value}{unit}."));
    }
    let number = value.parse::<f64>().ok()?;
    if name == MAX_SPLIT && !(0.0..BEYOND_ANY_GPU).contains(&number) {
        Some(format!("{name} is in MiB, and no block reaches {value}, so it does nothing."))
    } else {
        (name == FRACTION && number == 0.0).then(|| format!("{name} is 0, so every request fails."))
    }
}

/// Warnings about settings that have no effect because another is set, or is missing.
pub(super) fn conflicts(given: &[Setting], settings: &Settings) -> Vec<String> {
    let is_on = |name: &str| given.iter().any(|it| it.key == name && it.value != "False");
    if settings.backend() == Backend::CudaMallocAsync {
        let ignored = keys::of_pytorch().filter(|key| {
            key.backends.contains(&Backend::Native) && !key.backends.contains(&settings.backend())
        });
        let names = ignored.map(|key| key.name).filter(|name| is_on(name));
        return names
            .map(|it| format!("{it} does nothing under backend:cudaMallocAsync."))
            .collect();
    }
    let has_limit = settings.memory_fraction().is_some_and(|fraction| fraction < 1.0);
    let registers = is_on("pinned_use_cuda_host_register") || is_on("pinned_use_hip_host_register");
    let all = [
        (
            is_on(COLLECTION) && !has_limit,
            "garbage_collection_threshold does nothing without a memory fraction below 1. Call \
             torch.cuda.set_per_process_memory_fraction, or from PyTorch 2.10 add \
             per_process_memory_fraction.",
        ),
        (
            is_on(COLLECTION) && is_on(EXPANDABLE),
            "garbage_collection_threshold does nothing to expandable segments.",
        ),
        (
            is_on(MAX_SPLIT) && is_on(EXPANDABLE),
            "max_split_size_mb works against expandable_segments: it keeps large free stretches \
             from being reused. Try without it.",
        ),
        (
            is_on("max_non_split_rounding_mb") && !is_on(MAX_SPLIT),
            "max_non_split_rounding_mb does nothing without max_split_size_mb.",
        ),
        (
            (is_on(RESERVE) || is_on("expandable_segments_reserve_by_class")) && !is_on(EXPANDABLE),
            "expandable_segments_reserve does nothing without expandable_segments:True.",
        ),
        (
            is_on("pinned_num_register_threads") && !registers,
            "pinned_num_register_threads does nothing without pinned_use_cuda_host_register:True.",
        ),
    ];
    all.into_iter().filter(|&(holds, _)| holds).map(|(_, text)| text.to_owned()).collect()
}
