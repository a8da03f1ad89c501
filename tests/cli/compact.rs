//! Jobs that ran on vramsim's own allocator.

use serde_json::Value;
use vramsim_core::{Allocator, Block, DeviceId, Error, OutOfMemory, Settings, Stream};
use vramsim_sim::SimDevice;
use vramsim_traces::{DetailsId, Note, Recorder, Snapshot};

use crate::metadata::{add_notes, text};
use crate::support::*;

const COMPACT: &str = "backend:compact";
const GUARD: &str = "backend:compact,guard_blocks:True";
const LIMIT: u64 = 1024 * MIB;

/// Writes a snapshot as PyTorch would under `install()`: its own settings, and no pool on events.
fn write_as_installed(context: &TestContext, mut snapshot: Snapshot, conf: &str) -> String {
    snapshot.settings = Some(Default::default());
    snapshot.histories.iter_mut().flatten().for_each(|event| event.details = DetailsId::NONE);
    add_notes(&mut snapshot, &[("vramsim_conf", text(conf))]);
    context.write_snapshot(&snapshot)
}

/// A job that keeps every other block of `block_bytes`, and then asks for most of its limit.
fn failed_job(conf: &str, block_bytes: u64, max_events: usize) -> (Snapshot, OutOfMemory, u64) {
    let (gpu, sim) = (DeviceId(0), SimDevice::builder().devices([77_000 * MIB]).build());
    let allocator = Allocator::new(sim, Settings::parse(conf).unwrap()).unwrap();
    allocator.set_limit(gpu, Some(LIMIT)).unwrap();
    let mut recorder = Recorder::default();
    recorder.record(&allocator, max_events).unwrap();
    let allocate = |size_bytes| allocator.allocate(size_bytes, gpu.stream(Stream::DEFAULT));
    let blocks: Vec<Block<_>> = (0..400).map(|_| allocate(block_bytes).unwrap()).collect();
    let _kept: Vec<_> = blocks.into_iter().step_by(2).collect();
    let failure = allocate(700 * MIB).err().unwrap();
    let Error::OutOfMemory(error) = failure else { unreachable!("{failure}") };
    let mut snapshot = recorder.snapshot(&allocator, conf).unwrap();
    snapshot.notes.insert("device.0.limit".to_owned(), Note::Integer(LIMIT));
    (snapshot, *error, allocator.stats(gpu).unwrap().reserved_bytes.all.current)
}

