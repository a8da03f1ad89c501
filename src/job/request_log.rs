//! A log of requests, such as RMM's, has none of PyTorch's segments. So that every answer can work
//! on it, its requests are given to our allocator, under default settings and with no bound.

use std::collections::HashMap;

use vramsim_core::{Action, Allocator, Bytes, DeviceId, Error, Request, Result, Settings};
use vramsim_sim::SimDevice;
use vramsim_traces::{Note, Recorder, Recording, Snapshot, TraceEvent};

use super::FatalOom;
use crate::text::counted;

const DEVICE: DeviceId = DeviceId(0);
const DEVICE_BYTES: u64 = 4 << 40;
/// The simulated history leaves failed requests out, so these notes in its snapshot describe them.
const FAILURES: &str = "log_failures";
const FAILED_BYTES: &str = "log_last_failure_bytes";
const HELD_BYTES: &str = "log_last_failure_held_bytes";
const FATAL_EVENT: &str = "log_cut_event";

/// The failures in a request log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RequestLog {
    failures: u64,
    /// The last failed request, and what was in use then.
    failed_bytes: u64,
    held_bytes: u64,
    pub fatal_oom: Option<FatalOom>,
}

impl RequestLog {
    pub fn of(snapshot: &Snapshot) -> Option<Self> {
        let note = |name: &str| match snapshot.notes.get(name) {
            Some(&Note::Integer(number)) => Some(number),
            _ => None,
        };
        let (failed_bytes, held_bytes) = (note(FAILED_BYTES)?, note(HELD_BYTES)?);
        let needed = held_bytes.saturating_add(failed_bytes);
        let fatal_oom = note(FATAL_EVENT).map(|event| FatalOom { event: event as usize, needed });
        Some(Self { failures: note(FAILURES)?, failed_bytes, held_bytes, fatal_oom })
    }

    /// Whether the job went on after a failure.
    pub fn has_survived(self) -> bool {
        self.failures > self.fatal_oom.is_some().into()
    }

    /// What went wrong under RMM, if anything did.
    pub fn failures_text(self) -> Option<String> {
        let (failed, held) = (Bytes(self.failed_bytes), Bytes(self.held_bytes));
        let outcome =
            if self.fatal_oom.is_some() { "the log ends there" } else { "the job went on" };
        (self.failures > 0).then(|| {
            format!(
                "RMM refused {}, the last for {failed} with {held} in use; {outcome}. The log does \
                 not say why.",
                counted(self.failures as usize, "request")
            )
        })
    }
}

/// Gives a request log segments, by simulating it. Any other snapshot is returned as it is.
pub(super) fn with_segments(snapshot: Snapshot) -> Snapshot {
    // A log that cannot be simulated is left as it is, for replay to refuse.
    snapshot.is_request_log.then(|| laid_out(&snapshot).ok()).flatten().unwrap_or(snapshot)
}

/// The snapshot that PyTorch's allocator would give for the log's requests. Failed ones are left
/// out, apart from a fatal one, since the user wants to know how much memory it needed.
pub(crate) fn laid_out(log: &Snapshot) -> Result<Snapshot> {
    let sim = SimDevice::builder().devices([DEVICE_BYTES]).build();
    let (allocator, mut recorder) =
        (Allocator::new(sim, Settings::default())?, Recorder::default());
    recorder.record(&allocator, usize::MAX)?;
    let events = log.history(DEVICE);
    let (fatal, mut blocks, mut calls) =
        (Recording::new(log, DEVICE).fatal_oom(), HashMap::new(), Vec::new());
    let (mut held_bytes, mut failures, mut last_failure) = (0, 0, (0, 0));
    for (index, event) in events.iter().enumerate() {
        if event.action == Action::Oom {
            (failures, last_failure) = (failures + 1, (event.size_bytes, held_bytes));
        }
        if event.action == Action::Alloc || Some(index) == fatal && event.size_bytes > 0 {
            let request =
                Request::new(event.size_bytes.min(DEVICE_BYTES), DEVICE.stream(event.stream));
            match allocator.raw().allocate(request) {
                Err(Error::OutOfMemory(_)) => {}
                block => {
                    blocks.insert(event.address, block?.address);
                    held_bytes += event.size_bytes;
                }
            }
            calls.push(index);
        } else if event.action == Action::FreeRequested
            && let Some(address) = blocks.remove(&event.address)
        {
            allocator.raw().free(DEVICE, address)?;
            held_bytes -= event.size_bytes;
            calls.push(index);
        }
    }
    let mut snapshot = recorder.snapshot(&allocator, "")?;
    allocator.driver().shut_down();
    let fatal_event = copy_times(&mut snapshot, events, &calls, fatal);
    let notes =
        [(FAILURES, failures), (FAILED_BYTES, last_failure.0), (HELD_BYTES, last_failure.1)];
    let notes = notes.into_iter().chain(fatal_event.map(|event| (FATAL_EVENT, event as u64)));
    snapshot.notes.extend(notes.map(|(name, number)| (name.to_owned(), Note::Integer(number))));
    Ok(snapshot)
}

/// Gives each event the time of the call that caused it, and returns the event that ends `fatal`.
fn copy_times(
    snapshot: &mut Snapshot,
    logged: &[TraceEvent],
    calls: &[usize],
    fatal: Option<usize>,
) -> Option<usize> {
    let (mut calls, mut fatal_event) = (calls.iter().copied().peekable(), None);
    for (index, event) in snapshot.histories.iter_mut().flatten().enumerate() {
        event.time_us = calls.peek().map_or(0, |&call| logged[call].time_us);
        if matches!(event.action, Action::Alloc | Action::Oom | Action::FreeCompleted) {
            let is_fatal = calls.next().is_some_and(|call| Some(call) == fatal);
            fatal_event = is_fatal.then_some(index).or(fatal_event);
        }
    }
    fatal_event
}
