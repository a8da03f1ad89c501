//! When queued work runs.

use oorandom::Rand32;
use vramsim_core::device::DeviceResult;
use vramsim_core::{DeviceId, Stream};

use super::ILLEGAL_ADDRESS;
use super::streams::{Blocker, Mark, StreamKey, Work};
use super::world::World;

/// How queued work finishes, besides when the host waits for it.
///
/// Time is counted in driver calls. Work always runs in its stream's order, and after the events
/// that the stream waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Only through [`super::SimDevice::finish_stream`] and [`super::SimDevice::advance`].
    Manual,
    /// Before the next call, unless a hold is in its way.
    Immediate,
    /// A little before each call, on streams that the seed picks.
    Seeded {
        /// How many pieces of work finish in 100 calls, on average, while some are ready.
        steps_per_100_calls: u16,
    },
}

#[derive(Clone)]
pub(super) struct Scheduler {
    pub progress: Progress,
    pub random: Rand32,
}

impl Scheduler {
    fn pick(&mut self, count: usize) -> usize {
        // The draw is 32 bits wide on every platform, so a seed means the same on all of them.
        self.random.rand_range(0..u32::try_from(count).unwrap_or(u32::MAX)) as usize
    }
}

impl World {
    /// Runs the work that finishes between two calls.
    pub fn let_time_pass(&mut self) {
        if self.streams.busy().is_empty() {
            return;
        }
        match self.scheduler.progress {
            Progress::Manual => {}
            Progress::Immediate => self.advance(u32::MAX),
            Progress::Seeded { steps_per_100_calls } => {
                let random = &mut self.scheduler.random;
                let hundredths = random.rand_range(0..2 * u32::from(steps_per_100_calls) + 1);
                let steps = (hundredths + random.rand_range(0..100)) / 100;
                self.advance(steps);
            }
        }
    }

    pub fn advance(&mut self, steps: u32) {
        for _ in 0..steps {
            let Some(key) = self.pick_ready_stream() else { return };
            self.run_next(key);
        }
    }

    pub fn query_stream(&mut self, stream: Stream) -> DeviceResult<bool> {
        let key = self.resolve(stream)?;
        self.forbid_in_capture(key)?;
        Ok(self.streams.has_passed(self.streams.end(key)))
    }

    pub fn synchronize_stream(&mut self, stream: Stream) -> DeviceResult<()> {
        let key = self.resolve(stream)?;
        self.forbid_in_capture(key)?;
        self.finish_queue(key);
        self.usable(key.device).map(drop)
    }

    pub fn synchronize_device(&mut self) -> DeviceResult<()> {
        let device = self.active_device()?;
        self.forbid_captures_on(device)?;
        self.wait_for_device(device)
    }

    /// Finishes all of a device's work in a seeded order, and reports a fault in it.
    pub fn wait_for_device(&mut self, device: DeviceId) -> DeviceResult<()> {
        self.usable(device)?;
        let busy = self.streams.busy().iter().copied();
        let mut keys: Vec<_> = busy.filter(|key| key.device == device).collect();
        while !keys.is_empty() {
            let index = self.scheduler.pick(keys.len());
            if self.streams.busy().contains(&keys[index]) {
                self.run_until(self.streams.next(keys[index]));
            } else {
                keys.swap_remove(index);
            }
        }
        self.usable(device).map(drop)
    }

    pub fn finish_queue(&mut self, key: StreamKey) {
        self.run_until(self.streams.end(key));
    }

    /// Runs just the work that `goal` needs, through any holds.
    ///
    /// Only a receive can close a cycle of waits, and it then times out. Chains of waits can be
    /// long, so this keeps its own stack.
    pub fn run_until(&mut self, mut goal: Mark) {
        let mut postponed: Vec<Mark> = Vec::new();
        loop {
            if self.streams.has_passed(goal) {
                let Some(outer) = postponed.pop() else { return };
                goal = outer;
                continue;
            }
            let first = match self.streams.blocker(goal.stream) {
                Some(Blocker::Wait(mark)) => Some(mark),
                Some(Blocker::Send(mark)) => {
                    postponed.iter().all(|outer| outer.stream != goal.stream).then_some(mark)
                }
                _ => None,
            };
            match first {
                Some(mark) => postponed.push(std::mem::replace(&mut goal, mark)),
                None => self.run_next(goal.stream),
            }
        }
    }

    fn pick_ready_stream(&mut self) -> Option<StreamKey> {
        let busy = self.streams.busy();
        if busy.is_empty() {
            return None;
        }
        let first = self.scheduler.pick(busy.len());
        let mut keys = busy[first..].iter().chain(&busy[..first]).copied();
        keys.find(|&key| self.streams.blocker(key).is_none())
    }

    fn run_next(&mut self, key: StreamKey) {
        let Some((work, mark)) = self.streams.pop(key) else { return };
        match work {
            Work::Kernel(device, accesses) => {
                if accesses.iter().all(|access| self.can_reach(device, access)) {
                    accesses.iter().for_each(|access| self.touch(access));
                } else {
                    self.raise_sticky_error(device, ILLEGAL_ADDRESS);
                    // Whoever waits for a graph learns of its fault, wherever the kernel ran.
                    self.raise_sticky_error(key.device, ILLEGAL_ADDRESS);
                }
            }
            Work::Hold | Work::Wait(_) | Work::Receive(..) => {}
            Work::FreeBlock(pool) => self.complete_free(pool, mark),
            Work::FreeGraphMemory(address) => self.complete_graph_free(address),
            Work::EndOfGraph(graph) => self.complete_launch(graph),
        }
    }
}
