//! A bound on the work of one search.

/// Bounds on one search, so that a file that nothing explains is given up on within seconds.
const MAX_WALKS: usize = 2000;
pub(super) const MAX_WALKED_EVENTS: usize = 20_000_000;

/// What is left of the bounds on one search.
pub(super) struct Budget {
    walks: usize,
    events: usize,
}

impl Budget {
    pub const FULL: Self = Self { walks: MAX_WALKS, events: MAX_WALKED_EVENTS };

    /// Says whether there was anything left to spend.
    pub fn spend(&mut self, events: usize) -> bool {
        self.events = self.events.saturating_sub(events);
        self.events > 0 && self.walks > 0
    }

    pub fn spend_on_walk(&mut self, events: usize) -> bool {
        self.walks = self.walks.saturating_sub(1);
        self.spend(events)
    }
}
