//! The buffers that each open graph capture has used.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use vramsim_core::device::CaptureId;

use super::Tracker;
use super::order::{Access, Order};
use crate::handles::lock;
use crate::typed::known_streams::{KnownStream, wait_for};
use crate::typed::{Error, Result};

/// A buffer that a graph keeps, and orders at each launch.
#[derive(Debug)]
pub(crate) struct GraphBuffer {
    pub tracker: Arc<Tracker>,
    pub access: Access,
    /// It was allocated in the capture.
    pub is_output: bool,
}

#[derive(Debug)]
struct Captured {
    tracker: Weak<Tracker>,
    /// Keeps a buffer alive that was allocated before the capture. One that was allocated in the
    /// capture may be freed, since the graph's pool keeps its memory.
    external: Option<Arc<Tracker>>,
    order: Order<Arc<KnownStream>>,
    access: Access,
}

/// By the tracker's address, which the weak reference keeps from being reused.
type Capture = BTreeMap<usize, Captured>;

#[derive(Debug, Default)]
pub(crate) struct Captures {
    /// Lets allocation skip the lock.
    is_any_open: AtomicBool,
    open: Mutex<BTreeMap<CaptureId, Capture>>,
}

impl Captures {
    #[inline]
    pub fn is_any_open(&self) -> bool {
        self.is_any_open.load(Relaxed)
    }

    pub fn is_open(&self, id: CaptureId) -> bool {
        lock(&self.open).contains_key(&id)
    }

    pub fn open(&self, id: CaptureId) {
        let mut open = lock(&self.open);
        open.insert(id, Capture::new());
        self.is_any_open.store(true, Relaxed);
    }

    /// Returns the buffers that were used and are still alive.
    pub fn close(&self, id: CaptureId) -> Vec<GraphBuffer> {
        let mut open = lock(&self.open);
        let capture = open.remove(&id).unwrap_or_default();
        self.is_any_open.store(!open.is_empty(), Relaxed);
        drop(open);
        let kept = capture.into_values().filter_map(|captured| {
            let (access, is_output) = (captured.access, captured.external.is_none());
            Some(GraphBuffer { tracker: captured.tracker.upgrade()?, access, is_output })
        });
        kept.collect()
    }

    /// Notes a buffer that was allocated in the capture.
    pub fn add_own(&self, id: CaptureId, tracker: &Arc<Tracker>) -> Result<()> {
        tracker.set_awaits_launch(true);
        let captured = Captured {
            tracker: Arc::downgrade(tracker),
            external: None,
            order: Order::written_by(Some(Arc::clone(&tracker.home.stream))),
            access: Access::Write,
        };
        let mut open = lock(&self.open);
        open.get_mut(&id).ok_or(Error::ForeignCapture)?.insert(key(tracker), captured);
        Ok(())
    }

    /// Orders work that is about to be captured after the capture's earlier uses of the buffer.
    pub fn prepare(
        &self,
        id: CaptureId,
        tracker: &Arc<Tracker>,
        known: &Arc<KnownStream>,
        access: Access,
    ) -> Result<()> {
        let mut open = lock(&self.open);
        let capture = open.get_mut(&id).ok_or(Error::ForeignCapture)?;
        let captured = capture.entry(key(tracker)).or_insert_with(|| Captured {
            tracker: Arc::downgrade(tracker),
            external: Some(Arc::clone(tracker)),
            // Each launch waits for the uses outside the graph.
            order: Order::written_by(None),
            access,
        });
        if captured.external.is_none() {
            tracker.record_stream(known)?;
        }
        let wait = |other: &Arc<KnownStream>| wait_for(&known.cuda, other);
        captured.order.blockers(Some(known), access).try_for_each(wait)?;
        captured.order.note(known, access);
        captured.access = captured.access.max(access);
        Ok(())
    }
}

fn key(tracker: &Arc<Tracker>) -> usize {
    Arc::as_ptr(tracker).addr()
}
