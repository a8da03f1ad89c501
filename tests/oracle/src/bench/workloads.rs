//! What the benchmark asks of an allocator.

#[expect(dead_code, reason = "the oracle times its own rounds")]
#[path = "../../../../benches/support/workload.rs"]
mod warm_cache;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use vramsim_core::{Action, DeviceId};

/// A slot, and the size of the block that replaces the slot's own. Size 0 only frees.
pub type Step = [u64; 2];

/// One thread's work. No step names a slot past `slot_count`.
pub struct Workload {
    pub slot_count: usize,
    /// Private pools, which take the slots in turn. Each request opens its pool's scope.
    pub pool_count: u64,
    /// Runs once, before any round.
    pub fill: Vec<Step>,
    pub round: Vec<Step>,
}

impl Workload {
    /// The warm-cache workload, with `live` blocks.
    pub fn random(live: u32, seed: u64) -> Self {
        const STEPS: usize = 200_000;
        let mut steps = warm_cache::replacements(live as usize, seed + 1);
        let fill =
            (0..live.into()).zip(&mut steps).map(|(slot, (_, bytes))| [slot, bytes]).collect();
        let round = steps.take(STEPS).map(|(slot, bytes)| [slot as u64, bytes]).collect();
        Self { slot_count: live as usize, pool_count: 0, fill, round }
    }

    /// The warm-cache workload, with its blocks spread over private pools.
    pub fn pooled(live: u32, pool_count: u64) -> Self {
        Self { pool_count, ..Self::random(live, 0) }
    }

    /// Stirs `live` blocks once, then replaces only `busy` of them. The free lists are as long as in
    /// [`Self::random`], but most of what a step touches stays in the processor's cache.
    pub fn local(live: u32, busy: u32) -> Self {
        let Self { slot_count, pool_count, fill, round } = Self::random(live, 0);
        let fill = [fill, round].concat();
        Self { slot_count, pool_count, fill, round: Self::random(busy, 0).round }
    }

    /// A recording's requests and frees, on one stream, several times over.
    pub fn recorded(path: &Path) -> Result<Self> {
        const REPEATS: usize = 10;
        let snapshot =
            vramsim_traces::read_path(path, |_| {}).with_context(|| path.display().to_string())?;
        let (mut slots, mut vacant, mut steps) = (HashMap::new(), Vec::new(), Vec::new());
        for event in snapshot.history(DeviceId(0)) {
            if event.action == Action::Alloc {
                let slot = vacant.pop().unwrap_or(slots.len() as u64);
                slots.insert(event.address, slot);
                steps.push([slot, event.size_bytes]);
            } else if event.action == Action::FreeRequested
                && let Some(slot) = slots.remove(&event.address)
            {
                vacant.push(slot);
                steps.push([slot, 0]);
            }
        }
        let slot_count = slots.len() + vacant.len();
        steps.extend((0..slot_count as u64).map(|slot| [slot, 0]));
        Ok(Self { slot_count, pool_count: 0, fill: Vec::new(), round: steps.repeat(REPEATS) })
    }

    pub fn pairs_per_round(&self) -> usize {
        self.round.iter().filter(|&&[_, size_bytes]| size_bytes > 0).count()
    }
}
