//! What `compact` makes of recorded workloads.

use std::collections::BTreeMap;

use vramsim_core::{DeviceId, Settings};
use vramsim_replay::{Program, Slot, Step, Trial, TrialResult, replay};

use crate::support::{Sample, corpus, samples};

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

/// The lowest peak that PyTorch reached on a default recording's workload, with no cap.
fn least_pytorch_peak_bytes(all: &[Sample], default_name: &str) -> f64 {
    let prefix = default_name.trim_end_matches("default");
    let recordings = all.iter().filter(|it| it.name.starts_with(prefix));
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
fn recordings_of<'a>(all: &'a [Sample], workloads: &[&str]) -> Vec<&'a Sample> {
    let is_wanted = |it: &&Sample| {
        it.name.strip_suffix(".default").is_some_and(|name| workloads.contains(&name))
    };
    let recordings: Vec<_> = all.iter().filter(is_wanted).collect();
    assert!(!recordings.is_empty());
    recordings
}

/// The program, and its peak of requested bytes.
fn recorded(recording: &Sample) -> (Program, u64) {
    let replayed =
        replay(&recording.snapshot(), DeviceId(0), &Default::default()).unwrap().unwrap();
    (replayed.program, replayed.stats.requested_bytes.all.peak)
}

fn run(program: &Program, limit_bytes: Option<u64>) -> TrialResult {
    let mut trial = Trial::new(Settings::parse("backend:compact").unwrap());
    trial.limit_bytes = limit_bytes;
    trial.run(program).unwrap()
}

fn expandable_peak_bytes(program: &Program) -> u64 {
    let trial = Trial::new(Settings::parse("expandable_segments:True").unwrap());
    trial.run(program).unwrap().stats.reserved_bytes.all.peak
}

/// With room, a job reserves no more than under PyTorch. It also fits in 1.015 times its requests.
fn check_reserved(all: &[Sample]) {
    let mut ratios = Vec::new();
    for recording in recordings_of(all, &WORKLOADS) {
        let ((program, requested_bytes), workload) = (recorded(recording), &recording.name);
        let reserved_bytes = run(&program, None).stats.reserved_bytes.all.peak as f64;
        // With room, each stream keeps its own pages.
        if !["churn", "prefetch_streams"].iter().any(|name| workload.starts_with(name)) {
            ratios.push(reserved_bytes / requested_bytes as f64);
        }
        let best_bytes = least_pytorch_peak_bytes(all, workload);
        assert!(
            reserved_bytes <= 1.005 * best_bytes,
            "{workload}: {reserved_bytes} and {best_bytes}"
        );
        let limited = run(&program, Some((requested_bytes as f64 * 1.015) as u64));
        assert_eq!(limited.first_failure, None, "{workload}");
    }
    let geometric_mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
    assert!(geometric_mean <= 1.02 && ratios.iter().all(|&ratio| ratio <= 1.04), "{ratios:?}");
}

#[test]
fn it_reserves_what_a_sample_holds_and_little_more() {
    check_reserved(&samples());
}

#[test]
#[ignore = "needs the recordings in VRAMSIM_CORPUS"]
fn it_reserves_what_each_job_in_the_corpus_holds_and_little_more() {
    check_reserved(&corpus("traces"));
}

#[test]
#[ignore = "needs the recordings in VRAMSIM_CORPUS"]
fn each_large_job_in_the_corpus_fits_in_two_percent_more_than_it_requests() {
    let jobs = corpus("jobs/recorded");
    assert!(!jobs.is_empty());
    for job in &jobs {
        let (program, requested_bytes) = recorded(job);
        let limit_bytes = (requested_bytes as f64 * 1.02) as u64;
        assert_eq!(run(&program, Some(limit_bytes)).first_failure, None, "{}", job.name);
        let most_bytes = limit_bytes.max(expandable_peak_bytes(&program));
        assert!(run(&program, None).stats.reserved_bytes.all.peak <= most_bytes, "{}", job.name);
    }
}

/// The program with its last training step `times` more. A training step is found as a stretch that
/// ends with as many blocks and bytes in use as it began with.
fn with_last_step_repeated(program: &Program, times: usize) -> Program {
    const LEAST_STEP: usize = 1000;
    let (mut live, mut states, mut freed_sizes) = (BTreeMap::new(), Vec::new(), Vec::new());
    for entry in &program.entries {
        freed_sizes.push(match entry.step {
            Step::Allocate { block: Some(slot), size_bytes, .. } => live.insert(slot.0, size_bytes),
            Step::Free { block, .. } => live.remove(&block.0),
            _ => None,
        });
        states.push((live.len(), live.values().sum::<u64>()));
    }
    let start_of = |end: usize| {
        (0..end.saturating_sub(LEAST_STEP)).rfind(|&start| states[start] == states[end])
    };
    let (start, end) =
        (0..states.len()).rev().find_map(|end| Some((start_of(end)? + 1, end + 1))).unwrap();

    // Each block gets a new slot. A free whose own block is gone takes another of that size.
    let (mut repeated, mut sizes, mut slots) = (program.clone(), BTreeMap::new(), BTreeMap::new());
    repeated.entries.clear();
    for (new_slot, index) in (0..).zip((0..end).chain((0..times).flat_map(|_| start..end))) {
        let mut entry = program.entries[index].clone();
        match &mut entry.step {
            Step::Allocate { block: Some(slot), size_bytes, .. } => {
                slots.insert(std::mem::replace(&mut slot.0, new_slot), new_slot);
                sizes.insert(new_slot, *size_bytes);
            }
            Step::Free { block, .. } => {
                let has_size = |slot: &u32| sizes.get(slot).copied() == freed_sizes[index];
                let own = slots.remove(&block.0).filter(has_size);
                *block = Slot(own.or_else(|| sizes.keys().copied().rfind(has_size)).unwrap());
                sizes.remove(&block.0);
            }
            _ => {}
        }
        repeated.entries.push(entry);
    }
    repeated
}

fn check_warm_steps(all: &[Sample]) {
    for recording in recordings_of(all, &["bert_mlm", "gpt2_varlen"]) {
        let (program, _) = recorded(recording);
        let [warm, later] =
            [6, 30].map(|times| run(&with_last_step_repeated(&program, times), None));
        assert!(later.stats.allocation.all.allocated > warm.stats.allocation.all.allocated + 5000);
        assert_eq!(later.driver_calls, warm.driver_calls);
    }
}

#[test]
fn a_step_that_repeats_makes_no_driver_call_once_warm() {
    check_warm_steps(&samples());
}

#[test]
#[ignore = "needs the recordings in VRAMSIM_CORPUS"]
fn a_step_in_the_corpus_makes_no_driver_call_once_warm() {
    check_warm_steps(&corpus("traces"));
}
