//! Runs recordings' requests on a GPU: `replay_on_gpu SNAPSHOT…`.
//!
//! For each it times the allocator under expandable segments and under `compact`, with no kernels.
//! That is the time in the driver, events and waits included, and our own bookkeeping as well. Then
//! it runs `compact` again with every block filled and verified, and compares the memory that the
//! driver counts with the simulator's prediction. It fails if they differ or a pattern is wrong.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use vramsim_core::device::{Access, AccessKind, CurrentDevice, Workbench};
use vramsim_core::{Allocator, DeviceApi, Settings};
use vramsim_gpu::CudaDevice;
use vramsim_replay::{DEVICE, DeviceStreams, Interpreter, Program, Step, Trial, replay};

const MIB: u64 = 1 << 20;
/// Page tables and the timing of other streams move the driver's count by less than this.
const TOLERANCE: f64 = 0.01;

type Gpu = Interpreter<CudaDevice, DeviceStreams>;

fn start(driver: &CudaDevice, conf: &str, program: &Program) -> Result<Gpu> {
    ensure!(program.start.is_empty(), "it begins mid-run");
    let allocator = Allocator::new(driver.on_same_contexts(), Settings::parse(conf)?)?;
    let recorded = program.entries.iter().filter_map(|entry| match entry.step {
        Step::Allocate { stream, .. } => Some(stream),
        _ => None,
    });
    let streams = DeviceStreams::new(allocator.driver(), recorded.collect::<BTreeSet<_>>().len())?;
    Ok(Interpreter::new(allocator, streams, program))
}

/// The steps to run. The settings are the benchmark's, and other streams always keep up.
fn steps(program: &Program) -> impl Iterator<Item = &Step> {
    let steps = program.entries.iter().map(|entry| &entry.step);
    steps.filter(|step| !matches!(step, Step::Finish(_) | Step::SetExpandable(_)))
}

fn milliseconds_in_allocator(driver: &CudaDevice, conf: &str, program: &Program) -> Result<f64> {
    let (mut gpu, mut total) = (start(driver, conf, program)?, Duration::ZERO);
    for step in steps(program) {
        let start = Instant::now();
        gpu.run(step)?;
        total += start.elapsed();
        if let Step::Free { after: Some(work), .. } = *step {
            gpu.run(&Step::Finish(work))?;
        }
    }
    ensure!(gpu.failures == 0, "it does not fit");
    Ok(total.as_secs_f64() * 1e3)
}

/// Fills and verifies every block, and returns the most memory that the driver said was taken.
fn checked_peak_bytes(driver: &CudaDevice, program: &Program) -> Result<u64> {
    let mut gpu = start(driver, "backend:compact", program)?;
    let (allocator, mut checks) = (gpu.allocator.clone(), HashMap::new());
    let (device, settings) = (allocator.driver(), allocator.settings()?);
    // Streams and the kernels take memory of their own, so they come before the count.
    device.launch(device.create_stream()?, &[])?;
    let before_bytes = device.memory_info()?.free_bytes;
    let mut least_free_bytes = before_bytes;
    for (word, step) in (1..).zip(steps(program)) {
        if let Step::Free { block, .. } = step
            && let Some((stream, check)) = checks.remove(block)
        {
            device.launch(stream, &[check])?;
        }
        gpu.run_promptly(step)?;
        if let Step::Allocate { block: Some(block), size_bytes, stream, .. } = *step {
            let address = gpu.address(block).context("it does not fit")?;
            let (stream, size_bytes) =
                (gpu.streams.get(stream), settings.rounded_bytes(size_bytes));
            let access = |kind| Access { address, size_bytes, kind };
            device.launch(stream, &[access(AccessKind::Fill(word))])?;
            checks.insert(block, (stream, access(AccessKind::Verify(word))));
            least_free_bytes = least_free_bytes.min(device.memory_info()?.free_bytes);
        }
    }
    checks.into_values().try_for_each(|(stream, check)| device.launch(stream, &[check]))?;
    device.synchronize_device()?;
    ensure!(!device.take_mismatch()?, "a block lost its pattern");
    Ok(before_bytes - least_free_bytes)
}

fn measure(driver: &CudaDevice, path: &str) -> Result<bool> {
    let snapshot = vramsim_traces::read_path(path, drop)?;
    let program =
        replay(&snapshot, DEVICE, &Default::default())?.context("it has no history")?.program;
    let time_ms = |conf| milliseconds_in_allocator(driver, conf, &program);
    let (expandable_ms, compact_ms) =
        (time_ms("expandable_segments:True")?, time_ms("backend:compact")?);
    let held_bytes = checked_peak_bytes(driver, &program)?;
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
    println!("{}", driver.describe()?);
    println!("{:40} {:>10} {:>10} {:>9} {:>9}", "", "expandable", "compact", "held", "predicted");
    println!("{:40} {:>10} {:>10} {:>9} {:>9}", "", "ms", "ms", "MiB", "MiB");
    let mut all_agree = true;
    for path in &paths {
        all_agree &= measure(&driver, path).with_context(|| path.clone())?;
    }
    ensure!(all_agree, "the driver's count is not the predicted one");
    Ok(())
}
