//! A failure's cause in plain words, and what it suggests doing.

use vramsim_core::Bytes;

use super::cause::{Cause, Figures};
use super::log::Form;
use super::oom::Oom;
use crate::job::AllocatorKind;
use crate::text::grouped;

pub(super) const NEED_LESS: &str = "Make the job need less: a smaller batch or input, activation \
    checkpointing or lower precision. For inference, use torch.inference_mode().";
const EXPANDABLE: &str =
    "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the job starts";

fn size(bytes: Option<u64>) -> Bytes {
    Bytes(bytes.unwrap_or(0))
}

pub(super) fn mib_range([low, high]: [u64; 2]) -> String {
    let (low, high) = (low.div_ceil(1 << 20), high >> 20);
    if low >= high {
        format!("{} MiB", grouped(high))
    } else {
        format!("{} to {} MiB", grouped(low), grouped(high))
    }
}

fn limit(oom: &Oom) -> String {
    let size = oom.limit_range.map_or_else(|| size(oom.figures.limit).to_string(), mib_range);
    format!("per-process limit of {size}")
}

fn request(oom: &Oom) -> String {
    match oom.figures.requested {
        Some(bytes) if bytes >= 1 << 60 => "a request for more than an exabyte".to_owned(),
        Some(bytes) => format!("a request for {}", Bytes(bytes)),
        None => "a request".to_owned(),
    }
}

/// What the job had to fit in.
fn space(oom: &Oom) -> String {
    let figures = &oom.figures;
    match figures.total {
        _ if oom.cause == Cause::Limit || oom.also.contains(&Cause::Limit) => {
            format!("a {}", limit(oom))
        }
        Some(total) => format!("the GPU's {}", Bytes(total)),
        None => {
            let reachable = figures.reserved().unwrap_or(0) + figures.free.unwrap_or(0);
            format!("the {} that the GPU had for PyTorch", Bytes(reachable))
        }
    }
}

pub(super) fn verdict(oom: &Oom) -> String {
    let Figures { total, free, allocated, outside_pytorch, other_processes, .. } = oom.figures;
    let (request, space, tensors, free) = (request(oom), space(oom), size(allocated), size(free));
    let mut text = match (oom.cause, oom.form) {
        (_, Form::Host) => format!("Out of main memory (RAM), not GPU memory: {request} failed."),
        (Cause::Limit, Form::Metal) => format!(
            "Out of memory at the limit of Apple's GPU back end: {request} failed with {tensors} of {} allocated.",
            size(oom.figures.limit)
        ),
        (Cause::TooLarge, _) if total.is_none() && allocated.is_none() => {
            format!("Out of memory because one tensor is too large: no GPU can meet {request}.")
        }
        (Cause::TooLarge, _) => {
            format!(
                "Out of memory because one tensor is too large: {request} is more than {space}."
            )
        }
        (Cause::Full, _) => format!(
            "Out of memory because the GPU is full: {request} failed while tensors held {tensors} of {space}."
        ),
        (Cause::Fragmentation, _) => format!(
            "Out of memory{} from fragmentation: {request} failed although tensors held only {tensors} of {space}. {}",
            if hangs_on_the_limit(oom) { ", probably" } else { "" },
            waste(oom)
        ),
        (Cause::OtherProcess, _) if other_processes.is_none() => format!(
            "Out of memory, probably because of other processes: {request} failed while {} of {space} \
             was neither free nor counted by this job's PyTorch.",
            size(oom.figures.elsewhere())
        ),
        (Cause::OtherProcess, _) => format!(
            "Out of memory because of other processes: {request} failed while they held {} of {space}.",
            size(other_processes)
        ),
        (Cause::OutsidePytorch, _) => format!(
            "Out of memory because of memory outside PyTorch: {request} failed while other code in this \
             process held {} of {space}.",
            size(outside_pytorch)
        ),
        (Cause::Limit, _) if allocated.is_none() => {
            format!("Out of memory at {space}: {request} failed although the GPU had {free} free.")
        }
        (Cause::Limit, _) => format!(
            "Out of memory at {space}: {request} failed with {tensors} in tensors, although the GPU had {free} free."
        ),
        (Cause::Unexplained, _) => {
            format!("These numbers cannot explain the failure: {request} failed with {free} free.")
        }
        (Cause::Incomplete, _) => incomplete(oom),
    };
    text.push_str(&other_causes(oom));
    text
}

