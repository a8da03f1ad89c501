//! What `compact` makes of recorded workloads.
#![allow(clippy::unwrap_used, reason = "test support")]

use std::collections::BTreeMap;

use vramsim_core::{DeviceId, Settings};
use vramsim_replay::{Program, Slot, Step, Trial, TrialResult, replay};

use crate::support::{Recording, corpus, samples};

const WORKLOADS: [&str; 8] = [
    "bert_mlm",
    "churn",
    "experts",
    "gpt2_varlen",
    "llama_generate",
    "lora_checkpointed",
    "prefetch_streams",
    "resnet_multiscale",
];

/// The corpus if there is one, and else the samples.
fn all_recordings() -> Vec<Recording> {
    Some(corpus("traces")).filter(|all| !all.is_empty()).unwrap_or_else(samples)
}

/// The lowest peak that PyTorch reached on a default recording's workload, with no cap.
fn least_pytorch_peak_bytes(default_name: &str) -> f64 {
    let prefix = default_name.trim_end_matches("default");
    let recordings = all_recordings().into_iter().filter(|it| it.name.starts_with(prefix));
    let is_uncapped = |facts: &serde_json::Value| {
        ["cap_mib", "leave_mib", "batch"].iter().all(|key| facts[key].is_null())
    };
    let facts = recordings.map(|it| it.facts()).filter(is_uncapped);
    facts
        .filter_map(|facts| facts["memory_stats"]["reserved_bytes.all.peak"].as_f64())
        .reduce(f64::min)
        .unwrap()
}

/// The default recordings of these workloads.
fn recordings_of(workloads: &[&str]) -> Vec<Recording> {
    let mut recordings = all_recordings();
    recordings.retain(|it| {
        it.name.strip_suffix(".default").is_some_and(|name| workloads.contains(&name))
    });
    assert!(!recordings.is_empty());
    recordings
}

/// The program, and its peak of requested bytes.
fn recorded(recording: &Recording) -> (Program, u64) {
    let replayed =
        replay(&recording.snapshot(), DeviceId(0), &Default::default()).unwrap().unwrap();
    (replayed.program, replayed.stats.requested_bytes.all.peak)
}

fn run(program: &Program, limit_bytes: Option<u64>) -> TrialResult {
    let mut trial = Trial::new(Settings::parse("backend:compact").unwrap());
    trial.limit_bytes = limit_bytes;
    trial.run(program).unwrap()
}

#[test]
fn it_reserves_what_the_job_holds_and_little_more() {
    let mut ratios = Vec::new();
    for recording in recordings_of(&WORKLOADS) {
        let ((program, requested_bytes), workload) = (recorded(&recording), &recording.name);
        let reserved_bytes = run(&program, None).stats.reserved_bytes.all.peak as f64;
        ratios.push(reserved_bytes / requested_bytes as f64);
        let best_bytes = least_pytorch_peak_bytes(workload);
        assert!(
            reserved_bytes <= 1.005 * best_bytes,
            "{workload}: {reserved_bytes} and {best_bytes}"
        );
        // Its many blocks of a few MiB leave slivers that are smaller than any page.
        let room = if workload == "experts.default" { 1.018 } else { 1.015 };
        let limited = run(&program, Some((requested_bytes as f64 * room) as u64));
        assert_eq!(limited.first_failure, None, "{workload}");
    }
    let geometric_mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
    assert!(geometric_mean <= 1.03 && ratios.iter().all(|&ratio| ratio <= 1.08), "{ratios:?}");
}

/// The program with its last step `times` more. A step ends with blocks of the same sizes as it began.
fn with_last_step_repeated(program: &Program, times: usize) -> Program {
    const LEAST_STEP: usize = 1000;
    let (mut live, mut states) = (BTreeMap::new(), Vec::new());
    for entry in &program.entries {
        match entry.step {
            Step::Allocate { block: Some(slot), size_bytes, .. } => live.insert(slot.0, size_bytes),
            Step::Free { block, .. } => live.remove(&block.0),
            _ => None,
        };
        states.push((live.len(), live.values().sum::<u64>()));
    }
    let start_of = |end: usize| {
        (0..end.saturating_sub(LEAST_STEP)).rfind(|&start| states[start] == states[end])
    };
    let (start, end) =
        (0..states.len()).rev().find_map(|end| Some((start_of(end)? + 1, end + 1))).unwrap();

    // Each block gets a name of its own, and a free that finds its own gone takes another of that size.
    let (mut repeated, mut sizes, mut names) = (program.clone(), BTreeMap::new(), BTreeMap::new());
    let freed_sizes: Vec<_> = (program.entries.iter())
        .map(|entry| match entry.step {
            Step::Allocate { block: Some(slot), size_bytes, .. } => {
                sizes.insert(slot.0, size_bytes).and(None)
            }
            Step::Free { block, .. } => sizes.remove(&block.0),
            _ => None,
        })
        .collect();
    repeated.entries.clear();
    let mut born: BTreeMap<u32, u64> = BTreeMap::new();
    let indices = (0..end).chain((0..times).flat_map(|_| start..end));
    for (name, index) in (0..).zip(indices) {
        let mut entry = program.entries[index].clone();
        match &mut entry.step {
            Step::Allocate { block: Some(slot), size_bytes, .. } => {
                names.insert(slot.0, name);
                born.insert(name, *size_bytes);
                *slot = Slot(name);
            }
            Step::Free { block, .. } => {
                let is_it = |name: &u32| born.get(name).copied() == freed_sizes[index];
                let own = names.remove(&block.0).filter(is_it);
                *block = Slot(own.or_else(|| born.keys().rev().copied().find(is_it)).unwrap());
                born.remove(&block.0);
            }
            _ => {}
        }
        repeated.entries.push(entry);
    }
    repeated
}

#[test]
fn a_step_that_repeats_makes_no_driver_call_once_warm() {
    for recording in recordings_of(&["bert_mlm", "gpt2_varlen"]) {
        let (program, _) = recorded(&recording);
        let [warm, later] =
            [6, 30].map(|times| run(&with_last_step_repeated(&program, times), None));
        assert!(later.stats.allocation.all.allocated > warm.stats.allocation.all.allocated + 5000);
        assert_eq!(later.driver_calls, warm.driver_calls);
    }
}
