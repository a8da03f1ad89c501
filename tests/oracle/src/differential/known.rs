//! Where the allocators differ on purpose. Each case is in docs/oracle.md.

use std::collections::{BTreeMap, BTreeSet};

use vramsim_core::{Action, Allocator, BlockState, DeviceId, PoolId, Settings, TorchVersion};
use vramsim_sim::Watched;
use vramsim_sim::subject::Command;

use super::compare::{Exchange, is_release};
use crate::pytorch::{Release, Thrown, Torch, Trace};

pub const NO_SUCH_CALL: &str = "PyTorch refuses the call, or has none like it";

/// It lasts for the rest of a run, so no reset would help.
pub const OVERSIZE_DRIFT: &str = "oversize counts, after a change of max_split_size_mb";
const SPLIT_BLOCK_RELEASED: &str = "after PyTorch released part of a segment";
const GRAPH_MEMORY_TAKEN: &str = "after PyTorch trimmed or lent a graph's memory";

/// What a run has done that a later difference may be due to.
#[derive(Default)]
pub struct Known {
    version: TorchVersion,
    /// The last string that both accepted.
    pub settings: String,
    pub had_spare_range: bool,
    /// Whether PyTorch has freed or restored blocks in another order than ours.
    pub had_other_order: bool,
    /// PyTorch's count of each private pool's driver allocations.
    driver_counts: BTreeMap<(DeviceId, PoolId), i64>,
    graph_pools: BTreeSet<PoolId>,
    lenders: BTreeSet<PoolId>,
    has_changed_max_split: bool,
}

impl Known {
    pub fn new(release: &Release, settings: &str) -> Self {
        Self { version: release.version, settings: settings.to_owned(), ..Self::default() }
    }

