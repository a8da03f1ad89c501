//! What the back ends that map their own pages know about the device.

use crate::Settings;
use crate::device::DeviceResult;
use crate::driver::Driver;

/// A compromise: the driver takes as long for a page of any size, and each run of allocated blocks
/// wastes about one page.
pub const USUAL_PAGE_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub struct DeviceSizes {
    pub granularity_bytes: u64,
    pub total_bytes: u64,
}

/// Asks the driver once, so that later requests need no call for it.
#[derive(Clone, Debug, Default)]
pub struct CachedSizes(pub Option<DeviceSizes>);

impl CachedSizes {
    pub fn get(&mut self, driver: &Driver) -> DeviceResult<DeviceSizes> {
        if let Some(sizes) = self.0 {
            return Ok(sizes);
        }
        let granularity_bytes = driver.virtual_memory()?.granularity_bytes()?.max(1);
        let total_bytes = driver.device()?.memory_info()?.total_bytes;
        Ok(*self.0.insert(DeviceSizes { granularity_bytes, total_bytes }))
    }

    pub fn usual_page_bytes(&self, settings: &Settings) -> u64 {
        self.round(settings.compact_page_bytes())
    }

    /// The least size from this one up that the device makes pages of.
    pub fn round(&self, page_bytes: u64) -> u64 {
        page_bytes.next_multiple_of(self.0.map_or(1, |sizes| sizes.granularity_bytes))
    }
}

impl Settings {
    /// The size of `compact`'s pages, unless memory is short or the job has earned larger ones.
    pub fn compact_page_bytes(&self) -> u64 {
        self.compact_page_bytes.unwrap_or(USUAL_PAGE_BYTES)
    }
}
