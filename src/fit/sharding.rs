//! The blocks with which a job gathers sharded weights and reduces their gradients. They come and go
//! within a step, as activations do, but their sizes are the model's.

use std::collections::HashMap;

use vramsim_core::Tag;
use vramsim_replay::Step;
use vramsim_traces::Frame;

use super::requests::Request;
use crate::job::Run;
use crate::sites::{Labels, is_python};

const FOLDERS: [&str; 4] = [
    "/fsdp/",
    "deepspeed/runtime/zero/",
    "fairscale/nn/data_parallel/",
    "torch/nn/parallel/distributed",
];
/// The functions in those that handle a layer's inputs and outputs.
const FOR_ACTIVATIONS: [&str; 5] = ["cast_f", "cast_out", "input_cast", "forward", "to_kwargs"];
/// FSDP's `record_function` scopes, for a recording without stacks.
const LABELS: [&str; 5] = [
    "FSDP::all_gather",
    "FSDP::post_backward_reduce",
    "FullyShardedDataParallel._pre_forward",
    "FullyShardedDataParallel._pre_backward",
    "FullyShardedDataParallel._post_backward",
];

fn handles_weights(frame: Frame<'_>) -> bool {
    let path = frame.filename.replace('\\', "/");
    FOLDERS.iter().any(|folder| path.contains(folder))
        && !FOR_ACTIVATIONS.iter().any(|name| frame.name.contains(name))
}

/// Whether each request is for such a block.
pub(super) fn buffers(run: &Run<'_>, requests: &[Request]) -> Vec<bool> {
    let (history, labels) =
        (run.snapshot.history(run.device), Labels::new(run.snapshot, run.device));
    let mut by_stack = HashMap::<Tag, Option<bool>>::new();
    let is_buffer = |request: &Request| {
        let entry = &run.program().entries[request.made_at];
        let Step::Allocate { stack, .. } = entry.step else { return false };
        let innermost = || run.snapshot.stacks.frames(stack).find(is_python).map(handles_weights);
        by_stack.entry(stack).or_insert_with(innermost).unwrap_or_else(|| {
            let label = history.get(entry.event).and_then(|event| labels.at(event.time_us));
            label.is_some_and(|label| LABELS.iter().any(|known| label.starts_with(known)))
        })
    };
    requests.iter().map(is_buffer).collect()
}
