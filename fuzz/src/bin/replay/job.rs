//! A small program, recorded on our own allocator so that its snapshot is consistent.

use arbitrary::{Arbitrary, Unstructured};
use vramsim_core::device::{CurrentDevice, Workbench};
use vramsim_core::{
    Allocator, Block, DeviceApi, DeviceId, DeviceStream, Error, Pool, PoolOptions, PoolScope,
    Result, Settings, Stream,
};
use vramsim_sim::SimDevice;
use vramsim_traces::{DetailsId, Recorder, Snapshot};

pub const DEVICE: DeviceId = DeviceId(0);
const MAX_CALLS: usize = 64;
const STREAMS: u8 = 3;

#[derive(Arbitrary, Debug)]
pub struct Job {
    conf: Conf,
    /// In steps of 8 MiB, so that requests often fail.
    capacity: u8,
    /// Events name their pool, as in releases after 2.11.
    records_pools: bool,
    #[arbitrary(with = calls_to_the_end)]
    calls: Vec<Call>,
}

/// A derived `Vec` ends at each item with even odds, which would make nearly every job trivial.
fn calls_to_the_end(input: &mut Unstructured<'_>) -> arbitrary::Result<Vec<Call>> {
    std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary())).take(MAX_CALLS).collect()
}

#[derive(Arbitrary, Debug)]
pub struct Conf {
    expandable: bool,
    max_split: bool,
    collection: bool,
    divisions: bool,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Size {
    Bytes(u16),
    Kibibytes(u16),
    Mebibytes(u8),
    JustBelowPowerOfTwo(u8),
}

/// Indexes wrap around, so that every call means something.
#[derive(Arbitrary, Debug)]
enum Call {
    Allocate { size: Size, stream: u8 },
    Free { block: u8 },
    RecordStream { block: u8, stream: u8 },
    FinishStream { stream: u8 },
    EmptyCache,
    EnterPool { pool: bool },
    LeavePool,
    ReleasePool { pool: bool },
    SetLimit(Option<Size>),
    SetExpandable(bool),
}

impl Conf {
    fn text(&self) -> String {
        let items = [
            self.expandable.then_some("expandable_segments:True"),
            self.max_split.then_some("max_split_size_mb:32"),
            self.collection.then_some("garbage_collection_threshold:0.5"),
            self.divisions.then_some("roundup_power2_divisions:4"),
        ];
        items.into_iter().flatten().collect::<Vec<_>>().join(",")
    }

    pub fn settings(&self) -> Settings {
        Settings::parse(&self.text()).expect("every combination is valid")
    }
}

impl Size {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Bytes(count) => count.into(),
            Self::Kibibytes(count) => u64::from(count) << 10,
            Self::Mebibytes(count) => u64::from(count) << 20,
            Self::JustBelowPowerOfTwo(shift) => u64::MAX >> (shift % 64),
        }
    }
}

impl Job {
    /// Runs the job, and takes a snapshot at its end.
    pub fn record(&self) -> Snapshot {
        self.try_record().expect("only running out of memory can fail")
    }

    fn try_record(&self) -> Result<Snapshot> {
        let mut process = Process::start(self)?;
        let mut recorder = Recorder::default();
        recorder.record(&process.allocator, usize::MAX)?;
        for call in &self.calls {
            match process.run(call) {
                Err(Error::OutOfMemory(_)) => {}
                outcome => outcome?,
            }
        }
        let mut snapshot = recorder.snapshot(&process.allocator, &self.conf.text())?;
        if !self.records_pools {
            snapshot.histories[0].iter_mut().for_each(|event| event.details = DetailsId::NONE);
        }
        Ok(snapshot)
    }
}

struct Process {
    allocator: Allocator<SimDevice>,
    blocks: Vec<Block<SimDevice>>,
    pools: [Option<Pool<SimDevice>>; 2],
    scope: Option<PoolScope<SimDevice>>,
}

fn stream_at(index: u8) -> DeviceStream {
    DEVICE.stream(Stream(u64::from(index % STREAMS) << 12))
}

impl Process {
    fn start(job: &Job) -> Result<Self> {
        let capacity_bytes = (u64::from(job.capacity) + 1) << 23;
        let driver = SimDevice::builder().devices([capacity_bytes]).context_bytes(0).build();
        driver.set_current_device(CurrentDevice::Device(DEVICE))?;
        (1..STREAMS).try_for_each(|index| driver.adopt_stream(stream_at(index)))?;
        let allocator = Allocator::new(driver, job.conf.settings())?;
        Ok(Self { allocator, blocks: Vec::new(), pools: [None, None], scope: None })
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let Self { allocator, blocks, pools, scope } = self;
        let block_at = |index: u8| usize::from(index).checked_rem(blocks.len());
        match *call {
            Call::Allocate { size, stream } => {
                blocks.push(allocator.allocate(size.bytes(), stream_at(stream))?);
            }
            Call::Free { block } => {
                if let Some(index) = block_at(block) {
                    blocks.remove(index).free()?;
                }
            }
            Call::RecordStream { block, stream } => {
                if let Some(index) = block_at(block) {
                    // Queued work keeps the free pending until the stream finishes.
                    allocator.driver().launch(stream_at(stream).stream, &[])?;
                    blocks[index].record_stream(stream_at(stream))?;
                }
            }
            Call::FinishStream { stream } => allocator.driver().finish_stream(stream_at(stream))?,
            Call::EmptyCache => allocator.empty_cache()?,
            Call::EnterPool { pool } => {
                *scope = None;
                let slot = &mut pools[usize::from(pool)];
                let pool = slot
                    .take()
                    .map_or_else(|| allocator.create_pool(PoolOptions::default()), Ok)?;
                *scope = Some(slot.insert(pool).enter(DEVICE)?);
            }
            Call::LeavePool => *scope = None,
            Call::ReleasePool { pool } => pools[usize::from(pool)] = None,
            Call::SetLimit(size) => allocator.set_limit(DEVICE, size.map(Size::bytes))?,
            Call::SetExpandable(true) => allocator.merge_settings("expandable_segments:True")?,
            Call::SetExpandable(false) => allocator.merge_settings("expandable_segments:False")?,
        }
        Ok(())
    }
}