/// Whether the tensors would fit under some of the limits that the recording allows, and not others.
fn hangs_on_the_limit(oom: &Oom) -> bool {
    let needed = oom.figures.allocated.unwrap_or(0) + oom.figures.requested.unwrap_or(0);
    oom.limit_range.is_some_and(|[low, _]| needed > low)
}

fn incomplete(oom: &Oom) -> String {
    let request = request(oom);
    let state = match (oom.figures.free, oom.figures.total) {
        (Some(free), Some(total)) => format!(" with {} of {} free", Bytes(free), Bytes(total)),
        _ => String::new(),
    };
    match oom.form {
        Form::Library => {
            "Out of memory in the driver or a library such as cuBLAS or cuDNN, not in \
            PyTorch's allocator. The message has no numbers, so it cannot say who holds the memory."
                .to_owned()
        }
        Form::Warning => format!(
            "A warning, not yet a failure: the driver refused {request}{state}. PyTorch then empties \
             its cache and tries again, which is slow."
        ),
        _ if oom.figures.requested.is_none() => {
            "Out of memory, but the message has no numbers, so it cannot say why.".to_owned()
        }
        _ => format!(
            "Out of memory, but the message has too few numbers to say why: {request} failed{state}."
        ),
    }
}

/// The largest kind of memory that PyTorch held in vain.
fn waste(oom: &Oom) -> String {
    let Figures { unused, private_pools, .. } = oom.figures;
    let Some((parts, largest_free)) = oom.parts() else {
        return if is_in_pools(oom) {
            format!(
                "{} was idle in private pools, such as those of CUDA graphs.",
                size(private_pools)
            )
        } else {
            format!(
                "PyTorch held {} more, in pieces that it could neither use nor give back.",
                size(unused)
            )
        };
    };
    let in_pieces = format!("was free, but in pieces of at most {}", Bytes(largest_free));
    let kinds = [
        (parts.pinned, in_pieces.as_str()),
        (parts.other_streams, "was free, but in segments that only other streams can use"),
        (parts.private_pools, "was idle in private pools, such as those of CUDA graphs"),
        (parts.pending, "was freed, but still waiting for other streams"),
        (parts.releasable, "was cached, and could not be released at that moment"),
        (parts.rounding, "went to rounding blocks up"),
        (parts.unknown, "was reserved, but of no use to it"),
    ];
    let (bytes, kind) = kinds.into_iter().max_by_key(|&(bytes, _)| bytes).unwrap_or_default();
    format!("Another {} {kind}.", Bytes(bytes))
}

fn is_in_pools(oom: &Oom) -> bool {
    oom.figures.private_pools.unwrap_or(0) * 2 > oom.figures.unused.unwrap_or(0)
}

fn other_causes(oom: &Oom) -> String {
    let figures = &oom.figures;
    let sentence = |cause: &Cause| match cause {
        Cause::Fragmentation => {
            Some(format!(" PyTorch also held {} unused.", size(figures.unused)))
        }
        Cause::OtherProcess if figures.other_processes.is_some() => {
            Some(format!(" Other processes held {}.", size(figures.other_processes)))
        }
        Cause::OtherProcess => {
            Some(format!(" {} was held outside this job's PyTorch.", size(figures.elsewhere())))
        }
        Cause::OutsidePytorch => figures
            .outside_pytorch
            .map(|bytes| format!(" This process held {} outside PyTorch.", Bytes(bytes))),
        Cause::Limit if figures.free >= figures.requested => {
            Some(format!(" The GPU itself had {} free.", size(figures.free)))
        }
        Cause::TooLarge => Some(" The request alone is over the limit.".to_owned()),
        _ => None,
    };
    oom.also.iter().filter_map(sentence).collect()
}