    /// Why a command is given to neither allocator.
    pub fn reason_to_skip(&self, command: &Command, theirs: &Torch) -> Option<&'static str> {
        match command {
            Command::EmptyCache | Command::Checkpoint { .. } if theirs.is_capturing() => {
                Some("empty_cache or a checkpoint during a capture")
            }
            Command::EmptyCache if self.version < TorchVersion::new(2, 8) && theirs.has_scope() => {
                Some("empty_cache in a scope, where this release asserts")
            }
            &Command::Restore { device, pool, ref saved, .. } => {
                theirs.checkpoint_like(device, pool, saved).is_none().then_some(NO_SUCH_CALL)
            }
            Command::Poll { .. }
            | Command::OfferWorkspace { .. }
            | Command::MergeSettings { .. }
            | Command::Warnings { .. } => Some(NO_SUCH_CALL),
            _ => None,
        }
    }

    /// Stops before PyTorch forgets a pool that still has memory, after which it may do anything.
    pub fn foresee(
        &mut self,
        allocator: &Allocator<Watched>,
        events: &[Trace],
        pools: &[PoolId],
    ) -> Result<(), &'static str> {
        let private = || events.iter().zip(pools).filter(|(_, pool)| pool.is_private());
        let mut has_grown = false;
        for (event, &pool) in private() {
            let count = self.driver_counts.entry((event.device, pool)).or_default();
            has_grown |= matches!(event.action, Action::SegmentAlloc | Action::SegmentMap);
            *count += i64::from(event.action == Action::Alloc && has_grown);
            *count -= i64::from(is_release(event));
        }
        for (event, &pool) in private().filter(|(event, _)| is_release(event)) {
            let count = self.driver_counts[&(event.device, pool)];
            let segments = || allocator.segments(event.device).unwrap_or_default();
            if count < 0 || (count == 0 && segments().iter().any(|segment| segment.pool == pool)) {
                return Err("after PyTorch miscounted a pool's expandable memory");
            }
        }
        Ok(())
    }

    /// PyTorch borrows inside a scope of the lender's, and from 2.12 the end of that scope settles
    /// the lender's deferred frees. It may only record their events, which would show much later.
    pub fn foresee_borrowing(
        &self,
        allocator: &Allocator<Watched>,
        theirs: &Torch,
        events: &[Trace],
        pools: &[PoolId],
    ) -> Result<(), &'static str> {
        let was_refused = |&(event, pool): &(&Trace, &PoolId)| {
            event.action == Action::Oom
                || is_release(event)
                || (event.action == Action::Alloc
                    && self.lenders.contains(pool)
                    && theirs.open_pools(event.device).all(|open| open != *pool))
        };
        let has_pending = |device| {
            let segments = allocator.segments(device).unwrap_or_default();
            let lent = segments.iter().filter(|segment| self.lenders.contains(&segment.pool));
            lent.flat_map(|it| &it.blocks).any(|block| block.state == BlockState::PendingFree)
        };
        let settles = self.version >= TorchVersion::new(2, 12)
            && theirs.seems_to_capture()
            && allocator.settings().is_ok_and(|settings| settings.reuse_during_capture());
        match events.iter().zip(pools).find(was_refused) {
            Some((event, _)) if settles && has_pending(event.device) => {
                Err("after PyTorch settled a lender's deferred frees while it borrowed")
            }
            _ => Ok(()),
        }
    }

    /// Learns from a command that both carried out alike.
    pub fn note(
        &mut self,
        exchange: &Exchange<'_>,
        theirs: &Torch,
        allocator: &Allocator<Watched>,
    ) {
        match *exchange.command {
            Command::CreatePool { pool, use_on_oom: true, .. } => {
                self.lenders.extend(theirs.pool_of(pool))
            }
            Command::EnterCapture { scope, .. } => self.graph_pools.extend(theirs.pool_of(scope)),
            Command::ReplaceSettings { ref text } => {
                self.settings.clone_from(text);
                let first_bytes = allocator.stats(DeviceId(0)).ok().and_then(|s| s.max_split_size);
                let is_kept = |now: Settings| match first_bytes {
                    Some(bytes) => now.is_oversize(bytes) && !now.is_oversize(bytes - 1),
                    None => !now.is_oversize(u64::MAX),
                };
                self.has_changed_max_split |= !allocator.settings().is_ok_and(is_kept);
            }
            _ => {}
        }
    }

    /// Why a command's results or events differ, if that is on purpose.
    pub fn explain(
        &self,
        exchange: &Exchange<'_>,
        theirs: &Torch,
        allocator: &Allocator<Watched>,
    ) -> Option<&'static str> {
        let settings = allocator.settings().ok()?;
        let is_request = matches!(exchange.command, Command::Allocate { .. });
        let may_trim = is_request && settings.is_oversize(u64::MAX);
        if let Err(Thrown::Other(message)) = &exchange.their_answer
            && let Some(reason) = self.explain_exception(message, is_request, may_trim)
        {
            return Some(reason);
        }
        let (our_first, Some(first)) = exchange.first_different_events() else { return None };
        let segments = allocator.segments(first.device).ok()?;
        let home = |event: &Trace| {
            segments.iter().find(|s| (s.address..s.address + s.size_bytes).contains(&event.address))
        };
        let is_graphs =
            |event| home(event).is_some_and(|home| self.graph_pools.contains(&home.pool));
        let lender = |events: &[Trace]| {
            let pool = home(events.last().filter(|last| last.action == Action::Alloc)?)?.pool;
            let is_open = theirs.open_pools(first.device).any(|open| open == pool);
            (is_request && !is_open && self.lenders.contains(&pool)).then_some(pool)
        };
        let (our_lender, their_lender) =
            (lender(&exchange.our_events), lender(&exchange.their_events));
        let may_seem_captured =
            |user| theirs.is_capturing() || theirs.captured_users.contains(user);
        let completes_early = |event: &Trace| {
            event.action == Action::FreeCompleted
                && !exchange.our_events.contains(event)
                && theirs
                    .real_users_of_freed(event.device, event.address)
                    .iter()
                    .any(may_seem_captured)
        };
        // In 2.12 the order in which blocks were made and merged decides later ties.
        let completions = |events: &[Trace]| {
            events
                .iter()
                .filter(|it| it.action == Action::FreeCompleted)
                .copied()
                .collect::<Vec<_>>()
        };
        let is_hashed_tie = self.version == TorchVersion::new(2, 12)
            && our_first.is_some_and(|&ours| Trace { address: first.address, ..ours } == *first)
            && (first.action == Action::Alloc || is_release(first))
            && (self.had_other_order
                || completions(&exchange.our_events) != completions(&exchange.their_events));
        let tried_pages = |event: &Trace| matches!(event.action, Action::SegmentMap | Action::Oom);
        let trims = may_trim && first.action == Action::SegmentFree;
        let cases = [
            (
                is_release(first) && theirs.is_capturing(),
                "after PyTorch released memory during a capture",
            ),
            (trims && is_graphs(first), GRAPH_MEMORY_TAKEN),
            (their_lender.is_some_and(|pool| self.graph_pools.contains(&pool)), GRAPH_MEMORY_TAKEN),
            (
                trims && home(first).is_some_and(|home| first.size_bytes < home.size_bytes),
                SPLIT_BLOCK_RELEASED,
            ),
            (
                our_lender.zip(their_lender).is_some_and(|(ours, theirs)| ours != theirs),
                "after PyTorch chose among lending pools in hash order",
            ),
            (
                exchange.their_events.iter().any(completes_early),
                "after PyTorch took real work on a block for captured work",
            ),
            (is_hashed_tie, "after PyTorch broke a tie by an earlier hash order"),
            (
                self.had_spare_range
                    && settings.expandable_segments()
                    && exchange.their_events.iter().any(tried_pages),
                "after PyTorch grew into a range that a failed request left empty",
            ),
        ];
        cases.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }

    fn explain_exception(
        &self,
        message: &str,
        is_request: bool,
        may_trim: bool,
    ) -> Option<&'static str> {
        const CANNOT_BORROW: &str = "after PyTorch threw while it tried to borrow from a pool";
        let is_old = self.version < TorchVersion::new(2, 11);
        let cases = [
            (is_request, "already recording", CANNOT_BORROW),
            (is_request, "should not be capturing", CANNOT_BORROW),
            (is_old && is_request, "use_count > 0", CANNOT_BORROW),
            (
                true,
                "should agree on the graph",
                "after PyTorch asserted on a block in two captures",
            ),
            (
                is_old,
                "curr_block->next == nullptr",
                "after PyTorch failed to restore a grown segment",
            ),
            (
                self.version >= TorchVersion::new(2, 15),
                "Invalid expandable segment structure",
                "after PyTorch failed to restore a range that is mapped to its end",
            ),
            // CUDA's answer to freeing the middle of a segment.
            (may_trim, "simulated error 1.", SPLIT_BLOCK_RELEASED),
        ];
        cases
            .into_iter()
            .find(|&(applies, sign, _)| applies && message.contains(sign))
            .map(|case| case.2)
    }

    /// Why one statistic may differ after a command whose events agree.
    pub fn allowance(
        &self,
        key: &str,
        exchange: &Exchange<'_>,
        is_reordered: bool,
    ) -> Option<&'static str> {
        let is_restore = matches!(exchange.command, Command::Restore { .. });
        if key.starts_with("oversize") && self.has_changed_max_split {
            Some(OVERSIZE_DRIFT)
        } else if key.starts_with("inactive_split") && !key.ends_with("current") && is_reordered {
            Some("peaks and totals of inactive_split, after events in hash order")
        } else if key.ends_with("peak") && is_restore && is_reordered {
            Some("peaks, after a restore in hash order")
        } else {
            None
        }
    }
}
