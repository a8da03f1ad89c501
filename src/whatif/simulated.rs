//! A trial as a snapshot.

use vramsim_core::{Result, SegmentInfo};
use vramsim_traces::{EventDetails, Note, RecordedSettings, Snapshot, TraceEvent};

use crate::experiment::Experiment;

/// A snapshot with the recording's stacks and annotations, and no devices yet.
pub(super) fn empty_like(recorded: &Snapshot, conf: &str) -> Snapshot {
    let (mut snapshot, mut settings) = (Snapshot::default(), RecordedSettings::default());
    conf.clone_into(&mut settings.raw_conf);
    snapshot.settings = Some(settings);
    snapshot.stacks = recorded.stacks.clone();
    snapshot.annotations = recorded.annotations.clone();
    snapshot.notes.insert("format".to_owned(), Note::Integer(1));
    snapshot.notes.insert("simulated_from".to_owned(), Note::Text("whole".into()));
    snapshot
}

pub(super) fn add_trial(
    snapshot: &mut Snapshot,
    experiment: &Experiment<'_>,
    seed: u64,
) -> Result<()> {
    let (device, mut trial) = (experiment.run.device, experiment.trial(seed, experiment.size));
    trial.keeps_history = true;
    let (result, recorded) =
        (trial.run(&experiment.program)?, experiment.run.snapshot.history(device));
    let history = result.history.iter().map(|&(near, event)| {
        let mut details = EventDetails::default();
        details.pool = Some(event.pool);
        let mut traced =
            TraceEvent::new(event.action, event.address, event.size_bytes, event.stream);
        (traced.stack, traced.details) = (event.tag, snapshot.details.intern(details));
        traced.time_us = recorded.get(near).or(recorded.last()).map_or(0, |event| event.time_us);
        traced
    });
    let (history, index) = (history.collect(), device.0 as usize);
    snapshot.histories.resize_with(snapshot.histories.len().max(index + 1), Vec::new);
    snapshot.histories[index] = history;
    let on_device = |mut segment: SegmentInfo| {
        segment.device = device;
        segment
    };
    snapshot.segments.extend(result.segments.into_iter().map(on_device));
    Ok(())
}
