//! What buffers hold.
//!
//! Copies take effect as they are queued, which gives the right values unless there is a race.

use std::collections::BTreeMap;

use crate::Use;
use crate::device::Work;

/// The leading bytes of each buffer, by its serial. The rest are zero, and so cost the host nothing.
#[derive(Debug, Default)]
pub(super) struct Values(BTreeMap<u64, Vec<u8>>);

impl Values {
    /// A copy begins at the start of its buffers, and only a new buffer is zeroed.
    pub fn apply(&mut self, work: &mut Work<'_>) {
        match work {
            Work::Upload(from, to) => self.write(from, *to),
            Work::Copy(from, to) => self.write(&Vec::from(self.of(*from)), *to),
            Work::Download(from, to) => {
                to.iter_mut().zip(self.of(*from)).for_each(|(byte, &value)| *byte = value);
            }
            Work::Zero(_) | Work::Kernel(..) => {}
        }
    }

    pub fn forget(&mut self, buffer: Use) {
        self.0.remove(&buffer.serial);
    }

    fn of(&self, buffer: Use) -> &[u8] {
        self.0.get(&buffer.serial).map_or(&[], Vec::as_slice)
    }

    fn write(&mut self, leading: &[u8], to: Use) {
        let bytes = self.0.entry(to.serial).or_default();
        bytes.resize(bytes.len().max(leading.len()), 0);
        let written = bytes.iter_mut().take(to.bytes().len());
        written.zip(leading.iter().chain(std::iter::repeat(&0))).for_each(|(old, &new)| *old = new);
    }
}
