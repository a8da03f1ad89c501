//! Owned private pools, and the scopes that send requests to them.

use crate::device::{CaptureId, DeviceError};
use crate::{Allocator, DeviceApi, DeviceId, DeviceStream, Error, PoolId, Result, Route};

/// A private pool: memory that only its own scopes allocate from, on any device.
///
/// Each handle and open scope holds one count. Keep a clone beside each graph that was captured
/// into the pool. When the last count goes, the pool's idle memory returns to the driver; blocks
/// that are still held stay valid, and theirs returns when the cache is next emptied.
#[derive(Debug)]
pub struct Pool<D: DeviceApi> {
    allocator: Allocator<D>,
    id: PoolId,
}

impl<D: DeviceApi> Pool<D> {
    /// Takes over one count.
    pub(super) fn adopt(allocator: Allocator<D>, id: PoolId) -> Self {
        Self { allocator, id }
    }

    /// The pool's name in events, segments and the raw layer.
    pub fn id(&self) -> PoolId {
        self.id
    }

    /// Sends this thread's requests on `device` to the pool until the scope is dropped.
    pub fn enter(&self, device: DeviceId) -> Result<PoolScope<D>> {
        self.open([device], Route::Thread(self.allocator.driver().thread_id()))
    }

    /// Sends the requests of the graph capture that `stream` is in to the pool, whichever streams
    /// and devices join it. Drop the scope once the capture has ended.
    pub fn enter_capture(&self, stream: DeviceStream) -> Result<PoolScope<D>> {
        let capture = self.allocator.shared.drive(stream.device, |_, driver| {
            Ok(driver.device()?.capture_status(stream.stream)?)
        })?;
        // A scope that opened on only some devices would still mark the pool as a graph's there.
        for device in self.allocator.devices() {
            if self.allocator.shared.cache(device)?.heap.pools.has_scope(self.id) {
                return Err(Error::ScopeAlreadyOpen { pool: self.id, device });
            }
        }
        match capture.ok_or(Error::NotCapturing)? {
            CaptureId::SPOILED => Err(DeviceError::CaptureInvalidated.into()),
            capture => self.open(self.allocator.devices(), Route::Capture(capture)),
        }
    }

    fn open(
        &self,
        devices: impl IntoIterator<Item = DeviceId>,
        route: Route,
    ) -> Result<PoolScope<D>> {
        let mut scope =
            PoolScope { allocator: self.allocator.clone(), id: self.id, devices: Vec::new() };
        for device in devices {
            self.allocator.raw().begin_scope(device, self.id, route)?;
            scope.devices.push(device);
        }
        Ok(scope)
    }
}

impl<D: DeviceApi> Clone for Pool<D> {
    fn clone(&self) -> Self {
        // This fails only for a stale handle or after a fork, and then so does all use of the clone.
        let _ = self.allocator.raw().retain_pool(self.id);
        Self::adopt(self.allocator.clone(), self.id)
    }
}

impl<D: DeviceApi> Drop for Pool<D> {
    fn drop(&mut self) {
        let raw = self.allocator.raw();
        // Memory that the driver will not take now is offered again when the cache is emptied.
        let _ = raw.release_pool(self.id).and_then(|()| raw.empty_pool(self.id));
    }
}

/// While it lives, matching requests go to its pool.
#[derive(Debug)]
#[must_use = "dropping a scope ends it"]
pub struct PoolScope<D: DeviceApi> {
    allocator: Allocator<D>,
    id: PoolId,
    devices: Vec<DeviceId>,
}

impl<D: DeviceApi> Drop for PoolScope<D> {
    fn drop(&mut self) {
        let raw = self.allocator.raw();
        for &device in &self.devices {
            let _ = raw.end_scope(device, self.id);
        }
        let _ = raw.empty_pool(self.id);
    }
}
