//! Seeded training jobs that run on the simulator, so that the truth about any answer can be had.

use oorandom::Rand64;
use vramsim_core::{Allocator, Block, DeviceId, Error, Settings, Stream};
use vramsim_sim::SimDevice;
use vramsim_traces::{Recorder, Snapshot};

const GPU: DeviceId = DeviceId(0);
const SIDE_STREAM: Stream = Stream(7);
const KIB: u64 = 1 << 10;

/// Weights, and steps whose inputs differ in length.
pub struct GeneratedJob {
    weights: Vec<u64>,
    /// The bytes of each layer's output and scratch block, for one token.
    layers: Vec<[u64; 2]>,
    /// The tokens in one sample of each step, and the size of a block that the step keeps.
    steps: Vec<[u64; 2]>,
    input_stream: Stream,
}

/// How to run a job.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub conf: &'a str,
    pub limit: Option<u64>,
    pub batch: u64,
    /// Whether a step that runs out of memory is skipped. Otherwise the job ends there.
    pub catches_ooms: bool,
    pub max_events: usize,
}

pub const AS_IT_IS: Setup<'static> =
    Setup { conf: "", limit: None, batch: 4, catches_ooms: false, max_events: usize::MAX };

/// What a run did.
pub struct RealRun {
    pub snapshot: Snapshot,
    /// How many requests were met before the first that failed.
    pub first_failure: Option<u64>,
    pub peak_reserved: u64,
    pub peak_requested: u64,
}

impl GeneratedJob {
    pub fn new(seed: u64) -> Self {
        let mut random = Rand64::new(seed.into());
        let mut pick = |low, high| random.rand_range(low..high);
        let (layers, steps) = (pick(2, 5), pick(3, 6));
        Self {
            weights: (0..layers).map(|_| pick(500, 90_000) * KIB).collect(),
            layers: (0..layers).map(|_| [pick(4, 48) * KIB, pick(1, 96) * KIB]).collect(),
            steps: (0..steps).map(|_| [pick(200, 1000), pick(1100, 9000) * KIB]).collect(),
            input_stream: if seed.is_multiple_of(3) { SIDE_STREAM } else { Stream::DEFAULT },
        }
    }

    pub fn run(&self, setup: Setup<'_>) -> RealRun {
        let sim = SimDevice::builder().undeclared_uses(true).devices([80 << 30]).build();
        sim.adopt_stream(GPU.stream(SIDE_STREAM)).unwrap();
        let allocator = Allocator::new(sim, Settings::parse(setup.conf).unwrap()).unwrap();
        allocator.set_limit(GPU, setup.limit).unwrap();
        let mut recorder = Recorder::default();
        recorder.record(&allocator, setup.max_events).unwrap();
        let (mut met, mut first_failure) = (0, None);
        let mut allocate = |size_bytes, stream| {
            let block = allocator.allocate(size_bytes, GPU.stream(stream));
            match &block {
                Ok(_) => met += 1,
                Err(Error::OutOfMemory(_)) => first_failure = first_failure.or(Some(met)),
                Err(other) => panic!("{other}"),
            }
            block.ok()
        };
        let mut held = Vec::new();
        self.train(setup, &mut allocate, &mut held);
        let stats = allocator.stats(GPU).unwrap();
        RealRun {
            snapshot: recorder.snapshot(&allocator, setup.conf).unwrap(),
            first_failure,
            peak_reserved: stats.reserved_bytes.all.peak,
            peak_requested: stats.requested_bytes.all.peak,
        }
    }

    fn train(
        &self,
        setup: Setup<'_>,
        allocate: &mut impl FnMut(u64, Stream) -> Option<Block<SimDevice>>,
        held: &mut Vec<Block<SimDevice>>,
    ) -> Option<()> {
        for &size_bytes in &self.weights {
            held.push(allocate(size_bytes, Stream::DEFAULT)?);
        }
        for &[length, kept_bytes] in &self.steps {
            let tokens = setup.batch * length;
            let mut step = || {
                let mut outputs = vec![allocate(tokens * 8 * KIB, self.input_stream)?];
                for &[output_bytes, scratch_bytes] in &self.layers {
                    let _scratch = allocate(tokens * scratch_bytes, Stream::DEFAULT)?;
                    outputs.push(allocate(tokens * output_bytes, Stream::DEFAULT)?);
                }
                held.push(allocate(kept_bytes, Stream::DEFAULT)?);
                for &size_bytes in self.weights.iter().rev() {
                    let _gradient = allocate(size_bytes, Stream::DEFAULT)?;
                    outputs.pop();
                }
                Some(())
            };
            step().or(setup.catches_ooms.then_some(()))?;
        }
        Some(())
    }
}
