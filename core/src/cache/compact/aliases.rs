//! The mappings that pages leave behind, and when they may go.
//!
//! Queued work may still use an alias, and unmapping does not wait for it. So time is cut into
//! epochs, and an alias goes once all the work of the epoch in which its page left has finished.

use crate::SizeClass;
use crate::cache::blocks::State;
use crate::cache::pools::PoolSlot;
use crate::cache::returns::Resource;
use crate::cache::{DeviceCache, Driver, Want};
use crate::device::{DeviceError, DeviceResult, EventHandle, PhysicalHandle};

/// With this many aliases for each page, and a few more, the old ones are unmapped.
const SURPLUS_ALIASES_PER_PAGE: usize = 2;
/// With this many the host waits for the device, if a stream has held that up.
const MOST_ALIASES_PER_PAGE: usize = 3;
const FEW_ALIASES: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Alias {
    pub handle: PhysicalHandle,
    pub size_bytes: u64,
    /// The epoch in which the page left.
    pub epoch: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Epochs {
    pub current: u64,
    /// All the work of earlier epochs has finished.
    first_unfinished: u64,
    /// Where the last epoch ended on each stream, until that stream is known to have got there.
    ends: Vec<EventHandle>,
}

impl Epochs {
    pub fn may_be_in_use(&self, alias: &Alias) -> bool {
        alias.epoch >= self.first_unfinished
    }
}

impl DeviceCache {
    /// Keeps mappings bounded. It avoids waiting, since a kernel may itself be waiting for the host.
    pub(super) fn drop_surplus_aliases(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
    ) -> DeviceResult<()> {
        let (count, pages) = (self.compact.aliases.len(), self.pages.len());
        let passes = |per_page: usize| count > per_page * pages + FEW_ALIASES;
        if !passes(SURPLUS_ALIASES_PER_PAGE) || self.pools.is_capturing() {
            return Ok(());
        }
        if passes(MOST_ALIASES_PER_PAGE) {
            self.finish_epoch(driver)?;
        } else {
            if self.compact.epochs.ends.is_empty() {
                self.end_epoch(driver, want)?;
            }
            if !self.poll_epoch(driver)? {
                return Ok(());
            }
        }
        let books = &mut self.compact;
        books.aliases.retain(|&address, alias| {
            let stays = books.epochs.may_be_in_use(alias);
            if !stays {
                self.returns.push(Resource::Mapping { address, size_bytes: alias.size_bytes });
            }
            stays
        });
        self.flush_returns(driver)
    }

    /// Marks the end of the epoch on every stream that has pages, unless one cannot be marked.
    fn end_epoch(&mut self, driver: &mut Driver<'_>, want: &Want) -> DeviceResult<()> {
        let pool = &self.pools[PoolSlot::DEFAULT];
        let arenas = pool.arenas(SizeClass::Small).chain(pool.arenas(SizeClass::Large));
        for stream in Vec::from_iter(arenas.map(|arena| self.pools[arena].stream)) {
            let api = driver.home()?;
            let may_be_gone = stream != want.stream && api.may_have_vanished(stream);
            let capture = if may_be_gone {
                Err(DeviceError::InvalidHandle)
            } else {
                api.capture_status(stream)
            };
            let end = capture.and_then(|capture| match capture {
                None => self.uses.record_after_users(driver, stream),
                Some(_) => Err(DeviceError::CaptureForbids),
            });
            match end {
                Ok(event) => self.compact.epochs.ends.push(event),
                Err(error) => {
                    self.forget_epoch_ends();
                    let is_unmarkable =
                        matches!(error, DeviceError::InvalidHandle | DeviceError::CaptureForbids);
                    return if is_unmarkable { Ok(()) } else { Err(error) };
                }
            }
        }
        self.compact.epochs.current += 1;
        Ok(())
    }

    /// Says whether the last epoch's work has just been found finished.
    fn poll_epoch(&mut self, driver: &mut Driver<'_>) -> DeviceResult<bool> {
        let epochs = &mut self.compact.epochs;
        while let Some(&event) = epochs.ends.last()
            && driver.home()?.query_event(event)?
        {
            epochs.ends.pop();
            self.uses.spare(self.device, event);
            if epochs.ends.is_empty() {
                epochs.first_unfinished = epochs.current;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Waits for the device, after which any alias may go.
    pub(super) fn finish_epoch(&mut self, driver: &mut Driver<'_>) -> DeviceResult<()> {
        self.ledger.stats.num_sync_all_streams += 1;
        driver.home()?.synchronize_device()?;
        self.forget_epoch_ends();
        let epochs = &mut self.compact.epochs;
        epochs.current += 1;
        epochs.first_unfinished = epochs.current;
        Ok(())
    }

    pub(in crate::cache) fn forget_epoch_ends(&mut self) {
        for event in self.compact.epochs.ends.drain(..) {
            self.uses.spare(self.device, event);
        }
    }

    /// Queues every alias for unmapping, and the ranges that had nothing else. No work may use them.
    pub(in crate::cache) fn drop_aliases(&mut self) {
        if !self.is_compact() {
            return;
        }
        self.return_aliases();
        let firsts = self.segments.values().map(|segment| segment.first);
        let unmapped: Vec<_> =
            firsts.filter(|&id| self.blocks[id].state == State::Unmapped).collect();
        unmapped.into_iter().for_each(|id| self.return_range_if_unused(id));
    }

    pub(in crate::cache) fn return_aliases(&mut self) {
        for (address, Alias { size_bytes, .. }) in std::mem::take(&mut self.compact.aliases) {
            self.returns.push(Resource::Mapping { address, size_bytes });
        }
    }
}
