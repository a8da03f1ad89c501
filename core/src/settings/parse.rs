//! The grammar of `PYTORCH_CUDA_ALLOC_CONF`, quirks included.

use super::tokens::{leading_decimal, leading_integer, tokenize};
use super::{Backend, DIVISION_SLOTS, Settings, SettingsError, TorchVersion};

type Parsed<T> = Result<T, SettingsError>;

/// Which keys a string may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Every key of every PyTorch release, and vramsim's own.
    Vramsim,
    /// Only what the settings' PyTorch release knows.
    Torch,
}

struct Key {
    name: &'static str,
    /// The minor number of the first 2.x release with the key; `None` for vramsim's own.
    since: Option<u16>,
    expected: &'static str,
    read: fn(&mut Value<'_>, &mut Settings) -> Parsed<()>,
}

const BOOLEAN: &str = "True or False";
const AT_LEAST_LARGE_SEGMENT: &str = "a number of MiB, at least large_segment_size_mb \
                                      (20 by default; above it before PyTorch 2.10)";
const LARGE_SEGMENT_KEY: &str = "large_segment_size_mb";

/// A key that is checked and then ignored, since it does not affect device memory.
const fn ignored_flag(name: &'static str, since: u16) -> Key {
    Key { name, since: Some(since), expected: BOOLEAN, read: |value, _| value.boolean().map(drop) }
}

const KEYS: &[Key] = &[
    Key {
        name: "backend",
        since: Some(0),
        expected: "native or cudaMallocAsync (or, for vramsim's own allocator, compact)",
        read: |value, settings| {
            let is_ours = value.dialect == Dialect::Vramsim;
            let is_known = |backend: &Backend| is_ours || backend.is_in_pytorch();
            settings.backend = value.read(|name| Backend::from_name(name).filter(is_known))?;
            Ok(())
        },
    },
    Key {
        name: LARGE_SEGMENT_KEY,
        since: Some(11),
        expected: "a number of MiB above 10",
        read: |value, settings| {
            settings.large_segment_bytes = value.mebibytes(|bytes| bytes > 10 << 20)?;
            Ok(())
        },
    },
    Key {
        name: "max_split_size_mb",
        since: Some(0),
        expected: AT_LEAST_LARGE_SEGMENT,
        read: |value, settings| {
            let may_equal = settings.rules().max_split_may_equal_large_segment;
            let least_bytes = settings.large_segment_bytes + u64::from(!may_equal);
            settings.max_split_bytes = Some(value.mebibytes(|bytes| bytes >= least_bytes)?);
            Ok(())
        },
    },
    Key {
        name: "max_non_split_rounding_mb",
        since: Some(6),
        expected: AT_LEAST_LARGE_SEGMENT,
        read: |value, settings| {
            let may_equal = settings.rules().max_split_may_equal_large_segment;
            let least_bytes = settings.large_segment_bytes + u64::from(!may_equal);
            settings.max_rounding_bytes = Some(value.mebibytes(|bytes| bytes >= least_bytes)?);
            Ok(())
        },
    },
    Key {
        name: "garbage_collection_threshold",
        since: Some(0),
        expected: "a number above 0 and below 1",
        read: |value, settings| {
            settings.collection_threshold = Some(value.decimal(|x| x > 0.0 && x < 1.0)?);
            Ok(())
        },
    },
    Key {
        name: "roundup_power2_divisions",
        since: Some(0),
        expected: "a power of two, or a list of them such as [256:1,512:2,>:4]",
        read: |value, settings| {
            let skips_last_slot = settings.rules().larger_sizes_start_above_last_bound;
            value.divisions(&mut settings.divisions, skips_last_slot)
        },
    },
    Key {
        name: "expandable_segments",
        since: Some(1),
        expected: BOOLEAN,
        read: |value, settings| {
            settings.expandable_segments = value.boolean()?;
            Ok(())
        },
    },
    Key {
        name: "per_process_memory_fraction",
        since: Some(10),
        expected: "a number from 0 to 1",
        read: |value, settings| {
            settings.memory_fraction = Some(value.decimal(|x| (0.0..=1.0).contains(&x))?);
            Ok(())
        },
    },
    Key {
        name: "graph_capture_record_stream_reuse",
        since: Some(9),
        expected: BOOLEAN,
        read: |value, settings| {
            settings.reuse_during_capture = Some(value.boolean()?);
            Ok(())
        },
    },
    ignored_flag("release_lock_on_cudamalloc", 2),
    ignored_flag("release_lock_on_hipmalloc", 2),
    ignored_flag("pinned_use_cuda_host_register", 2),
    ignored_flag("pinned_use_hip_host_register", 2),
    ignored_flag("pinned_use_background_threads", 6),
    Key {
        name: "pinned_num_register_threads",
        since: Some(2),
        expected: "a power of two up to 128",
        read: |value, _| value.integer(|count| count.is_power_of_two() && count <= 128).map(drop),
    },
    Key {
        name: "pinned_reserve_segment_size_mb",
        since: Some(10),
        expected: "a number of MiB above 0",
        read: |value, _| value.integer(|size| size > 0).map(drop),
    },
    Key {
        name: "slack_fraction",
        since: None,
        expected: "a number from 0 to 10",
        read: |value, settings| {
            settings.slack = Some(value.decimal(|x| (0.0..=10.0).contains(&x))?);
            Ok(())
        },
    },
    Key {
        name: "page_size_mb",
        since: None,
        expected: "a power of two from 2 to 128",
        read: |value, settings| {
            let is_sound =
                |bytes: u64| bytes.is_power_of_two() && (2..=128).contains(&(bytes >> 20));
            settings.compact_page_bytes = Some(value.mebibytes(is_sound)?);
            Ok(())
        },
    },
    Key {
        name: "guard_blocks",
        since: None,
        expected: BOOLEAN,
        read: |value, settings| {
            settings.guards_blocks = value.boolean()?;
            Ok(())
        },
    },
    Key {
        name: "max_workspace_mb",
        since: None,
        expected: "a number of MiB",
        read: |value, settings| {
            settings.max_workspace_bytes = value.mebibytes(|_| true)?;
            Ok(())
        },
    },
    Key {
        name: "workspace_headroom_mb",
        since: None,
        expected: "a number of MiB",
        read: |value, settings| {
            settings.workspace_headroom_bytes = value.mebibytes(|_| true)?;
            Ok(())
        },
    },
];

/// Applies a string on top of `settings`, which is unspecified after an error.
pub(super) fn apply(settings: &mut Settings, text: &str, dialect: Dialect) -> Parsed<()> {
    let tokens = tokenize(text);
    // Other keys are checked against the large segment size, wherever in the string it stands.
    for position in (0..tokens.len()).filter(|&position| tokens[position] == LARGE_SEGMENT_KEY) {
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
    let key = KEYS.iter().find(|key| key.name == name);
    let key = key.ok_or_else(|| SettingsError::UnknownKey { key: name.clone() })?;
    let version = settings.torch_version;
    let is_known = key.since.is_some_and(|minor| version >= TorchVersion::new(2, minor));
    if dialect == Dialect::Torch && !is_known {
        return Err(SettingsError::NotInVersion { key: key.name, version });
    }
    let mut value = Value { key, dialect, tokens: &tokens[1..] };
    value.skip_separator()?;
    (key.read)(&mut value, settings)?;
    Ok(value.tokens)
}

/// The tokens that follow a key.
struct Value<'a> {
    key: &'static Key,
    dialect: Dialect,
    tokens: &'a [String],
}

impl Value<'_> {
    /// Takes one token, which `convert` must accept.
    fn read<T>(&mut self, convert: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
        let Key { name: key, expected, .. } = *self.key;
        let (token, rest) =
            self.tokens.split_first().ok_or(SettingsError::MissingValue { key, expected })?;
        self.tokens = rest;
        convert(token).ok_or_else(|| SettingsError::BadValue {
            key,
            value: token.clone(),
            expected,
        })
    }

