//! Mapped pages for other processes, as file descriptors.
//!
//! The descriptors belong to the process, and so does the list of them here. A page keeps its own
//! until it is released, so a number stands for one page for as long as anyone may hold that page.

mod socket;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, Once};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket::Server;
use vramsim_core::DeviceApi;
use vramsim_core::device::{DeviceError, DeviceResult, PhysicalHandle, VirtualMemory};

use crate::call::{call, fetch, relaxed};
use crate::handles::lock;
use crate::{CudaDevice, cuda_12, sys};

/// `select` cannot watch a descriptor from this number on, so the lower ones are left to others.
const FIRST_DESCRIPTOR: u64 = 1024;

static EXPORTS: Mutex<Exports> = Mutex::new(Exports {
    by_page: BTreeMap::new(),
    files: BTreeMap::new(),
    count: 0,
    server: None,
});

struct Exports {
    by_page: BTreeMap<PhysicalHandle, RawFd>,
    /// Each with the value of `count` when it was opened.
    files: BTreeMap<RawFd, (OwnedFd, u64)>,
    count: u64,
    server: Option<Server>,
}

/// All that another process needs to map some pages. Other pages never get an equal one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedPages {
    /// The sender's process id.
    pub process: u32,
    /// The sender's descriptor for each page.
    pub descriptors: Vec<RawFd>,
    /// The serial number of the newest of them, since a descriptor's own number comes round again.
    pub newest: u64,
    /// The name of the sender's socket, and the secret that it asks for.
    pub ticket: [u8; 32],
}

/// Another process's pages, mapped here until [`CudaDevice::close_received`].
#[derive(Debug)]
pub struct ReceivedPages {
    /// Where they start.
    pub address: u64,
    size_bytes: u64,
    mapped_bytes: u64,
}

/// Why pages cannot be sent or received.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ShareError {
    /// The driver failed, or does not share mapped pages.
    #[error("the driver cannot share these pages: {0}")]
    Device(#[from] DeviceError),
    /// The sender has no descriptor or socket left.
    #[error("each page that is sent needs an open file, and `ulimit -Hn` may be too low: {0}")]
    Files(io::Error),
    /// Nothing listens at the sender's socket.
    #[error("the process that sent this memory has ended")]
    NoSender,
    /// The sender is alive, but its socket is out of reach.
    #[error("the process that sent this memory is in another network namespace")]
    OtherNamespace,
    /// The sender did not hand the pages over.
    #[error("the process that sent this memory has released it, or does not answer: {0}")]
    NoAnswer(io::Error),
}

impl CudaDevice {
    /// Opens pages to any process that is given the result. It raises the soft limit on open files.
    pub fn share_pages(&self, pages: &[PhysicalHandle]) -> Result<SharedPages, ShareError> {
        // The list is not locked during a driver call, so that a fork seldom finds it so.
        let live = lock(&self.physical);
        let is_new = |page: &&PhysicalHandle| !lock(&EXPORTS).by_page.contains_key(page);
        let opened = pages.iter().filter(is_new).map(|&page| {
            live.get(&page.0).ok_or(DeviceError::InvalidValue)?;
            // SAFETY: the page is alive, and the lock keeps it so.
            Ok((page, unsafe { export(page) }?))
        });
        let opened = opened.collect::<Result<Vec<_>, ShareError>>()?;
        static WATCH: Once = Once::new();
        // SAFETY: the handler only uses atomics and closes files, as the child of a fork may.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_after_fork)) });
        let exports = &mut *lock(&EXPORTS);
        let server = exports.server.take().map_or_else(Server::start, Ok);
        let ticket = exports.server.insert(server.map_err(ShareError::Files)?).ticket;
        for (page, file) in opened {
            exports.count += 1;
            exports.by_page.insert(page, file.as_raw_fd());
            exports.files.insert(file.as_raw_fd(), (file, exports.count));
        }
        let descriptors: Vec<_> = pages.iter().map(|page| exports.by_page[page]).collect();
        let newest = descriptors.iter().map(|it| exports.files[it].1).max().unwrap_or(0);
        Ok(SharedPages { process: std::process::id(), descriptors, newest, ticket })
    }

