//! Guesses from one recording how each request grows with the batch: blocks that last across steps
//! keep their size, and the rest grow in proportion.

use std::collections::{HashMap, HashSet};

use vramsim_replay::Step;
use vramsim_traces::Stage;

use super::requests::{Request, given_sizes, requests_of};
use super::scaled_job::SizeModels;
use super::size_model::{Point, SizeModel};
use super::{Sample, sharding};
use crate::job::Run;
use crate::sites::CUBLAS_WORKSPACE_BYTES;

/// Blocks of a weight's size count as its copies if at most this many more than the weights are live.
const SPARE_COPIES: usize = 2;

/// The entries within each optimizer step.
fn optimizer_steps(run: &Run<'_>) -> Vec<std::ops::Range<usize>> {
    let (history, entries) = (run.snapshot.history(run.device), &run.program().entries);
    let time_of = |event: usize| history.get(event).map_or(u64::MAX, |event| event.time_us);
    let entry_at = |time_us| entries.partition_point(|entry| time_of(entry.event) < time_us);
    let marks = run.snapshot.annotations.iter();
    let marks =
        marks.filter(|mark| mark.device == run.device && mark.name.starts_with("Optimizer.step"));
    let (mut steps, mut start) = (Vec::new(), None);
    for mark in marks {
        match mark.stage {
            Stage::Start => start = start.or(Some(entry_at(mark.time_us))),
            Stage::End => steps.extend(start.take().map(|start| start..entry_at(mark.time_us))),
        }
    }
    steps.extend(start.map(|start| start..entries.len()));
    // Marks from before a wrapped history, or beside events with no times, enclose nothing.
    steps.retain(|step| step.end > 0 && step.start < entries.len());
    steps
}

/// The first entry that shows the model at work.
fn end_of_setup(run: &Run<'_>) -> Option<usize> {
    run.program().entries.iter().position(|entry| match entry.step {
        Step::Allocate { size_bytes, stack, .. } => {
            CUBLAS_WORKSPACE_BYTES.contains(&size_bytes)
                || run.snapshot.stacks.frames(stack).any(|frame| frame.name == "forward")
        }
        _ => false,
    })
}

/// What a block is, judged by when it is allocated and freed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Weight,
    /// A gradient, the optimizer's own memory, or a library's workspace.
    Fixed,
    /// Whole weights or gradients that a sharded model holds for a while.
    Gathered,
    Temporary,
}

fn roles(run: &Run<'_>, requests: &[Request]) -> Vec<Role> {
    let (steps, length) = (optimizer_steps(run), run.program().entries.len());
    // A job that failed in its first step has freed nothing, so only blocks from before
    // its first forward pass can be taken for weights.
    let setup_end = end_of_setup(run).filter(|_| run.fatal_oom.is_some()).unwrap_or(length);
    let role_of = |(request, is_gathered): (&Request, bool)| {
        let freed_at = request.freed_at.unwrap_or(length);
        let next = steps.partition_point(|step| step.end <= request.made_at);
        let reaches = |step: usize| steps.get(step).map(|step| freed_at >= step.end);
        let is_in_optimizer = steps.get(next).is_some_and(|step| step.contains(&request.made_at));
        let is_lasting = match reaches(next) {
            Some(reaches_next) => reaches_next && reaches(next + 1).unwrap_or(next == 0),
            None => {
                steps.is_empty()
                    && request.made_at < setup_end
                    && 2 * (freed_at - request.made_at) > length
            }
        };
        let is_workspace =
            request.freed_at.is_none() && CUBLAS_WORKSPACE_BYTES.contains(&request.size_bytes);
        match (is_in_optimizer, is_lasting) {
            (false, true) => Role::Weight,
            (true, _) => Role::Fixed,
            _ if is_workspace && (run.fatal_oom.is_none() || request.made_at == setup_end) => {
                Role::Fixed
            }
            _ if is_gathered => Role::Gathered,
            _ => Role::Temporary,
        }
    };
    requests.iter().zip(sharding::buffers(run, requests)).map(role_of).collect()
}

