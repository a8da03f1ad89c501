//! Streams for running a program on a real device.

use vramsim_core::device::Workbench;
use vramsim_core::{DeviceStream, Result, Stream};

use crate::interpreter::{DEVICE, Streams};
use crate::program::Work;

/// A fixed set of streams that the recorded ones share in turn, and one more for delaying frees.
#[derive(Clone, Debug)]
pub struct DeviceStreams {
    /// In the order of their handles, which is the order in which the allocator releases memory.
    streams: Vec<Stream>,
    work: Stream,
    /// The recorded streams, as they appear.
    recorded: Vec<Stream>,
}

impl DeviceStreams {
    /// Creates streams on the current device: `count` for requests, or one if that is 0.
    pub fn new(driver: &impl Workbench, count: usize) -> Result<Self> {
        let streams = (0..count.max(1)).map(|_| driver.create_stream());
        let mut streams = streams.collect::<Result<Vec<_>, _>>()?;
        streams.sort_unstable();
        Ok(Self { streams, work: driver.create_stream()?, recorded: Vec::new() })
    }

    /// The stream that stands for a recorded one.
    pub fn get(&mut self, recorded: Stream) -> Stream {
        let index = self.recorded.iter().take_while(|&&known| known != recorded).count();
        self.recorded.extend((index == self.recorded.len()).then_some(recorded));
        self.streams[index % self.streams.len()]
    }
}

impl<D: Workbench> Streams<D> for DeviceStreams {
    fn for_request(&mut self, _: &D, recorded: Stream) -> Result<Stream> {
        Ok(self.get(recorded))
    }

    fn start_work(&mut self, _: &D, _: Work) -> Result<DeviceStream> {
        Ok(DEVICE.stream(self.work))
    }

    fn finish_work(&mut self, driver: &D, _: Work) -> Result<()> {
        Ok(driver.synchronize_stream(self.work)?)
    }
}
