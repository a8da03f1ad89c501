//! Thread and process identity, cheap enough for every allocation.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vramsim_core::device::ThreadId;

/// How many forks lie between this process and the one that started the driver.
static FORKS: AtomicU64 = AtomicU64::new(0);

pub(crate) fn forks() -> u64 {
    FORKS.load(Relaxed)
}

/// Starts to count forks. It must come before the driver starts.
pub(crate) fn watch_for_forks() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCH: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only changes an atomic, which is allowed in the child of a fork.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
}

pub(crate) fn thread_id() -> ThreadId {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    // It has no destructor, so it is still there while other thread-locals are dropped. An address
    // would not do: a new thread may get it, while the old one's default stream still runs.
    thread_local!(static ID: ThreadId = ThreadId(NEXT.fetch_add(1, Relaxed)));
    ID.with(|id| *id)
}