pub(super) fn advice(oom: &Oom) -> Vec<(Cause, String)> {
    let is_guess =
        |cause: &&Cause| **cause == Cause::OutsidePytorch && oom.figures.outside_pytorch.is_none();
    let also = oom.also.iter().filter(|cause| !is_guess(cause));
    [&oom.cause]
        .into_iter()
        .chain(also)
        .copied()
        .map(|cause| (cause, advice_for(cause, oom)))
        .collect()
}

fn advice_for(cause: Cause, oom: &Oom) -> String {
    let text = match (cause, oom.form) {
        (_, Form::Host) => {
            "Check the tensor's shape, load less data at once, or give the job more RAM. No GPU setting helps."
        }
        (_, Form::Metal) => NEED_LESS,
        (Cause::TooLarge, _) => {
            "No setting can help. Check the shapes at the line that failed: look for an \
            unintended broadcast or a very long input, or do the work in chunks."
        }
        (Cause::Full | Cause::Fragmentation, _) if oom.allocator == AllocatorKind::Guard => {
            "Run without guard_blocks:True, which gives each block at least 2 MiB of its own, or hunt \
            the bug with a smaller batch."
        }
        (Cause::Full, _) if oom.also.contains(&Cause::Fragmentation) => NEED_LESS,
        (Cause::Full, _) => return format!("No allocator setting can help. {NEED_LESS}"),
        (Cause::Fragmentation, _) if is_in_pools(oom) => {
            "Capture fewer or smaller CUDA graphs, or let them \
            share one pool. A pool's memory serves nothing else while its graph lives."
        }
        (Cause::Fragmentation, _) if oom.allocator == AllocatorKind::Compact => {
            return format!(
                "No allocator setting is likely to help: backend:compact has used every idle page, and \
                 the rest shares its pages with blocks in use. {NEED_LESS}"
            );
        }
        (Cause::Fragmentation, _) if oom.allocator == AllocatorKind::VramsimNative => {
            "Set VRAMSIM_ALLOC_CONF=backend:compact before the job starts. It moves idle pages to \
            where they are needed."
        }
        (Cause::Fragmentation, _) if oom.predates_expandable => {
            return format!(
                "{EXPANDABLE}. That needs PyTorch 2.1, and this message is from an older release: upgrade, \
             or try max_split_size_mb:128, which can also make things worse."
            );
        }
        (Cause::Fragmentation, _) if cause == oom.cause => {
            return format!("{EXPANDABLE}, if it is not set already. It works only on Linux.");
        }
        (Cause::Fragmentation, _) => {
            return format!("{EXPANDABLE}: it may win back enough to get past this point.");
        }
        (Cause::OtherProcess, _) => {
            "Run nvidia-smi, then stop the other processes or pick another GPU with \
            CUDA_VISIBLE_DEVICES. Look for an old notebook, or ranks that all use GPU 0."
        }
        (Cause::OutsidePytorch, _) => {
            "Find what else in this process takes GPU memory, and cap it. TensorFlow \
            and JAX take most of the GPU at start-up; CuPy, ONNX Runtime and NCCL have their own pools."
        }
        (Cause::Limit, _) => {
            "Raise or remove the limit: look for per_process_memory_fraction in the code and the settings."
        }
        (Cause::Unexplained, _) => {
            "Check whether another process was using the GPU at that instant, and \
            whether the host is short of RAM or page file (Windows and WSL). If neither, update the driver."
        }
        (Cause::Incomplete, Form::Library) => {
            "Run nvidia-smi to look for other processes. If PyTorch's own \
            cache fills the GPU, call torch.cuda.empty_cache() before the failing call. This error can \
            also come from pinned host memory, or hide an index out of range (try CUDA_LAUNCH_BLOCKING=1)."
        }
        (Cause::Incomplete, Form::Warning) => {
            "If the job failed, pass the rest of the log. If it went on, \
            it is close to the GPU's size."
        }
        (Cause::Incomplete, Form::Async) => {
            "Run once without backend:cudaMallocAsync (in ComfyUI, with \
            --disable-cuda-malloc): PyTorch's own allocator gives the numbers."
        }
        (Cause::Incomplete, _) => {
            "Pass the whole message, up to \"reserved by PyTorch but unallocated\". \
            PyTorch 2.3 cuts it short after \"GPU\"; there, upgrade or record a snapshot."
        }
    };
    text.to_owned()
}
