//! A buffer's untyped memory: who frees it, and how its uses are ordered.

mod captures;
mod order;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::{CudaContext, CudaStream, SyncOnDrop};
use vramsim_core::Allocator;
use vramsim_traces::Recorder;

use self::captures::Captures;
pub(super) use self::captures::GraphBuffer;
pub(super) use self::order::Access;
use self::order::Order;
use super::known_streams::{KnownStream, KnownStreams, capture_of, refuse_capture, wait_for};
use super::peer_contexts::{PeerContexts, synchronize};
use super::{Error, Result};
use crate::CudaDevice;
use crate::handles::lock;

/// What an allocator and all its streams, buffers and graphs share.
#[derive(Debug)]
pub(super) struct Shared {
    // Declared, and so dropped, before the streams that it has adopted.
    pub core: Allocator<CudaDevice>,
    pub streams: KnownStreams,
    pub peers: PeerContexts,
    pub captures: Captures,
    pub conf: String,
    /// Lets allocation skip the recorder's lock.
    pub is_recording: AtomicBool,
    pub recorder: Mutex<Recorder>,
}

impl Shared {
    pub fn known_stream(&self, stream: &Arc<CudaStream>) -> Result<Arc<KnownStream>> {
        self.streams.find_or_add(self.core.driver(), stream)
    }

    #[inline]
    pub fn is_recording(&self) -> bool {
        self.is_recording.load(Relaxed)
    }
}

/// The stream that a buffer was allocated on, and its allocator. They are behind one `Arc` so that
/// an allocation changes only one reference count.
#[derive(Debug)]
pub(super) struct HomeStream {
    pub stream: Arc<KnownStream>,
    pub shared: Arc<Shared>,
}

impl HomeStream {
    #[inline]
    fn free(&self, address: u64) {
        // This fails only where there is nothing left to free, as in the child of a fork.
        let _ = self.shared.core.raw().free(self.stream.id.device, address);
    }
}

#[derive(Debug)]
pub(super) struct Memory {
    /// 0 if it is empty.
    pub address: u64,
    pub home: Arc<HomeStream>,
    /// Unset while only the home stream has used the memory, outside any capture.
    tracker: OnceLock<Arc<Tracker>>,
}

impl Memory {
    /// Takes over a block of the home stream.
    #[inline]
    pub fn new(address: u64, home: Arc<HomeStream>) -> Self {
        Self { address, home, tracker: OnceLock::new() }
    }

    pub fn tracker(&self) -> &Arc<Tracker> {
        self.tracker.get_or_init(|| {
            // The block's last owner may still have work queued on the home stream.
            let order = Order::written_by(Some(Arc::clone(&self.home.stream)));
            let (recorded, peer_readers, awaits_launch) = Default::default();
            let state = Mutex::new(State { order, recorded, peer_readers, awaits_launch });
            Arc::new(Tracker { address: self.address, home: Arc::clone(&self.home), state })
        })
    }

    /// Orders and records the work that is about to be queued on `stream`.
    pub fn prepare(&self, stream: &Arc<CudaStream>, access: Access) -> Result<()> {
        let HomeStream { stream: home, shared } = &*self.home;
        if home.cuda == *stream {
            self.prepare_known(home, access)
        } else {
            self.prepare_known(&shared.known_stream(stream)?, access)
        }
    }

    fn prepare_known(&self, known: &Arc<KnownStream>, access: Access) -> Result<()> {
        if self.address == 0 {
            return Ok(());
        }
        match capture_of(&known.cuda)? {
            Some(id) => self.home.shared.captures.prepare(id, self.tracker(), known, access),
            None if self.tracker.get().is_none() && *known == self.home.stream => Ok(()),
            None => self.tracker().prepare(known, access),
        }
    }

