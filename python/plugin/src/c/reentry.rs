//! Calls that come back from inside a `MemPool`'s own allocator, which runs under a device's lock.
//!
//! Such an allocator may be Python, whose collector can free any tensor at any time. Those frees
//! wait until the lock is released, and other calls fail instead of hanging.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
static PUT_OFF: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static HAS_PUT_OFF: AtomicBool = AtomicBool::new(false);

pub(super) fn inside_source<T>(call: impl FnOnce() -> T) -> T {
    IS_INSIDE.set(true);
    let result = call();
    IS_INSIDE.set(false);
    result
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn vramsim_is_reentered() -> bool {
    IS_INSIDE.get()
}

pub(super) fn put_off_free(address: u64) {
    let mut addresses = PUT_OFF.lock().unwrap_or_else(PoisonError::into_inner);
    addresses.push(address);
    HAS_PUT_OFF.store(true, Relaxed);
}

#[inline]
pub(super) fn next_put_off_free() -> Option<u64> {
    if !HAS_PUT_OFF.load(Relaxed) {
        return None;
    }
    let mut addresses = PUT_OFF.lock().unwrap_or_else(PoisonError::into_inner);
    HAS_PUT_OFF.store(addresses.len() > 1, Relaxed);
    addresses.pop()
}
