//! The text of `torch.OutOfMemoryError`.

use vramsim_core::{Bytes, OutOfMemory, Refusal};

/// It opens as PyTorch's does, since libraries that retry with a smaller batch look for those words.
pub(crate) fn out_of_memory(oom: &OutOfMemory, conf: &str) -> String {
    let size = match oom.refusal {
        Refusal::AbsurdSize => "more than 1EB memory".to_owned(),
        _ => Bytes(oom.segment_bytes).to_string(),
    };
    let mut text = format!("CUDA out of memory. Tried to allocate {size}. ");
    if let Some(memory) = oom.memory {
        let (total, free) = (Bytes(memory.total_bytes), Bytes(memory.free_bytes));
        text += &format!(
            "GPU {} has a total capacity of {total} of which {free} is free. ",
            oom.device
        );
        if let Some(limit_bytes) = oom.limit_bytes {
            text += &format!("{} allowed; ", Bytes(limit_bytes));
        }
        let parts = &oom.breakdown;
        text += &format!(
            "Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but \
             unallocated. ",
            Bytes(parts.allocated_bytes),
            Bytes(parts.reserved_bytes() - parts.allocated_bytes),
        );
    }
    text + &format!("vramsim ({conf}): {oom}")
}
