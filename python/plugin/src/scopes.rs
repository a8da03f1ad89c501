//! The open scopes, and who holds each pool.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use vramsim_core::{DeviceId, PoolId, PoolOptions, Result, Stream};

/// Whether a scope takes the calling thread's request on a stream. It must not allocate.
pub type Filter = Box<dyn Fn(Stream) -> bool + Send + Sync>;

/// One device's open scopes, oldest first.
#[derive(Default)]
pub(crate) struct Scopes {
    /// Whether `open` has any, so that the usual request takes no lock here.
    has_any: AtomicBool,
    open: RwLock<Vec<(PoolId, Filter)>>,
}

impl Scopes {
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    #[inline]
    pub fn pool_for(&self, stream: Stream) -> PoolId {
        if self.has_any() { self.newest_accepting(stream) } else { PoolId::DEFAULT }
    }

    /// A filter may point into a graph that is destroyed once its scope ends, so it runs locked.
    #[cold]
    fn newest_accepting(&self, stream: Stream) -> PoolId {
        let open = self.open.read().unwrap_or_else(PoisonError::into_inner);
        open.iter().rfind(|(_, accepts)| accepts(stream)).map_or(PoolId::DEFAULT, |&(pool, _)| pool)
    }

    pub fn change(
        &self,
        change: impl FnOnce(&mut Vec<(PoolId, Filter)>) -> Result<()>,
    ) -> Result<()> {
        let mut open = self.open.write().unwrap_or_else(PoisonError::into_inner);
        let changed = change(&mut open);
        self.has_any.store(!open.is_empty(), Relaxed);
        changed
    }
}

#[derive(Default)]
pub(crate) struct Held {
    /// No count is zero, and a pool with none is not listed.
    pub counts: BTreeMap<DeviceId, usize>,
    pub options: PoolOptions,
}

#[derive(Default)]
pub(crate) struct Holders(Mutex<BTreeMap<PoolId, Held>>);

impl Holders {
    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<PoolId, Held>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