    fn skip_separator(&mut self) -> Parsed<()> {
        self.read(|_| Some(()))
    }

    fn take_if(&mut self, wanted: &str) -> bool {
        let is_next = self.tokens.first().is_some_and(|token| token == wanted);
        self.tokens = &self.tokens[usize::from(is_next)..];
        is_next
    }

    fn boolean(&mut self) -> Parsed<bool> {
        self.read(|token| match token {
            "True" => Some(true),
            "False" => Some(false),
            _ => None,
        })
    }

    fn integer(&mut self, is_valid: impl FnOnce(u64) -> bool) -> Parsed<u64> {
        self.read(|token| leading_integer(token).filter(|&value| is_valid(value)))
    }

    fn decimal(&mut self, is_valid: impl FnOnce(f64) -> bool) -> Parsed<f64> {
        self.read(|token| leading_decimal(token).filter(|&value| is_valid(value)))
    }

    /// Reads MiB as bytes, clamped to what 64 bits can hold.
    fn mebibytes(&mut self, is_valid: impl FnOnce(u64) -> bool) -> Parsed<u64> {
        let to_bytes = |mebibytes: u64| mebibytes.min(u64::MAX >> 20) << 20;
        self.integer(|mebibytes| is_valid(to_bytes(mebibytes))).map(to_bytes)
    }

    fn divisions(&mut self, slots: &mut [u64; DIVISION_SLOTS], skips_last: bool) -> Parsed<()> {
        if !self.take_if("[") {
            slots.fill(self.integer(u64::is_power_of_two)?);
            return Ok(());
        }
        let mut last_slot = None;
        while !self.take_if("]") {
            let bound = if self.take_if(">") { None } else { Some(self.division_slot()?) };
            self.skip_separator()?;
            let divisions = self.integer(|count| count == 0 || count.is_power_of_two())?;
            match (bound, last_slot) {
                (None, _) => {
                    slots[last_slot.unwrap_or(0) + usize::from(skips_last)..].fill(divisions)
                }
                (Some(slot), None) => slots[..=slot].fill(divisions),
                (Some(slot), Some(_)) => slots[slot] = divisions,
            }
            last_slot = bound.or(last_slot);
            if self.take_if("]") {
                break;
            }
            self.skip_separator()?;
        }
        Ok(())
    }

    fn division_slot(&mut self) -> Parsed<usize> {
        let bound_mebibytes = self.integer(u64::is_power_of_two)?;
        Ok((bound_mebibytes.ilog2() as usize).min(DIVISION_SLOTS - 1))
    }
}