fn message(conf: &str, error: &OutOfMemory) -> String {
    let mib = |bytes: u64| format!("{:.2} MiB", bytes as f64 / MIB as f64);
    let allocated_bytes = error.breakdown.allocated_bytes;
    format!(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 700.00 MiB. GPU 0 has a total \
         capacity of 79.18 GiB of which 72.28 GiB is free. 1.00 GiB allowed; Of the allocated memory \
         {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated. vramsim ({conf}): \
         {error}",
        mib(allocated_bytes),
        mib(error.breakdown.reserved_bytes() - allocated_bytes)
    )
}

#[track_caller]
fn assert_no_pytorch_settings(answer: &Value) {
    let all = answer.to_string();
    let words = ["PYTORCH_CUDA_ALLOC_CONF", "expandable_segments", "max_split", "install()"];
    assert!(!words.iter().any(|word| all.contains(word)), "{all}");
}

#[test]
fn a_failure_under_compact_has_the_allocators_own_breakdown() {
    for max_events in [usize::MAX, 101] {
        let (snapshot, error, reserved_bytes) = failed_job(COMPACT, 3 * MIB / 2, max_events);
        let context = TestContext::new();
        let file = write_as_installed(&context, snapshot, COMPACT);
        let answer = explain(&[&file, &message(COMPACT, &error)]);
        let ([oom], told) = (list(&answer["ooms"]), error.breakdown) else { panic!("{answer}") };
        assert_has!(oom, {"cause": "fragmentation", "allocator": "compact", "limit": LIMIT});
        assert_has!(oom["moment"], {"exact": true, "largest_free": told.largest_fragment_bytes});
        assert_has!(oom["moment"]["breakdown"], {
            "reserved": reserved_bytes, "live": told.allocated_bytes, "pinned": told.fragmented_bytes,
        });
        assert_no_pytorch_settings(&answer);
    }
}

#[test]
fn guard_mode_is_charged_its_pages_and_told_to_stop() {
    let (snapshot, error, reserved_bytes) = failed_job(GUARD, 1000, usize::MAX);
    let context = TestContext::new();
    let answer =
        explain(&[&write_as_installed(&context, snapshot, GUARD), &message(GUARD, &error)]);
    assert_eq!(answer["ooms"].as_array().unwrap().len(), 1);
    assert_eq!(answer["devices"][0]["peak_reserved"], 800 * MIB);
    assert_eq!(answer["ooms"][0]["moment"]["breakdown"]["rounding"], reserved_bytes - 200 * 1000);
    assert_eq!(answer["trial"]["command"], "export VRAMSIM_ALLOC_CONF=backend:compact");
    let told = explain(&[&message(GUARD, &error)]);
    assert_eq!(told["ooms"][0]["cause"], "fragmentation");
    assert_says(&told["next"][0], "Run without guard_blocks");
}

#[test]
fn our_native_back_end_replays_exactly_and_is_tuned_through_its_own_variable() {
    let (snapshot, ..) = failed_job("backend:native", 2 * MIB, usize::MAX);
    let context = TestContext::new();
    let file = write_as_installed(&context, snapshot, "backend:native");
    assert_has!(device(&["replay", &file]), {"compared": true, "exact": true});
    let tuned = vramsim(&["tune", "--json", &file, "--limit", "2GiB"]).json();
    assert_says(&tuned["command"], "export VRAMSIM_ALLOC_CONF=backend:");
    let tried = tuned["devices"][0]["candidates"].to_string();
    assert!(tried.contains("\"backend:native,expandable_segments:True\""), "{tried}");
    assert!(tried.contains("\"backend:compact\"") && !tried.contains("cudaMallocAsync"), "{tried}");
}

#[test]
fn the_message_alone_gives_its_breakdown_however_it_is_saved() {
    let (_, error, _) = failed_job(COMPACT, 3 * MIB / 2, 0);
    let whole = message(COMPACT, &error);
    let wrapped: Vec<_> = whole.as_bytes().chunks(61).collect();
    for log in [whole.as_bytes(), &wrapped.join(&b'\n'), error.to_string().as_bytes()] {
        let answer = piped(&["explain", "--json", "-"], log).json();
        let [oom] = list(&answer["ooms"]) else { panic!("{answer}") };
        assert_has!(oom, {"cause": "fragmentation", "limit": LIMIT});
        assert_eq!(oom["breakdown"]["pinned"], error.breakdown.fragmented_bytes);
        assert_says(&answer["verdict"], "in pieces of at most");
        assert_no_pytorch_settings(&answer);
    }
}

/// What `compact` does with a sample's requests, as a recording.
fn on_compact(context: &TestContext, name: &str, conf: &str) -> (String, Value) {
    let path = context.path("simulated.pickle");
    let first =
        device(&["whatif", &sample(name), "--conf", conf, "--capacity", "77000MiB", "-o", &path]);
    let snapshot = vramsim_traces::read_path(&path, |_| {}).unwrap();
    (write_as_installed(context, snapshot, conf), first)
}

#[test]
fn real_jobs_are_run_again_from_their_requests() {
    let context = TestContext::new();
    for (name, conf) in [
        ("prefetch_streams.default", COMPACT),
        ("graph_training.default", COMPACT),
        ("compiled_graphs.default", COMPACT),
        ("cudnn_benchmark.default", COMPACT),
        ("bert_mlm.t4_batch2", GUARD),
    ] {
        let (file, first) = on_compact(&context, name, conf);
        let peak = first["memory_stats"][PEAK].as_u64().unwrap();
        let again = device(&["whatif", &file]);
        assert_eq!(again["recorded_peak_reserved"], peak, "{name}");
        let error = again["memory_stats"][PEAK].as_u64().unwrap().abs_diff(peak);
        assert!(error <= peak / 100, "{name}");
        assert_eq!(again["caveats"].to_string().contains("workspace"), name.starts_with("cudnn"));
    }
}

#[test]
fn a_whole_history_is_compared_and_a_cut_one_is_not_called_exact() {
    let context = TestContext::new();
    for (conf, block_bytes) in [(COMPACT, 3 * MIB / 2), (GUARD, 1000)] {
        let file = write_as_installed(&context, failed_job(conf, block_bytes, usize::MAX).0, conf);
        assert_has!(device(&["replay", &file]), {"compared": true, "exact": true});
        let file = write_as_installed(&context, failed_job(conf, block_bytes, 101).0, conf);
        assert_has!(device(&["replay", &file]), {"compared": false, "exact": false});
        vramsim(&["replay", &file]).assert_says(0, "not compared");
    }
}

#[test]
fn another_placement_diverges_and_the_other_commands_trust_the_recording() {
    let (snapshot, ..) = failed_job("backend:compact,page_size_mb:8", 3 * MIB / 2, usize::MAX);
    let context = TestContext::new();
    let file = write_as_installed(&context, snapshot, COMPACT);
    vramsim(&["replay", &file]).assert_says(1, "A sound recording can differ");
    assert_has!(device(&["replay", &file]), {
        "compared": true, "exact": false, "first_divergence/event": 0,
        "first_divergence/recorded/size": 8 * MIB, "noted/limit": LIMIT, "noted/doubts": [],
    });
    assert_has!(explain(&[&file])["devices"][0], {"first_divergence": null, "peak/exact": true});
}

#[test]
fn every_command_answers_for_a_job_on_compact() {
    let context = TestContext::new();
    let (file, _) = on_compact(&context, "bert_mlm.t4_batch2", COMPACT);
    vramsim(&["replay", &file]).assert_says(0, "segment and OOM is as recorded");
    let answer = explain(&[&file]);
    assert_eq!(answer["devices"][0]["peak"]["exact"], true);
    assert_says(&answer["next"][0], "Keep the settings");
    assert_no_pytorch_settings(&answer);
    let fit = ask(&["fit", &format!("--batch=2={file}"), "--limit", "15109MiB"]);
    assert!(fit["max_batch"].as_u64() >= Some(16), "{fit}");
    let page = context.path("report.html");
    assert_eq!(vramsim(&["report", &file, "-o", &page]).status, 0);
    assert!(!std::fs::read_to_string(page).unwrap().contains("had diverged"));
    let native = device(&["whatif", &file, "--conf", ""]);
    let recorded = device(&["replay", &sample("bert_mlm.t4_batch2")]);
    let real_peak = recorded["memory_stats"][PEAK].as_u64().unwrap();
    assert!(range(&native["peak_reserved_range"]).contains(&real_peak), "{native}");
}

#[test]
fn a_history_that_contradicts_itself_is_refused_whichever_event_is_lost() {
    let (whole, ..) = failed_job(COMPACT, 3 * MIB / 2, usize::MAX);
    let context = TestContext::new();
    let mut refused = 0;
    for lost in (0..whole.histories[0].len()).step_by(97) {
        let mut snapshot = whole.clone();
        snapshot.histories[0].remove(lost);
        let outcome = vramsim(&["replay", &write_as_installed(&context, snapshot, COMPACT)]);
        if outcome.status != 0 {
            outcome.assert_refused("inconsistent");
            refused += 1;
        }
    }
    assert!(refused > 0);
}

#[test]
fn given_settings_override_the_switches_in_a_history() {
    let (gpu, sim) = (DeviceId(0), SimDevice::builder().devices([77_000 * MIB]).build());
    let allocator = Allocator::new(sim, Settings::parse(COMPACT).unwrap()).unwrap();
    let mut recorder = Recorder::default();
    recorder.record(&allocator, usize::MAX).unwrap();
    let allocate = |mib| allocator.allocate(mib * MIB, gpu.stream(Stream::DEFAULT)).unwrap();
    let _mapped = allocate(40);
    allocator.merge_settings("expandable_segments:False").unwrap();
    let _plain = [allocate(50), allocate(70)];
    let context = TestContext::new();
    let file = write_as_installed(&context, recorder.snapshot(&allocator, "").unwrap(), COMPACT);
    assert_eq!(device(&["replay", &file])["exact"], true);
    assert_eq!(device(&["replay", &file, "--conf", COMPACT])["exact"], false);
}

#[test]
fn the_size_of_pages_is_read_from_the_history() {
    for page_mib in [2, 8, 16] {
        let conf = format!("{COMPACT},page_size_mb:{page_mib}");
        let (gpu, sim) = (DeviceId(0), SimDevice::builder().devices([77_000 * MIB]).build());
        let allocator = Allocator::new(sim, Settings::parse(&conf).unwrap()).unwrap();
        let mut recorder = Recorder::default();
        recorder.record(&allocator, usize::MAX).unwrap();
        let allocate = |_| allocator.allocate(19 * MIB, gpu.stream(Stream::DEFAULT)).unwrap();
        let blocks: Vec<_> = (0..32).map(allocate).collect();
        let _kept: Vec<_> = blocks.into_iter().step_by(2).collect();
        // The last moment becomes one that is studied, by a request that cannot be met.
        assert!(allocator.allocate(1 << 40, gpu.stream(Stream::DEFAULT)).is_err());
        let (context, snapshot) = (TestContext::new(), recorder.snapshot(&allocator, "").unwrap());
        let reserved_bytes = || allocator.stats(gpu).unwrap().reserved_bytes.all.current;
        let before_bytes = reserved_bytes();
        allocator.empty_cache().unwrap();
        // The notes do not name the size, as they would not if memory had run short.
        let answer = explain(&[&write_as_installed(&context, snapshot, COMPACT)]);
        assert_has!(answer["ooms"][0]["moment"]["breakdown"], {
            "releasable": before_bytes - reserved_bytes(), "pinned": reserved_bytes() - 16 * 19 * MIB,
        });
    }
}
