//! The `allocator_settings` dict.

use super::fields::Checked;
use super::{Key, Tables, Value};
use crate::RecordedSettings;

pub(super) fn settings(tables: &Tables, dict: Value) -> Checked<RecordedSettings> {
    let fields = tables.fields(dict)?;
    let flag = |key| fields.optional(key, Tables::flag);
    let text = |key| fields.optional(key, Tables::text);
    Ok(RecordedSettings {
        raw_conf: text(Key::Conf)?.or(text(Key::NewConf)?).unwrap_or_default().to_owned(),
        max_split_size_bytes: fields.optional(Key::MaxSplitSize, Tables::wrapping)?,
        garbage_collection_threshold: fields
            .optional(Key::GarbageCollectionThreshold, Tables::number)?,
        expandable_segments: flag(Key::ExpandableSegments)?,
        roundup_power2_divisions: fields.optional(Key::RoundupPower2Divisions, divisions)?,
        graph_capture_record_stream_reuse: flag(Key::GraphCaptureRecordStreamReuse)?,
        release_lock_on_cudamalloc: flag(Key::ReleaseLockOnCudamalloc)?,
        pinned_use_cuda_host_register: flag(Key::PinnedUseCudaHostRegister)?,
        pinned_num_register_threads: fields
            .optional(Key::PinnedNumRegisterThreads, Tables::unsigned)?,
    })
}

/// The keys are sizes in MiB, as text: "1", "2", "4", ... "32768".
fn divisions(tables: &Tables, dict: Value) -> Checked<[u64; 16]> {
    let mut slots = [0; 16];
    for (key, value) in tables.fields(dict)?.pairs() {
        let size_mib = match key {
            Value::Unsigned(size_mib) => Some(size_mib),
            _ => tables.text(key).ok().filter(|text| text.len() <= 5).and_then(|t| t.parse().ok()),
        };
        if let Some(size_mib) = size_mib.filter(|size_mib| size_mib.is_power_of_two())
            && let Some(slot) = slots.get_mut(size_mib.ilog2() as usize)
        {
            *slot = tables.unsigned(value).map_err(|error| error.within(&size_mib.to_string()))?;
        }
    }
    Ok(slots)
}
