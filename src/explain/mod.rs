//! Why a job ran out of memory, who held it, and what to do.

mod cause;
mod log;
mod matching;
mod oom;
mod remedies;
mod render;
pub(crate) mod run;
mod summary;
mod wording;

use std::cmp::Reverse;

pub use cause::{Cause, Figures};
pub use log::{Form, Log};
pub use oom::Oom;
use rayon::prelude::*;
pub use remedies::{Effect, Remedy, Trial};
use run::Subject;
pub use run::{Breakdown, Device, Growth, Holder, Moment, Pin, Share, Spike, Step};
use serde::Serialize;
use vramsim_core::{DeviceId, TorchVersion};

use crate::job::{Job, JobError, RequestLog, Run, Size};
pub use crate::sites::{Line, Phase, Site};
use crate::tune::{self, Shell};

/// What the inputs do not say.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Question {
    /// The size, in place of the one that the recording or the message shows.
    pub size: Option<Size>,
    /// One device of the snapshots, in place of all.
    pub device: Option<DeviceId>,
    /// The release whose rules apply.
    pub torch_version: Option<TorchVersion>,
    /// The shell that the line to paste is for.
    pub shell: Shell,
}

/// The answer of `vramsim explain`.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// What happened, in words.
    pub verdict: String,
    /// What to do about it, best first.
    pub next: Vec<String>,
    /// Every failure: those of each device in order, and then the messages that match none.
    pub ooms: Vec<Oom>,
    /// The index in `ooms` of the failure that the verdict is about.
    pub lead: Option<usize>,
    /// The settings that were tried, best first, on the device that `trial` names.
    pub remedies: Vec<Remedy>,
    /// What they were tried under; `None` if there was nothing to try them on.
    pub trial: Option<Trial>,
    /// The recorded devices, worst first.
    pub devices: Vec<Device>,
    /// What is odd about the inputs.
    pub notes: Vec<String>,
}

impl Explanation {
    /// Explains a job's snapshots, its logs or both. Either may be empty.
    pub fn new(job: &Job, logs: &[Log], question: &Question) -> Result<Self, JobError> {
        let of_log = |log: &Log| -> Vec<_> {
            log.messages
                .iter()
                .map(|message| Oom::of_message(&log.name, message, question.size))
                .collect()
        };
        let messages: Vec<_> = logs.iter().flat_map(of_log).collect();
        let only = question.device.filter(|_| !job.ranks().is_empty());
        let runs = job.runs(only, question.torch_version)?;
        let mut answer = Self::of_recordings(job, &runs, messages, question)?;
        answer.lead = answer.find_lead();
        // The diagnosis stands without the remedies, so it is not lost with them.
        let tried = answer.try_remedies(&runs, question).unwrap_or_else(|error| {
            answer.notes.push(format!("No setting could be tried: {error}."));
            None
        });
        answer.conclude(tried.as_ref());
        answer.note_request_log(&runs);
        Ok(answer)
    }