    /// Maps another process's pages side by side, for the current device.
    pub fn receive_pages(
        &self,
        shared: &SharedPages,
        page_bytes: u64,
    ) -> Result<ReceivedPages, ShareError> {
        let size_bytes = page_bytes.saturating_mul(shared.descriptors.len() as u64);
        let address = self.reserve_addresses(size_bytes)?;
        let mut received = ReceivedPages { address, size_bytes, mapped_bytes: 0 };
        let mapped = socket::fetch_each(shared, |file| {
            let page = self.import(file)?;
            let mapped = self.map(address + received.mapped_bytes, page_bytes, page);
            received.mapped_bytes += mapped.map_or(0, |()| page_bytes);
            mapped.and(self.release_physical(page))
        });
        match mapped.and_then(|()| Ok(self.grant_access(address, size_bytes)?)) {
            Ok(()) => Ok(received),
            Err(error) => Err(error).inspect_err(|_| _ = self.unmap_received(&received)),
        }
    }

    /// Waits for the current device, and unmaps the pages. If a capture forbids the wait, they stay
    /// mapped for a later call.
    pub fn close_received(&self, received: &ReceivedPages) -> DeviceResult {
        self.synchronize_device().and_then(|()| self.unmap_received(received))
    }

    fn unmap_received(&self, received: &ReceivedPages) -> DeviceResult {
        if received.mapped_bytes > 0 {
            self.unmap(received.address, received.mapped_bytes)?;
        }
        self.release_addresses(received.address, received.size_bytes)
    }

    fn import(&self, file: &OwnedFd) -> DeviceResult<PhysicalHandle> {
        let number = std::ptr::without_provenance_mut(file.as_raw_fd() as usize);
        // SAFETY: the call takes the open descriptor in place of a pointer, and writes one handle.
        let handle = relaxed(|| unsafe {
            fetch(|it| sys::cuMemImportFromShareableHandle(it, number, cuda_12::handle_type(true)))
        })?;
        lock(&self.physical).insert(handle);
        Ok(PhysicalHandle(handle))
    }
}

/// # Safety
///
/// The page must be alive.
unsafe fn export(page: PhysicalHandle) -> Result<OwnedFd, ShareError> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current != maximum {
        // If that is refused, the files may still fit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    }
    let (mut number, kind): (RawFd, _) = (-1, cuda_12::handle_type(true));
    let into = (&raw mut number).cast();
    // SAFETY: the call writes one descriptor, which is then ours.
    let file = unsafe {
        relaxed(|| call(|| sys::cuMemExportToShareableHandle(into, page.0, kind, 0)))?;
        OwnedFd::from_raw_fd(number)
    };
    // The copy is also closed by `exec`.
    let least = maximum.map_or(FIRST_DESCRIPTOR, |it| FIRST_DESCRIPTOR.min(it / 4)) as RawFd;
    rustix::io::fcntl_dupfd_cloexec(&file, least).map_err(|error| ShareError::Files(error.into()))
}

pub(crate) fn close_export(page: PhysicalHandle) {
    let exports = &mut *lock(&EXPORTS);
    exports.by_page.remove(&page).map(|descriptor| exports.files.remove(&descriptor));
}

/// A forked child, such as a data loader's worker, would keep the pages and the socket alive.
extern "C" fn close_after_fork() {
    let Ok(mut exports) = EXPORTS.try_lock() else { return };
    let listener = exports.server.take().map(|server| server.listener);
    // Dropping the map would free memory, which the child of a fork must not do.
    let files = std::mem::ManuallyDrop::new(std::mem::take(&mut exports.files));
    for &descriptor in files.keys().chain(&listener) {
        // SAFETY: each owner is forgotten, or is a thread that the child does not have.
        unsafe { libc::close(descriptor) };
    }
}
