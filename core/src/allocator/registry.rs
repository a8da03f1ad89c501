//! Who holds each private pool. There is one count per pool, whatever devices it is used on.

use rustc_hash::FxHashMap;

use crate::{Error, PoolId, PoolOptions, Result};

#[derive(Clone, Debug)]
struct Record {
    options: PoolOptions,
    /// Handles and graphs.
    holders: usize,
    scopes: usize,
}

/// A pool is listed for exactly as long as its count is above zero.
#[derive(Clone, Debug, Default)]
pub struct Registry {
    /// Never iterated, so hash order decides nothing.
    pools: FxHashMap<PoolId, Record>,
    /// No id with a larger second half was ever used.
    last_number: u64,
}

impl Registry {
    pub fn unused_id(&self) -> PoolId {
        let numbers = (self.last_number..=u64::MAX).skip(1).chain(1..);
        let unused =
            numbers.map(|number| PoolId(0, number)).find(|id| !self.pools.contains_key(id));
        unused.unwrap_or_default()
    }

    /// Lists a new pool with one holder.
    pub fn create(&mut self, id: PoolId, options: PoolOptions) -> Result<()> {
        if !id.is_private() || self.pools.contains_key(&id) {
            return Err(Error::PoolExists(id));
        }
        self.last_number = self.last_number.max(id.1);
        self.pools.insert(id, Record { options, holders: 1, scopes: 0 });
        Ok(())
    }

    pub fn options(&self, id: PoolId) -> Result<&PoolOptions> {
        self.pools.get(&id).map(|record| &record.options).ok_or(Error::UnknownPool(id))
    }

    pub fn set_options(&mut self, id: PoolId, options: PoolOptions) -> Result<()> {
        self.record(id).map(|record| record.options = options)
    }

    pub fn use_count(&self, id: PoolId) -> usize {
        self.pools.get(&id).map_or(0, |record| record.holders + record.scopes)
    }

    pub fn add_holder(&mut self, id: PoolId) -> Result<()> {
        self.record(id).map(|record| record.holders += 1)
    }

    pub fn add_scope(&mut self, id: PoolId) -> Result<()> {
        self.record(id).map(|record| record.scopes += 1)
    }

    /// Says whether that was the last count.
    pub fn remove_holder(&mut self, id: PoolId) -> Result<bool> {
        self.decrease(id, |record| &mut record.holders)
    }

    /// Says whether that was the last count.
    pub fn remove_scope(&mut self, id: PoolId) -> Result<bool> {
        self.decrease(id, |record| &mut record.scopes)
    }

    fn decrease(&mut self, id: PoolId, count: fn(&mut Record) -> &mut usize) -> Result<bool> {
        let count = count(self.record(id)?);
        *count = count.checked_sub(1).ok_or(Error::UnknownPool(id))?;
        Ok(self.use_count(id) == 0 && self.pools.remove(&id).is_some())
    }

    fn record(&mut self, id: PoolId) -> Result<&mut Record> {
        self.pools.get_mut(&id).ok_or(Error::UnknownPool(id))
    }
}
