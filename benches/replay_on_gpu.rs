//! Runs recordings' requests on a GPU: `replay_on_gpu SNAPSHOT…`.
//!
//! For each it times the allocator under expandable segments and under `compact`, with no kernels.
//! That is the time in the driver, events and waits included, and our own bookkeeping as well. Then
//! it runs `compact` again with every block filled and verified, and sets the memory that the driver
//! says is taken beside what the simulator predicted. It fails if they differ or a pattern is wrong.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use vramsim_core::device::{Access, AccessKind, CurrentDevice, Workbench};
use vramsim_core::{Allocator, Block, DeviceApi, DeviceId, DeviceStream, Settings};
use vramsim_gpu::CudaDevice;
use vramsim_replay::{Program, Step, Trial, replay};

const DEVICE: DeviceId = DeviceId(0);
const MIB: u64 = 1 << 20;
/// Page tables and the timing of other streams move the driver's count by less than this.
const TOLERANCE: f64 = 0.01;

struct Player {
    allocator: Allocator<CudaDevice>,
    checks_data: bool,
    /// By the recording's handle. `None` stands for the streams that it does not name.
    streams: BTreeMap<Option<u64>, DeviceStream>,
    /// By slot, each with its pattern.
    blocks: BTreeMap<u32, (Block<CudaDevice>, u32)>,
    in_allocator: Duration,
    least_free_bytes: u64,
}

impl Player {
    fn new(driver: &CudaDevice, conf: &str, checks_data: bool) -> Result<Self> {
        let allocator = Allocator::new(driver.on_same_contexts(), Settings::parse(conf)?)?;
        let (streams, blocks, in_allocator) = Default::default();
        Ok(Self {
            allocator,
            checks_data,
            streams,
            blocks,
            in_allocator,
            least_free_bytes: u64::MAX,
        })
    }

    fn stream(&mut self, name: Option<u64>) -> Result<DeviceStream> {
        if !self.streams.contains_key(&name) {
            self.streams.insert(name, DEVICE.stream(self.allocator.driver().create_stream()?));
        }
        Ok(self.streams[&name])
    }

    fn timed<T>(&mut self, call: impl FnOnce(&Allocator<CudaDevice>) -> T) -> T {
        let start = Instant::now();
        let result = call(&self.allocator);
        self.in_allocator += start.elapsed();
        result
    }

    fn launch(&self, block: &Block<CudaDevice>, kind: AccessKind, on: DeviceStream) -> Result<()> {
        let access = Access { address: block.address(), size_bytes: block.size_bytes(), kind };
        if self.checks_data {
            self.allocator.driver().launch(on.stream, &[access])?;
        }
        Ok(())
    }

    fn step(&mut self, step: &Step, word: u32) -> Result<()> {
        match *step {
            Step::Allocate { block: Some(slot), size_bytes, stream, .. } => {
                let on = self.stream(Some(stream.0))?;
                let block = self.timed(|allocator| allocator.allocate(size_bytes, on))?;
                self.launch(&block, AccessKind::Fill(word), on)?;
                self.blocks.insert(slot.0, (block, word));
                if self.checks_data {
                    let free_bytes = self.allocator.driver().memory_info()?.free_bytes;
                    self.least_free_bytes = self.least_free_bytes.min(free_bytes);
                }
            }
            Step::Free { block, after } => {
                let (block, word) = self.blocks.remove(&block.0).context("it begins mid-run")?;
                self.launch(&block, AccessKind::Verify(word), block.stream())?;
                if after.is_some() {
                    let user = self.stream(None)?;
                    self.timed(|_| block.record_stream(user))?;
                }
                self.timed(|_| block.free())?;
                // Other streams keep up, as in the trial that this is compared with.
                if after.is_some() {
                    let user = self.stream(None)?;
                    self.allocator.driver().synchronize_stream(user.stream)?;
                }
            }
            Step::EmptyCache => self.timed(Allocator::empty_cache)?,
            _ => {}
        }
        Ok(())
    }

    /// Returns the most memory that the driver said was taken, if data is checked.
    fn play(&mut self, program: &Program) -> Result<u64> {
        // Streams and the kernels take memory of their own, so they come before the count.
        for entry in &program.entries {
            if let Step::Allocate { stream, .. } = entry.step {
                self.stream(Some(stream.0))?;
            }
        }
        let side = self.stream(None)?;
        self.allocator.driver().launch(side.stream, &[])?;
        let before_bytes = self.allocator.driver().memory_info()?.free_bytes;
        (1..).zip(&program.entries).try_for_each(|(word, entry)| self.step(&entry.step, word))?;
        for (block, word) in self.blocks.values() {
            self.launch(block, AccessKind::Verify(*word), block.stream())?;
        }
        self.allocator.driver().synchronize_device()?;
        ensure!(!self.allocator.driver().take_mismatch()?, "a block lost its pattern");
        Ok(before_bytes.saturating_sub(self.least_free_bytes))
    }
}

fn measure(driver: &CudaDevice, path: &str) -> Result<bool> {
    let snapshot = vramsim_traces::read_path(path, drop)?;
    let program =
        replay(&snapshot, DEVICE, &Default::default())?.context("it has no history")?.program;
    let time_ms = |conf| -> Result<f64> {
        let mut player = Player::new(driver, conf, false)?;
        player.play(&program).map(|_| player.in_allocator.as_secs_f64() * 1e3)
    };
    let (expandable_ms, compact_ms) =
        (time_ms("expandable_segments:True")?, time_ms("backend:compact")?);
    let held_bytes = Player::new(driver, "backend:compact", true)?.play(&program)?;
    let mut trial = Trial::new(Settings::parse("backend:compact")?);
    (trial.seed, trial.capacity_bytes) =
        (Trial::PROMPT_SEED, Some(driver.memory_info()?.total_bytes));
    let predicted_bytes = trial.run(&program)?.stats.reserved_bytes.all.peak;
    let (name, held, predicted) =
        (path.rsplit('/').next().unwrap_or(path), held_bytes / MIB, predicted_bytes / MIB);
    println!("{name:40} {expandable_ms:10.1} {compact_ms:10.1} {held:9} {predicted:9}");
    Ok((held_bytes as f64 / predicted_bytes as f64 - 1.0).abs() <= TOLERANCE)
}

fn main() -> Result<()> {
    let paths: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    ensure!(!paths.is_empty(), "name the snapshots to run");
    let driver = CudaDevice::new()?;
    #[allow(unsafe_code, reason = "the driver's boundary")]
    // SAFETY: the kernels write only to blocks that the allocator has handed out.
    let driver = unsafe { driver.with_test_kernels() };
    driver.set_current_device(CurrentDevice::Device(DEVICE))?;
    println!(
        "{}\n{:40} {:>10} {:>10} {:>9} {:>9}",
        driver.describe()?,
        "",
        "expandable",
        "compact",
        "held",
        "predicted"
    );
    println!("{:40} {:>10} {:>10} {:>9} {:>9}", "", "ms", "ms", "MiB", "MiB");
    let mut all_agree = true;
    for path in &paths {
        all_agree &= measure(&driver, path).with_context(|| path.clone())?;
    }
    ensure!(all_agree, "the driver's count is not the predicted one");
    Ok(())
}
