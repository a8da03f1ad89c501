//! Runs a program's steps through the allocator, on the simulated device.

use std::collections::BTreeSet;

use vramsim_core::device::{CurrentDevice, DeviceApi, DeviceError, Workbench};
use vramsim_core::{
    Allocator, Backend, DeviceId, DeviceStream, Error, Event, PoolId, PoolOptions, Request, Result,
    Route, Settings, Stream,
};

use super::program::{Layout, Program, Slot, Step, Work};
use vramsim_sim::{Progress, SimDevice, SimDeviceBuilder};

/// Where the recorded device's memory is simulated, whatever its index was.
pub(super) const DEVICE: DeviceId = DeviceId(0);
/// Runs the work that delays frees. On [`DEVICE`], each release would wait for it and so end it.
const WORK_DEVICE: DeviceId = DeviceId(1);

/// What the world outside the allocator decided during one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct DriverAnswer {
    /// The address of the segment or address range, if a new one is asked for.
    pub address: Option<u64>,
    /// The most that the driver lets the allocator hold.
    pub capacity_bytes: Option<u64>,
}

pub(super) struct Runner {
    pub allocator: Allocator<SimDevice>,
    total_bytes: u64,
    no_split_pools: BTreeSet<PoolId>,
    /// By slot; 0 where the request failed.
    addresses: Vec<u64>,
    open_scopes: usize,
    /// Streams of finished work. A parked free may still need one to record its event on.
    finished: BTreeSet<Work>,
    /// How many requests have failed, those for the start state included.
    pub failures: u64,
    uses_streams: bool,
}

/// No recorded stream has a handle this high.
fn stream_of(work: Work) -> DeviceStream {
    WORK_DEVICE.stream(Stream(1 << 63 | work.0))
}

impl Runner {
    /// A runner in the state in which the program's history began.
    pub fn new(
        program: &Program,
        settings: Settings,
        total_bytes: u64,
        capacity_bytes: Option<u64>,
    ) -> Result<Self> {
        let mut runner = Self::empty(SimDevice::builder(), program, settings, total_bytes)?;
        runner.set_capacity(capacity_bytes);
        runner.start(program, true)?;
        runner.allocator.record_history(DEVICE, usize::MAX)?;
        Ok(runner)
    }

    /// A runner that holds nothing yet.
    pub fn empty(
        machine: SimDeviceBuilder,
        program: &Program,
        settings: Settings,
        total_bytes: u64,
    ) -> Result<Self> {
        // Other back ends queue work on the program's own streams, whose pace was not recorded.
        let uses_streams = settings.backend() != Backend::Native;
        let machine =
            machine.progress(if uses_streams { Progress::Immediate } else { Progress::Manual });
        let sim = machine.devices([total_bytes, 0]).build();
        sim.set_current_device(CurrentDevice::Device(WORK_DEVICE))?;
        Ok(Self {
            allocator: Allocator::new(sim, settings)?,
            total_bytes,
            no_split_pools: program.no_split_pools.clone(),
            addresses: Vec::new(),
            open_scopes: 0,
            finished: BTreeSet::new(),
            failures: 0,
            uses_streams,
        })
    }

    /// Takes the blocks that the history began with: as they lay, or by asking for each.
    pub fn start(&mut self, program: &Program, keeps_layout: bool) -> Result<()> {
        for segment in &program.start {
            if keeps_layout {
                self.rebuild(segment.base, &segment.layout)?;
            } else {
                self.request_instead(&segment.layout)?;
            }
        }
        for &(block, work) in &program.start_pending {
            self.free(block, Some(work))?;
        }
        self.allocator.reset_accumulated_stats(DEVICE)?;
        self.allocator.reset_peak_stats(DEVICE)
    }

    pub fn duplicate(&self) -> Result<Self> {
        Ok(Self {
            allocator: self.allocator.raw().duplicate_onto(self.sim().duplicate())?,
            no_split_pools: self.no_split_pools.clone(),
            addresses: self.addresses.clone(),
            finished: self.finished.clone(),
            ..*self
        })
    }

    /// Sets the most that the driver lets the allocator hold.
    pub fn set_capacity(&self, capacity_bytes: Option<u64>) {
        let outside_bytes =
            capacity_bytes.map_or(0, |bytes| self.total_bytes.saturating_sub(bytes));
        self.sim().set_outside_bytes(DEVICE, outside_bytes);
    }

    /// Appends the events that the steps so far have caused.
    pub fn drain_events(&self, events: &mut Vec<Event>) -> Result<()> {
        self.allocator.drain_history(DEVICE, events)
    }

    /// Runs one step. A request that does not fit is an outcome, not an error.
    #[inline]
    pub fn run(&mut self, step: &Step, answer: DriverAnswer) -> Result<()> {
        match *step {
            Step::Allocate { block, size_bytes, stream, stack } => {
                let request = Request::new(size_bytes, DEVICE.stream(stream)).tagged(stack);
                self.answering(answer, |runner| runner.allocate(block, request))?;
                self.destroy_finished_streams()
            }
            Step::Free { block, after } => self.free(block, after),
            Step::Finish(work) => {
                self.sim().adopt_stream(stream_of(work))?;
                self.finished.insert(work);
                Ok(self.sim().finish_stream(stream_of(work))?)
            }
            Step::PollFrees => self.allocator.poll_frees(DEVICE),
            Step::EmptyCache => self.allocator.empty_cache(),
            Step::EnterPool(pool) => {
                self.hold(pool)?;
                self.open_scopes += 1;
                self.allocator.raw().begin_scope(
                    DEVICE,
                    pool,
                    Route::Thread(self.sim().thread_id()),
                )
            }
            Step::LeavePool(pool) => {
                self.open_scopes -= 1;
                self.allocator.raw().end_scope(DEVICE, pool)
            }
            Step::ReleasePool(pool) => {
                self.hold(pool)?;
                self.allocator.raw().release_pool(pool)
            }
            Step::EmptyPool(pool) => self.allocator.raw().empty_pool(pool),
            Step::Restore(ref layout) => self.restore(layout),
            Step::SetExpandable(true) => self.allocator.merge_settings("expandable_segments:True"),
            Step::SetExpandable(false) => {
                self.allocator.merge_settings("expandable_segments:False")
            }
        }
    }

