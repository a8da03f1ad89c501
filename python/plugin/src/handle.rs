//! The bytes that stand for a tensor's pages in another process.
//!
//! They are PyTorch's format for an expandable segment, so that its own allocator can open them.
//! It ignores what follows the descriptors, where ours finds the sender's socket.
//!
//! ```text
//!  version  'e'  pid: u64  page size: u64  count: u64  [handle type: u64]  count × i32 │ ours
//! ```

use vramsim_core::TorchVersion;
use vramsim_gpu::SharedPages;

/// From this release on the version is 3, and the header has a handle type.
const TYPED_SINCE: TorchVersion = TorchVersion::new(2, 13);
const FILE_DESCRIPTOR_TYPE: u64 = 1;
const MARK: &[u8; 8] = b"vramsim1";

/// The length is never a multiple of four, so never the 64 bytes of a legacy handle.
pub(crate) fn write(shared: &SharedPages, page_bytes: u64, version: TorchVersion) -> Vec<u8> {
    let is_typed = version >= TYPED_SINCE;
    let header = [shared.process.into(), page_bytes, shared.descriptors.len() as u64];
    let header = header.into_iter().chain(is_typed.then_some(FILE_DESCRIPTOR_TYPE));
    let mut handle = vec![2 + u8::from(is_typed), b'e'];
    handle.extend(header.flat_map(u64::to_le_bytes));
    handle.extend(shared.descriptors.iter().flat_map(|descriptor| descriptor.to_le_bytes()));
    handle.extend([&shared.newest.to_le_bytes()[..], &shared.ticket, MARK].concat());
    handle
}

/// The pages and their size, if our allocator wrote the handle.
pub(crate) fn read(handle: &[u8]) -> Option<(SharedPages, u64)> {
    let (theirs, &ticket) = handle.strip_suffix(MARK)?.split_last_chunk()?;
    let (theirs, &newest) = theirs.split_last_chunk()?;
    let word =
        |index: usize| Some(u64::from_le_bytes(*theirs.get(2 + 8 * index..)?.first_chunk()?));
    let list_bytes = usize::try_from(word(2)?).ok()?.checked_mul(4)?;
    let list = theirs[theirs.len().checked_sub(list_bytes)?..].as_chunks().0;
    let descriptors = list.iter().copied().map(i32::from_le_bytes).collect();
    let (process, newest) = (word(0)? as u32, u64::from_le_bytes(newest));
    Some((SharedPages { process, descriptors, newest, ticket }, word(1)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_version_reads_back_and_a_cut_one_does_not() {
        let shared =
            SharedPages { process: 3, descriptors: vec![1024, 7], newest: 9, ticket: [5; 32] };
        for (minor, version, header_bytes) in [(12, 2, 26), (13, 3, 34)] {
            let handle = write(&shared, 4 << 20, TorchVersion::new(2, minor));
            assert_eq!((handle[0], &handle[header_bytes..][..4]), (version, &[0, 4, 0, 0][..]));
            assert_eq!(read(&handle), Some((shared.clone(), 4 << 20)));
            assert!((0..handle.len()).all(|length| read(&handle[..length]).is_none()));
        }
    }
}
