//! The lock on a device's cache.
//!
//! A sleeping mutex pays for two atomic operations, since unlocking must look for sleepers. That is
//! a fifth of a warm call. Here unlocking is a plain store, and a waiter polls.

use std::sync::PoisonError;
use std::time::Duration;
#[cfg(not(test))]
pub use std::{sync::Mutex, sync::MutexGuard, thread};

#[cfg(test)]
pub use shuttle::{sync::Mutex, sync::MutexGuard, thread};
use spin::mutex::SpinMutex;
pub use spin::mutex::SpinMutexGuard as Guard;

/// A waiter polls this many times before it sleeps, which outlasts a call that hits the cache.
const SPIN_POLLS: u32 = 12;
/// After that the holder is in a driver call, which takes at least this long.
const SLEEP: Duration = Duration::from_micros(20);

#[derive(Debug)]
pub struct Lock<T> {
    value: SpinMutex<T>,
    /// Held by the one waiter that is polling, so that the others sleep.
    turn: Mutex<()>,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { value: SpinMutex::new(value), turn: Mutex::new(()) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        // The tests' scheduler cannot see the spin lock, and must be able to switch threads here.
        #[cfg(test)]
        thread::yield_now();
        self.value.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let mut polls = 0;
        loop {
            if polls < SPIN_POLLS {
                (0..4 << polls.min(6)).for_each(|_| std::hint::spin_loop());
                polls += 1;
            } else {
                thread::sleep(SLEEP);
                // A busy holder unlocks only briefly, so one poll after each sleep could starve.
                polls -= 2;
            }
            if !self.value.is_locked()
                && let Some(guard) = self.value.try_lock()
            {
                return guard;
            }
        }
    }
}
