//! One workload on the device and on the simulator in lockstep. Given the addresses that the
//! driver chose, the allocator must make the same decisions on both.

use std::sync::Arc;

use oorandom::Rand32;
use vramsim_core::device::{CurrentDevice, DeviceError, Workbench};
use vramsim_core::{Action, Allocator, Backend, DeviceApi, Event, Stream, Tag};
use vramsim_replay::{self as replay, DeviceStreams, Interpreter, Program, Slot, Step, Work};
use vramsim_sim::SimDevice;

use crate::case::{BACK_ENDS, DEVICE, Fixture, MIB, Outcome, Stop, TestCase, ensure};
use crate::modes::MODES;
use crate::tested::{Device, Mode, TestDevice};

macro_rules! recordings {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!(env!("SAMPLES_FOLDER"), "/", $name, ".pickle.xz")))),*]
    };
}

/// Each has a link in `embedded/samples`.
const RECORDINGS: [(&str, &[u8]); 4] = recordings!(
    "cudnn_benchmark.cap2g",
    "experts.small_card_expandable",
    "graphs_and_pools.default",
    "prefetch_streams.default"
);
/// Settings that change `native`'s decisions, and so are worth a seeded workload each.
const MORE_SETTINGS: [(&str, &str); 3] = [
    ("split", "max_split_size_mb:32"),
    ("collection", "garbage_collection_threshold:0.6"),
    ("rounding", "roundup_power2_divisions:4"),
];
const STREAMS: usize = 4;
const SEEDED_LIMIT_BYTES: u64 = 700 * MIB;
/// Low enough that any real card has it, and that the larger recordings run out.
const RECORDED_LIMIT_BYTES: u64 = 3 << 30;

pub(crate) fn cases() -> impl Iterator<Item = TestCase> {
    let recorded = RECORDINGS.into_iter().flat_map(|(name, file)| {
        // Guard mode makes six driver calls for each block, and the seeded workload covers it.
        let back_ends = BACK_ENDS.into_iter().filter(|&(back_end, _)| back_end != "guarded");
        back_ends.map(move |(back_end, settings)| {
            TestCase::new(format!("twins/{name}/{back_end}"), move |device| {
                let steps =
                    recorded_steps(file).map_err(|error| Stop::Failed(error.to_string()))?;
                compare(&fixture(device, settings, Mode::Own)?, RECORDED_LIMIT_BYTES, &steps)
            })
        })
    });
    let own = BACK_ENDS.into_iter().chain(MORE_SETTINGS);
    let own = own.map(|(name, settings)| (name.to_owned(), settings, Mode::Own));
    let others = MODES.into_iter().filter(|&(_, mode)| mode != Mode::Own);
    let others = others.map(|(name, mode)| (format!("compact_{name}"), "backend:compact", mode));
    recorded.chain((0..).zip(own.chain(others)).map(|(seed, (name, settings, mode))| {
        TestCase::new(format!("twins/seeded/{name}"), move |device| {
            compare(&fixture(device, settings, mode)?, SEEDED_LIMIT_BYTES, &seeded_steps(seed))
        })
    }))
}

/// A GPU takes a moment even to pass an event, and `compact` decides by what it finds finished.
fn fixture(device: Device, settings: &str, mode: Mode) -> Outcome<Fixture> {
    let mut device = TestDevice::new(device, None);
    (device.mode, device.waits_before_queries) = (mode, true);
    Fixture::on(device, settings)
}

fn recorded_steps(file: &[u8]) -> Result<Vec<Step>, Box<dyn std::error::Error>> {
    let replayed = replay::replay(&vramsim_traces::read(file, drop)?, DEVICE, &Default::default())?;
    let entries = replayed.ok_or("the recording has no history")?.program.entries;
    Ok(entries.into_iter().map(|entry| entry.step).collect())
}

