//! The marks that a library's workspaces leave in a history.
//!
//! cuDNN's benchmark asks for a workspace as large as it can get, halving the size until a request
//! succeeds. It frees the block before anything else is asked for, and then empties the cache.

use vramsim_core::Action;

use super::Recording;
use crate::TraceEvent;

/// A block that was freed before anything else happened, as a kernel's workspace is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScratchBlock {
    /// Its `alloc` event.
    pub event: usize,
    /// The first event after its free.
    pub end: usize,
    /// The size asked for.
    pub size_bytes: u64,
    /// Whether memory of at least half its size went back to the driver right after it.
    pub is_released: bool,
}

impl Recording<'_> {
    /// Every scratch block of at least this size, in order.
    pub fn scratch_blocks(&self, least_bytes: u64) -> impl Iterator<Item = ScratchBlock> {
        let large = self.indexed_events().filter(move |(_, it)| it.size_bytes >= least_bytes);
        large.filter_map(|(event, _)| self.scratch_block_at(event))
    }

    /// Whether the request that failed at `event` was halved until it got a scratch block.
    /// A program that halves its batch does not count, since it goes on to use the block.
    pub fn is_workspace_search(&self, event: usize) -> bool {
        let requests = self.events.iter().enumerate().skip(event);
        let mut requests = requests.filter(|(_, next)| next.is_request()).take(64);
        let Some((_, mut failed)) = requests.next() else { return false };
        for (index, next) in requests {
            if next.size_bytes.abs_diff(failed.size_bytes / 2) > 1024 || next.stack != failed.stack
            {
                return false;
            }
            if next.action == Action::Alloc {
                return self.scratch_block_at(index).is_some();
            }
            failed = next;
        }
        false
    }

    fn scratch_block_at(&self, event: usize) -> Option<ScratchBlock> {
        let (made, later) = self.events[event..].split_first()?;
        let is_its_free = |next: &&TraceEvent| {
            matches!(next.action, Action::FreeRequested | Action::FreeCompleted)
                && next.address == made.address
        };
        let (frees, size_bytes) =
            (later.iter().take(2).take_while(is_its_free).count(), made.size_bytes);
        let mut releases = later[frees..].iter().take_while(|next| next.is_release());
        (made.action == Action::Alloc && frees > 0).then(|| ScratchBlock {
            event,
            end: event + 1 + frees,
            size_bytes,
            is_released: releases.any(|release| release.size_bytes >= size_bytes / 2),
        })
    }
}