/// For each size, the most blocks of a role that are held at once.
fn most_at_once(requests: &[Request], roles: &[Role], role: Role) -> HashMap<u64, usize> {
    let mut changes = Vec::new();
    for (request, _) in requests.iter().zip(roles).filter(|&(_, &own)| own == role) {
        changes.push((request.made_at, request.size_bytes, 1));
        changes.extend(request.freed_at.map(|freed_at| (freed_at, request.size_bytes, -1)));
    }
    changes.sort_unstable();
    let mut counts = HashMap::<u64, (usize, usize)>::new();
    for (_, size_bytes, change) in changes {
        let (now, most) = counts.entry(size_bytes).or_default();
        *now = now.saturating_add_signed(change);
        *most = (*most).max(*now);
    }
    counts.into_iter().map(|(size_bytes, (_, most))| (size_bytes, most)).collect()
}

/// Whether each block from before the history is freed in its first half, as a step's blocks are.
fn temporary_at_start(run: &Run<'_>) -> Vec<bool> {
    let program = run.program();
    let early = program.entries[..program.entries.len() / 2].iter();
    let freed = early.filter_map(|entry| match entry.step {
        Step::Free { block, .. } => Some(block),
        _ => None,
    });
    let freed: HashSet<_> = freed.collect();
    let blocks = program.start.iter().flat_map(|segment| &segment.layout.blocks);
    blocks.map(|(slot, _)| freed.contains(slot)).collect()
}

pub(super) fn models(sample: &Sample<'_>) -> SizeModels {
    let (requests, batch) = (requests_of(sample.run), sample.batch);
    let roles = roles(sample.run, &requests);
    let given: Vec<_> = given_sizes(&mut sample.run.program().clone()).map(|it| *it).collect();
    let made = requests.iter().zip(&roles).filter(|&(_, &role)| role == Role::Weight);
    let mut weights = most_at_once(&requests, &roles, Role::Gathered);
    let temporary = temporary_at_start(sample.run);
    let is_temporary = |index: usize| temporary.get(index) == Some(&true);
    let kept = (0..given.len()).filter(|&index| !is_temporary(index)).map(|index| given[index]);
    for size_bytes in made.map(|(request, _)| request.size_bytes).chain(kept) {
        *weights.entry(size_bytes).or_default() += 1;
    }
    let (at_once, steps) =
        (most_at_once(&requests, &roles, Role::Temporary), optimizer_steps(sample.run));
    let model_for = |(request, &role): (&Request, &Role)| {
        let size_bytes = request.size_bytes;
        let like = |size_bytes: u64| weights.get(&size_bytes).copied().unwrap_or(0);
        // Gradients, and copies in half precision. Activations may be of the same size by chance.
        let originals = like(size_bytes) + like(2 * size_bytes);
        let is_copy = || originals > 0 && at_once[&size_bytes] <= originals + SPARE_COPIES;
        let next = steps.get(steps.partition_point(|step| step.end <= request.made_at));
        let is_gradient = like(size_bytes) > 0
            && next
                .is_some_and(|step| request.freed_at.is_none_or(|freed_at| freed_at >= step.end));
        let point = Point::new(batch, size_bytes);
        let follows =
            role == Role::Temporary && size_bytes % batch == 0 && !is_gradient && !is_copy();
        let is_uneven = role == Role::Temporary && size_bytes % batch != 0 && originals == 0;
        // A large size that the batch does not divide is a share of it, as an expert's tokens are.
        let grows = follows || is_uneven && size_bytes > 1 << 20;
        (
            request.made_at,
            if grows {
                SizeModel::proportional(point)
            } else {
                SizeModel::constant(point.size_bytes)
            },
        )
    };
    let given_model = |(index, &size_bytes): (usize, &u64)| {
        let is_copy = weights.contains_key(&size_bytes) || weights.contains_key(&(2 * size_bytes));
        match is_temporary(index) && !is_copy {
            true => SizeModel::proportional(Point::new(batch, size_bytes)),
            false => SizeModel::constant(size_bytes as f64),
        }
    };
    SizeModels {
        requests: requests.iter().zip(&roles).map(model_for).collect(),
        given: given.iter().enumerate().map(given_model).collect(),
        is_estimate: true,
    }
}
