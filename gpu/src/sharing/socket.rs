//! Handing descriptors over a Unix socket, which needs none of the right to trace the sender that
//! `pidfd_getfd` does.
//!
//! A request is the secret, the newest serial number, a count, and that many descriptor numbers.
//! The answer is one byte with the descriptors attached. A refusal closes the connection.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use vramsim_core::device::DeviceResult;

use super::{EXPORTS, ShareError, SharedPages};
use crate::handles::lock;

/// The receiver has this many open at once.
const BATCH: usize = 32;
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(BATCH));
/// A sender that is stopped gives an error after this long.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Server {
    pub ticket: [u8; 32],
    /// Its thread owns it.
    pub listener: RawFd,
}

/// The first half of a ticket names the socket. Anyone can list that, so the rest is the secret.
fn name_of(ticket: &[u8; 32]) -> String {
    let name = ticket[..16].iter().fold(0u128, |name, &byte| name << 8 | u128::from(byte));
    format!("vramsim-{name:032x}")
}

fn address_of(ticket: &[u8; 32]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(name_of(ticket))
}

/// Whether the sender's socket is among those that its process id can reach. Ids come round again.
fn is_listening(shared: &SharedPages) -> bool {
    let sockets = std::fs::read(format!("/proc/{}/net/unix", shared.process)).unwrap_or_default();
    String::from_utf8_lossy(&sockets).contains(&name_of(&shared.ticket))
}

impl Server {
    pub fn start() -> io::Result<Self> {
        let mut ticket = [0; 32];
        rustix::rand::getrandom(&mut ticket, rustix::rand::GetRandomFlags::empty())?;
        let listener = UnixListener::bind_addr(&address_of(&ticket)?)?;
        let server = Self { ticket, listener: listener.as_raw_fd() };
        let thread = || std::thread::Builder::new().name("vramsim-sharing".into());
        thread().spawn(move || {
            for stream in listener.incoming() {
                if stream.and_then(|it| thread().spawn(move || answer(it, ticket))).is_err() {
                    // The process is out of files or threads, which another try at once cannot mend.
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        })?;
        Ok(server)
    }
}

fn read<const N: usize>(mut stream: &UnixStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

/// Answers requests until the connection ends or one is refused.
fn answer(stream: UnixStream, ticket: [u8; 32]) -> io::Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    while read::<16>(&stream)? == ticket[16..] {
        let (newest, [count]) = (u64::from_le_bytes(read(&stream)?), read(&stream)?);
        let files = (0..usize::from(count).min(BATCH)).map(|_| {
            let descriptor = RawFd::from_le_bytes(read(&stream)?);
            let exports = lock(&EXPORTS);
            let found = exports.files.get(&descriptor).filter(|&&(_, serial)| serial <= newest);
            found.ok_or(io::ErrorKind::NotFound)?.0.try_clone()
        });
        let files = files.collect::<io::Result<Vec<_>>>()?;
        let files: Vec<_> = files.iter().map(OwnedFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&files));
        let byte = [IoSlice::new(&[0])];
        retry_on_intr(|| rustix::net::sendmsg(&stream, &byte, &mut attached, SendFlags::NOSIGNAL))?;
    }
    Ok(())
}

/// Gets each of the sender's descriptors in order, and closes it after `take`.
pub(super) fn fetch_each(
    shared: &SharedPages,
    mut take: impl FnMut(&OwnedFd) -> DeviceResult,
) -> Result<(), ShareError> {
    let stream = address_of(&shared.ticket).and_then(|address| UnixStream::connect_addr(&address));
    let stream = stream.map_err(|error| match error.kind() {
        io::ErrorKind::ConnectionRefused if is_listening(shared) => ShareError::OtherNamespace,
        io::ErrorKind::ConnectionRefused => ShareError::NoSender,
        _ => ShareError::NoAnswer(error),
    })?;
    for batch in shared.descriptors.chunks(BATCH) {
        let files = fetch(&stream, shared, batch).map_err(ShareError::NoAnswer)?;
        files.iter().try_for_each(&mut take)?;
    }
    Ok(())
}

fn fetch(stream: &UnixStream, shared: &SharedPages, batch: &[RawFd]) -> io::Result<Vec<OwnedFd>> {
    let mut request =
        [&shared.ticket[16..], &shared.newest.to_le_bytes(), &[batch.len() as u8]].concat();
    request.extend(batch.iter().flat_map(|descriptor| descriptor.to_le_bytes()));
    stream.set_read_timeout(Some(TIMEOUT))?;
    retry_on_intr(|| rustix::net::send(stream, &request, SendFlags::NOSIGNAL))?;
    let (mut space, mut byte) = ([MaybeUninit::uninit(); ANCILLARY_BYTES], [0]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(&mut byte)];
    // Each signal starts the socket's own time-out again.
    let start = Instant::now();
    retry_on_intr(|| match start.elapsed() < TIMEOUT {
        true => rustix::net::recvmsg(stream, into, &mut attached, RecvFlags::CMSG_CLOEXEC),
        false => Err(Errno::TIMEDOUT),
    })?;
    let mut files = Vec::new();
    for message in attached.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    if files.len() == batch.len() { Ok(files) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