    pub fn sim(&self) -> &SimDevice {
        self.allocator.driver()
    }

    fn answering<T>(&mut self, answer: DriverAnswer, call: impl FnOnce(&mut Self) -> T) -> T {
        answer.address.inspect(|&address| self.sim().place_next(DEVICE, address));
        answer.capacity_bytes.inspect(|_| self.set_capacity(answer.capacity_bytes));
        let result = call(self);
        answer.address.inspect(|_| self.sim().clear_placement(DEVICE));
        answer.capacity_bytes.inspect(|_| self.set_capacity(None));
        result
    }

    fn allocate(&mut self, block: Option<Slot>, request: Request) -> Result<()> {
        if self.uses_streams && request.stream.stream != Stream::DEFAULT {
            self.sim().adopt_stream(request.stream)?;
        }
        let address = match self.allocator.raw().allocate(request) {
            Err(Error::OutOfMemory(_)) => {
                self.failures += 1;
                0
            }
            other => other?.address,
        };
        match block {
            Some(block) => *self.address_of(block) = address,
            None => self.allocator.raw().free(DEVICE, address)?,
        }
        Ok(())
    }

    fn free(&mut self, block: Slot, after: Option<Work>) -> Result<()> {
        let address = std::mem::take(self.address_of(block));
        if let Some(user) = after.map(stream_of).filter(|_| address != 0) {
            self.sim().adopt_stream(user)?;
            self.sim().hold_stream(user.stream)?;
            self.allocator.raw().record_stream(DEVICE, address, user)?;
        }
        self.allocator.raw().free(DEVICE, address)
    }

    fn address_of(&mut self, block: Slot) -> &mut u64 {
        let index = block.0 as usize;
        if index >= self.addresses.len() {
            self.addresses.resize(index + 1, 0);
        }
        &mut self.addresses[index]
    }

    fn destroy_finished_streams(&mut self) -> Result<()> {
        while self.open_scopes == 0
            && let Some(work) = self.finished.pop_last()
        {
            self.sim().destroy_stream(stream_of(work).stream)?;
        }
        Ok(())
    }

    /// Creates the pool, unless it is the default one or is held already.
    fn hold(&self, pool: PoolId) -> Result<()> {
        let options = PoolOptions::default().no_split(self.no_split_pools.contains(&pool));
        match self.allocator.raw().create_pool(pool, options) {
            Err(Error::PoolExists(_)) => Ok(()),
            other => other,
        }
    }

    fn rebuild(&mut self, base: u64, layout: &Layout) -> Result<()> {
        layout.runs.first().map_or(Ok(()), |run| self.hold(run.pool))?;
        let answer = DriverAnswer { address: Some(base), capacity_bytes: None };
        let placed = self.answering(answer, |runner| {
            runner.allocator.raw().rebuild_segment(DEVICE, base, &layout.runs)
        });
        let placed = match placed {
            // Other settings have other pages, and a smaller device may not have the room.
            Err(Error::BadLayout { .. } | Error::Device(DeviceError::OutOfMemory)) => {
                return self.request_instead(layout);
            }
            other => other?,
        };
        for &(block, address) in &layout.blocks {
            *self.address_of(block) = placed + (address - base);
        }
        Ok(())
    }

    fn restore(&mut self, layout: &Layout) -> Result<()> {
        let Some(pool) = layout.runs.first().map(|run| run.pool) else { return Ok(()) };
        self.hold(pool)?;
        // A restore frees whatever the pool holds, which would leave names dangling here. The
        // recording shows those frees, so they have all been steps of their own.
        let is_idle = self.allocator.raw().checkpoint_pool(DEVICE, pool).is_ok_and(|segments| {
            let mut blocks = segments.iter().flat_map(|segment| &segment.blocks);
            blocks.all(|block| block.state == vramsim_core::BlockState::Free)
        });
        if is_idle && self.allocator.raw().restore_pool(DEVICE, pool, &layout.runs).is_ok() {
            for &(block, address) in &layout.blocks {
                *self.address_of(block) = address;
            }
            return Ok(());
        }
        self.request_instead(layout)
    }

    /// Asks for a layout's blocks one by one, where the layout itself cannot be had.
    fn request_instead(&mut self, layout: &Layout) -> Result<()> {
        let pool = layout.runs.first().map(|run| run.pool).filter(|pool| pool.is_private());
        pool.map_or(Ok(()), |pool| self.run(&Step::EnterPool(pool), DriverAnswer::default()))?;
        let mut names = layout.blocks.iter().peekable();
        for run in &layout.runs {
            for block in &run.blocks {
                if let Some(&(name, _)) = names.next_if(|&&(_, address)| address == block.address) {
                    let request = Request::new(block.requested_bytes, DEVICE.stream(run.stream));
                    self.allocate(Some(name), request.tagged(block.tag))?;
                }
            }
        }
        pool.map_or(Ok(()), |pool| self.run(&Step::LeavePool(pool), DriverAnswer::default()))
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // Nothing else sees this driver, so the allocator need not return its memory call by call.
        self.sim().shut_down();
    }
}