    fn of_recordings(
        job: &Job,
        runs: &[Run<'_>],
        messages: Vec<Oom>,
        question: &Question,
    ) -> Result<Self, JobError> {
        let subjects = Subject::all(job, runs, question.device);
        let mut studies = subjects.par_iter().map(Subject::study).collect::<Result<Vec<_>, _>>()?;
        let mut used = vec![false; messages.len()];
        for (_, ooms) in &mut studies {
            matching::complete(
                ooms,
                &messages,
                &mut used,
                question.size.and_then(|size| size.limit),
            );
        }
        studies.sort_by_key(|(device, ooms)| {
            let has_failed = ooms.iter().any(|oom| !oom.workspace_search);
            Reverse((device.recording_cut_short, has_failed, device.peak_reserved))
        });
        let mut answer = Self::default();
        for (device, ooms) in studies {
            answer.devices.push(device);
            answer.ooms.extend(ooms);
        }
        let unmatched = messages.into_iter().zip(used).filter(|(_, used)| !used);
        answer.ooms.extend(unmatched.map(|(message, _)| message));
        Ok(answer)
    }

    /// The failure that matters most: the last of a snapshot's, or the first of a log's.
    fn find_lead(&self) -> Option<usize> {
        let own = self.devices.first().map_or(0, |device| device.failures);
        // A history tells all that a warning does.

        let can_lead =
            |form| form != Form::Snapshot && !(self.has_history() && form == Form::Warning);
        let told = (0..self.ooms.len()).rev().filter(|&index| can_lead(self.ooms[index].form));
        (0..own).chain(told).max_by_key(|&index| self.ooms[index].weight())
    }

    fn has_history(&self) -> bool {
        self.devices.iter().any(|device| device.events > 0)
    }

    /// The failure that the verdict is about, unless it did no harm.
    fn failure(&self) -> Option<&Oom> {
        self.lead.map(|index| &self.ooms[index]).filter(|oom| !oom.workspace_search)
    }

    fn try_remedies(
        &self,
        runs: &[Run<'_>],
        question: &Question,
    ) -> Result<Option<tune::Report>, JobError> {
        // A search for a workspace takes what there is, so its requests say nothing of other worlds.
        let is_benchmark =
            |device| summary::dominant_spike(device).is_some_and(|spike| spike.benchmark);
        let has_searched = self.lead.is_some() || self.devices.first().is_some_and(is_benchmark);
        let is_hopeless = question.size.is_none()
            && self.failure().is_some_and(|oom| oom.cause == Cause::TooLarge);
        if runs.is_empty() || is_hopeless || self.failure().is_none() && has_searched {
            return Ok(None);
        }
        let search = tune::Question {
            size: question.size.or_else(|| self.failure().and_then(matching::told_size)),
            torch_version: question.torch_version,
            shell: question.shell,
            is_quick: true,
            ..tune::Question::default()
        };
        tune::Report::new(runs, &search, |_, _| {}).map(Some)
    }

    fn conclude(&mut self, tried: Option<&tune::Report>) {
        let is_told = self.failure().is_some_and(|oom| oom.form != Form::Snapshot);
        if let Some(report) = tried {
            // The device in the verdict, unless another is left with no remedy.
            let is_ours =
                |device: &&tune::DeviceReport| report.fits && device.place == self.devices[0].place;
            let worst = report.devices.iter().find(is_ours).unwrap_or(&report.devices[0]);
            let (advice, is_change) = remedies::advise(report, worst, self.failure());
            self.remedies = remedies::ranked(worst);
            let command = is_change.then(|| report.command.clone());
            self.trial = Some(Trial {
                place: worst.place.clone(),
                compact: worst.compact.clone(),
                size: worst.size,
                command,
                caveats: worst.caveats.clone(),
            });
            // A history that lacks the failure cannot show that the settings may stay.
            let is_moot = is_told && !is_change && report.fits && worst.cut.is_none();
            self.next.extend((!is_moot).then_some(advice));
            // The line to paste follows the first step, so a change of settings stays first.
            let at = if is_change { self.next.len() } else { 0 };
            self.next.splice(at..at, remedies::advise_compact(report, worst));
            self.next.extend(
                (is_change && remedies::is_narrow(worst)).then(|| wording::NEED_LESS.to_owned()),
            );
        }
        if let Some(oom) = self.failure() {
            let has_fix = self.trial.as_ref().is_some_and(|trial| trial.command.is_some());
            // What was tried replaces what the numbers merely suggest.
            let is_covered = |cause| {
                tried.is_some()
                    && (has_fix || !is_told)
                    && matches!(cause, Cause::Full | Cause::Fragmentation)
            };
            let untried = wording::advice(oom).into_iter().filter(|&(cause, _)| !is_covered(cause));
            let untried: Vec<_> = untried.map(|(_, advice)| advice).collect();

            let is_first =
                !has_fix && (is_told || !matches!(oom.cause, Cause::Full | Cause::Fragmentation));
            let at = if is_first { 0 } else { self.next.len() };
            self.next.splice(at..at, untried);
        }
        self.next.extend(self.devices.first().map(summary::advice).unwrap_or_default());
        self.verdict = self.verdict_text(is_told);

        self.notes.extend(
            self.failure().filter(|_| self.has_history()).and_then(summary::missing_evidence),
        );
    }

    /// PyTorch's settings cannot help a job that runs on RMM.
    fn note_request_log(&mut self, runs: &[Run<'_>]) {
        let Some(device) = self.devices.first().filter(|_| self.lead.is_none()) else { return };
        let run = runs.iter().find(|run| run.place == device.place);
        let Some(log) = run.and_then(|run| RequestLog::of(run.snapshot)) else { return };
        self.verdict = summary::of_request_log(log, device);
        self.next = vec![
            "Compare that need with the size of the GPU and of RMM's pool. `vramsim whatif` and \
             `vramsim tune` show how PyTorch's allocator would do on a given card."
                .to_owned(),
        ];
        (self.remedies, self.trial) = (Vec::new(), None);
        self.notes.push(RequestLog::CAVEAT.to_owned());
    }

    fn verdict_text(&self, is_told: bool) -> String {
        let lead = self.lead.map(|index| &self.ooms[index]);
        match (self.devices.as_slice(), lead) {
            (_, Some(oom)) if is_told => oom.verdict.clone(),
            ([only], _) => summary::verdict(only, lead),
            ([worst, ..], _) => {
                let (count, place) = (self.devices.len(), &worst.place);
                format!("{} That is {place}, the worst of {count}.", summary::verdict(worst, lead))
            }
            _ => "There is nothing to explain: no memory was reserved, and no request failed."
                .to_owned(),
        }
    }
}