    /// As [`Self::prepare`], for cudarc's traits, which cannot fail and only lend the stream.
    ///
    /// A failure gives the null address, and cudarc reports it from its next call.
    pub fn lend<'a>(
        &self,
        address: u64,
        stream: &'a CudaStream,
        access: Access,
    ) -> (u64, SyncOnDrop<'a>) {
        match self.prepare_lent(stream, access) {
            Ok(unknown_stream) => (address, SyncOnDrop::Sync(unknown_stream)),
            Err(error) => {
                stream.context().record_err::<()>(Err(error.to_driver_error()));
                (0, SyncOnDrop::Sync(None))
            }
        }
    }

    /// Returns the stream if it is unknown. It could be destroyed at any time, so the host must
    /// wait for the use.
    fn prepare_lent<'a>(
        &self,
        stream: &'a CudaStream,
        access: Access,
    ) -> Result<Option<&'a CudaStream>> {
        let HomeStream { stream: home, shared } = &*self.home;
        if self.address == 0 || *home.cuda == *stream {
            if self.address != 0
                && access == Access::Read
                && let Some(peer) = shared.peers.current_besides(stream.context())?
            {
                let readers = &mut lock(&self.tracker().state).peer_readers;
                if !readers.contains(&peer) {
                    readers.push(peer);
                }
            }
            return self.prepare_known(home, access).map(|()| None);
        }
        let is_captured = capture_of(stream)?.is_some();
        match shared.streams.find(stream) {
            Some(known) => self.prepare_known(&known, access).map(|()| None),
            None if is_captured => Err(Error::ForeignCapture),
            None => lock(&self.tracker().state).wait(stream, None, access).map(|()| Some(stream)),
        }
    }
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        if self.tracker.get_mut().is_none() {
            self.home.free(self.address);
        }
    }
}

/// The owner of memory that several streams use, or that graphs share with its buffer.
#[derive(Debug)]
pub(super) struct Tracker {
    address: u64,
    home: Arc<HomeStream>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// The uses outside captures. Each capture tracks its own.
    order: Order<Arc<KnownStream>>,
    /// The streams that the free will record an event on, kept alive until then.
    recorded: Vec<Arc<KnownStream>>,
    /// The other contexts in which some stream may still be reading.
    peer_readers: Vec<Arc<CudaContext>>,
    awaits_launch: bool,
}

impl State {
    fn wait_for_peers(&mut self) -> Result<()> {
        self.peer_readers.iter().try_for_each(|peer| synchronize(peer))?;
        self.peer_readers.clear();
        Ok(())
    }

    fn wait(
        &mut self,
        stream: &CudaStream,
        known: Option<&Arc<KnownStream>>,
        access: Access,
    ) -> Result<()> {
        if self.awaits_launch {
            return Err(Error::NotLaunched);
        }
        if access == Access::Write {
            self.wait_for_peers()?;
        }
        self.order.blockers(known, access).try_for_each(|other| {
            // Waiting for a captured stream would draw this one into the capture.
            refuse_capture(&other.cuda)?;
            wait_for(stream, other)
        })
    }
}

impl Tracker {
    /// Orders and records work that is about to be queued outside any capture.
    pub fn prepare(&self, known: &Arc<KnownStream>, access: Access) -> Result<()> {
        self.record_stream(known)?;
        let mut state = lock(&self.state);
        state.wait(&known.cuda, Some(known), access)?;
        state.order.note(known, access);
        Ok(())
    }

    /// Keeps the memory from being reused under work of `known`.
    pub fn record_stream(&self, known: &Arc<KnownStream>) -> Result<()> {
        let HomeStream { stream: home, shared } = &*self.home;
        if known != home {
            shared.core.raw().record_stream(home.id.device, self.address, known.id)?;
            let recorded = &mut lock(&self.state).recorded;
            if !recorded.contains(known) {
                recorded.push(Arc::clone(known));
            }
        }
        Ok(())
    }

    /// Sets whether the memory is waiting for its graph's first launch, and returns the old value.
    pub fn set_awaits_launch(&self, awaits_launch: bool) -> bool {
        std::mem::replace(&mut lock(&self.state).awaits_launch, awaits_launch)
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        // Memory that may still be read is better lost than reused.
        if self.state.get_mut().unwrap_or_else(PoisonError::into_inner).wait_for_peers().is_ok() {
            self.home.free(self.address);
        }
    }
}
