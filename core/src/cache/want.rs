//! A request as the back ends see it.

use super::pools::PoolSlot;
use crate::{Backend, Purpose, Settings, SizeClass, Stream, Tag};

/// A request, rounded and routed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Want {
    pub requested_bytes: u64,
    pub rounded_bytes: u64,
    pub class: SizeClass,
    pub stream: Stream,
    pub pool: PoolSlot,
    pub supply: Supply,
    pub purpose: Purpose,
    pub tag: Tag,
}

/// Where a request's memory comes from if the cache has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Supply {
    Segment,
    Pages,
    DriverPool,
    /// Pages, which are idle ones from elsewhere if possible.
    MovedPages,
    Guarded,
}

impl Supply {
    /// For a pool with no source of its own. The driver's pool is chosen later, for each request.
    pub fn of(settings: &Settings, has_virtual_memory: bool) -> Self {
        match settings.backend() {
            _ if !has_virtual_memory => Self::Segment,
            Backend::Compact if settings.guards_blocks => Self::Guarded,
            Backend::Compact => Self::MovedPages,
            _ if settings.expandable_segments() => Self::Pages,
            _ => Self::Segment,
        }
    }
}

impl Want {
    #[inline]
    pub fn is_expandable(&self) -> bool {
        self.supply == Supply::Pages
    }
}