fn seeded_steps(seed: u64) -> Vec<Step> {
    let mut random = Rand32::new(seed);
    let mut below = |bound| random.rand_range(0..bound);
    let mut steps = Vec::new();
    for _ in 0..2000 {
        let (block, stream) = (Slot(below(64)), Stream(below(2).into()));
        let size_bytes = u64::from(512 + below(512)) << below(18);
        steps.push(Step::Free { block, after: (below(8) == 0).then_some(Work(0)) });
        steps.push(Step::Allocate { block: Some(block), size_bytes, stream, stack: Tag::NONE });
        steps.extend((below(300) == 0).then_some(Step::EmptyCache));
    }
    steps
}

fn compare(fixture: &Fixture, limit_bytes: u64, steps: &[Step]) -> Outcome {
    let device = fixture.allocator.driver();
    let event = device.create_event()?;
    let sim = SimDevice::builder()
        .devices([device.memory_info()?.total_bytes])
        .undeclared_uses(device.has_undeclared_uses())
        .device_events(device.record_device_event(event) != Err(DeviceError::Unsupported))
        .build();
    device.destroy_event(event)?;
    sim.set_current_device(CurrentDevice::Device(DEVICE))?;
    let settings = fixture.allocator.settings()?;
    // The driver's own pool chooses its addresses and how much it reserves, so neither is compared.
    let is_placed_by_us = settings.backend() != Backend::CudaMallocAsync;
    let is_guarded = settings.guards_blocks();
    let mut twin = TestDevice::new(Arc::new(sim.clone()), None);
    twin.mode = device.mode;
    let simulated = Allocator::new(twin, settings)?;
    let mut real = start(fixture.allocator.clone(), limit_bytes)?;
    let mut model = start(simulated.clone(), limit_bytes)?;
    for (index, step) in steps.iter().enumerate() {
        let events = play(&mut real, step)?;
        let grew =
            |event: &&Event| matches!(event.action, Action::SegmentAlloc | Action::SegmentMap);
        sim.clear_placement(DEVICE);
        if let Some(growth) = events.iter().find(grew) {
            // A guarded block lies at the end of its pages.
            let offset_bytes = if is_guarded { growth.address % (2 * MIB) } else { 0 };
            sim.place_next(DEVICE, growth.address - offset_bytes);
        }
        let decisions = |events: Vec<Event>| -> Vec<_> {
            let address = |event: &Event| {
                (is_placed_by_us && event.action != Action::Oom).then_some(event.address)
            };
            events.iter().map(|event| (event.action, address(event), event.size_bytes)).collect()
        };
        let (real, model) = (decisions(events), decisions(play(&mut model, step)?));
        ensure(
            real == model,
            format_args!("step {index} gave {real:x?}, and simulated {model:x?}"),
        )?;
    }
    let (real, model) = (fixture.allocator.stats(DEVICE)?, simulated.stats(DEVICE)?);
    ensure(real.allocation.all.allocated > 0, "the workload allocated nothing")?;
    let is_same = real == model || !is_placed_by_us && real.active_bytes == model.active_bytes;
    ensure(is_same, format_args!("the statistics are {real:?}, and simulated {model:?}"))
}

fn start<D: Workbench>(
    allocator: Allocator<D>,
    limit_bytes: u64,
) -> Outcome<Interpreter<D, DeviceStreams>> {
    allocator.set_limit(DEVICE, Some(limit_bytes))?;
    allocator.record_history(DEVICE, usize::MAX)?;
    let streams = DeviceStreams::new(allocator.driver(), STREAMS)?;
    Ok(Interpreter::new(allocator, streams, &Program::default()))
}

/// Returns the step's events. Other streams are waited for at once, so timing decides nothing.
fn play<D: Workbench>(
    side: &mut Interpreter<D, DeviceStreams>,
    step: &Step,
) -> Outcome<Vec<Event>> {
    let mut events = Vec::new();
    side.run_promptly(step)?;
    side.allocator.drain_history(DEVICE, &mut events)?;
    Ok(events)
}
