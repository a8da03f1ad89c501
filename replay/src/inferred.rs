//! What replay had to work out because the snapshot does not say it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use vramsim_core::{BlockState, TorchVersion};

use crate::infer::Inference;
use crate::program::{Program, Step};

/// What kept the allocator from growing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BoundKind {
    /// PyTorch's per-process fraction: garbage was collected, or a request failed with memory free.
    Limit,
    /// The device: the driver refused memory.
    Capacity,
    /// Either one gives the same events.
    LimitOrCapacity,
}

/// A bound on reserved memory, as the interval that the events allow.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bound {
    /// What it is.
    pub kind: BoundKind,
    /// Its least and greatest possible size.
    pub bytes: RangeInclusive<u64>,
    /// Whether the bound changed during the run, as a capacity does when libraries load. A
    /// capacity's interval then runs from the lowest bound to the allocator's peak. A limit's is
    /// that of the limit that was set part-way.
    pub varied: bool,
}

/// What the allocator held when the history began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StartState {
    /// Segments, counting an expandable one once.
    pub segments: usize,
    /// Their memory.
    pub reserved_bytes: u64,
    /// The blocks in use.
    pub blocks: usize,
    /// Their memory.
    pub active_bytes: u64,
    /// If the history begins in the middle of a call, how many events remain of that call. They
    /// count as part of the starting state, and are not compared.
    pub cut_events: usize,
}

/// What replay had to work out. Each call is given as the index of the first event near it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inferred {
    /// The state at the start, if the history begins mid-run.
    pub start: Option<StartState>,
    /// What kept the allocator from growing; empty if nothing did.
    pub bounds: Vec<Bound>,
    /// If no request failed, the same events may come from no bound and this many more calls.
    pub extra_calls_if_unbounded: Option<usize>,
    /// The `empty_cache` calls that released something.
    pub empty_cache_calls: Vec<usize>,
    /// How many private pools were used.
    pub pools: usize,
    /// How many of them never split blocks.
    pub no_split_pools: usize,
    /// The graph captures and `use_mem_pool` blocks.
    pub pool_scopes: Vec<usize>,
    /// The pools that were given up, each at the first release of its memory.
    pub pool_releases: Vec<usize>,
    /// The checkpoint restores.
    pub checkpoint_restores: Vec<usize>,
    /// The places where `expandable_segments` was switched.
    pub expandable_switches: Vec<usize>,
    /// The release whose rules fit, if not the default one.
    pub torch_version: Option<TorchVersion>,
}

impl Inferred {
    /// `limits` are those under which the program gives the same events.
    pub(super) fn new(inference: &Inference, limits: RangeInclusive<u64>, peak_bytes: u64) -> Self {
        Self {
            bounds: bounds(inference, limits, peak_bytes),
            extra_calls_if_unbounded: inference.extra_calls_if_unbounded.filter(|&calls| calls > 0),
            torch_version: Some(inference.version)
                .filter(|&version| version != TorchVersion::DEFAULT),
            ..Self::of_program(&inference.program, inference.first)
        }
    }

    /// The start and the calls.
    pub(super) fn of_program(program: &Program, cut_events: usize) -> Self {
        let mut inferred = Self {
            start: start_state(program, cut_events),
            no_split_pools: program.no_split_pools.len(),
            ..Self::default()
        };
        let (mut held, mut was_polled) = (BTreeSet::new(), false);
        for entry in &program.entries {
            // To reuse a block within a capture, the program leaves the scope, polls and enters it
            // again. That does not count as another scope.
            let resumes = std::mem::replace(&mut was_polled, entry.step == Step::PollFrees);
            let calls = match entry.step {
                Step::EmptyCache => &mut inferred.empty_cache_calls,
                Step::Restore(_) => &mut inferred.checkpoint_restores,
                Step::SetExpandable(_) => &mut inferred.expandable_switches,
                Step::ReleasePool(pool) => {
                    held.remove(&pool);
                    &mut inferred.pool_releases
                }
                Step::EnterPool(pool) if !(resumes && held.contains(&pool)) => {
                    inferred.pools += usize::from(held.insert(pool));
                    &mut inferred.pool_scopes
                }
                _ => continue,
            };
            calls.push(entry.event);
        }
        // The first of these steps only states the setting that the run began with.
        inferred.expandable_switches.drain(..inferred.expandable_switches.len().min(1));
        inferred
    }
}

fn start_state(program: &Program, cut_events: usize) -> Option<StartState> {
    let segments = &program.start;
    let runs = || segments.iter().flat_map(|segment| &segment.layout.runs);
    let in_use =
        || runs().flat_map(|run| &run.blocks).filter(|block| block.state != BlockState::Free);
    (!segments.is_empty()).then(|| StartState {
        segments: segments.len(),
        reserved_bytes: runs().map(|run| run.size_bytes).sum(),
        blocks: in_use().count(),
        active_bytes: in_use().map(|block| block.size_bytes).sum(),
        cut_events,
    })
}

fn bounds(inference: &Inference, limits: RangeInclusive<u64>, peak_bytes: u64) -> Vec<Bound> {
    let kind =
        if inference.could_be_capacity { BoundKind::LimitOrCapacity } else { BoundKind::Limit };
    let is_limited = inference.pressure.limit_bytes.is_some() && *limits.end() < u64::MAX;
    let limit = is_limited.then_some(Bound { kind, bytes: limits, varied: false });
    let most_bytes = inference.capacities.iter().map(|capacities| *capacities.end()).min();
    let least_bytes = inference.capacities.iter().map(|capacities| *capacities.start()).max();
    let capacity = least_bytes.zip(most_bytes).map(|(least_bytes, most_bytes)| {
        let (kind, got_bytes) = if inference.limit_moved {
            (BoundKind::Limit, least_bytes)
        } else {
            (BoundKind::Capacity, peak_bytes)
        };
        let bytes = got_bytes.min(most_bytes)..=got_bytes.max(most_bytes);
        Bound { kind, bytes, varied: most_bytes < peak_bytes }
    });
    limit.into_iter().chain(capacity).collect()
}
