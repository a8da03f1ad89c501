//! Which settings suit a job best, and whether they are worth changing to.

mod render;

use serde::Serialize;

use crate::Question;
use crate::advice::{self, Advice};
use crate::caveat::Caveat;
use crate::job::{JobError, Remark, Run, remarks, remarks_by_device};
pub use crate::search::{Candidate, DeviceReport};

/// The answer of `vramsim tune`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The settings that rank first for all devices together.
    pub conf: String,
    /// Whether the job fits under them, on every device.
    pub fits: bool,
    /// Whether the real job may do the opposite, on any device.
    pub borderline: bool,
    /// Whether any device's recording ends before the job did, as at an OOM.
    pub recording_cut_short: bool,
    /// The line that sets them.
    pub command: String,
    /// What to do, best first.
    pub advice: Vec<Remark<Advice>>,
    /// What limits the answer on each device.
    pub caveats: Vec<Remark<Caveat>>,
    /// The devices, worst first.
    pub devices: Vec<DeviceReport>,
}

impl Report {
    /// Searches in parallel. `progress` gets the number of candidates done, and the most there will be.
    pub fn new(
        runs: &[Run<'_>],
        question: &Question,
        progress: impl Fn(usize, usize) + Sync,
    ) -> Result<Self, JobError> {
        let devices = crate::search::search(runs, question, progress)?;
        let conf = devices[0].best().conf.clone();
        let caveats = remarks_by_device(devices.iter().map(|it| (&it.place, &it.caveats[..])));
        Ok(Self {
            fits: devices.iter().all(|device| device.best().fits),
            borderline: devices.iter().any(|device| device.best().borderline),
            recording_cut_short: devices.iter().any(|device| device.recording_cut_short),
            command: question.shell.command_for(runs[0].allocator, &conf),
            advice: remarks(advice::recommend(&devices, None), None),
            caveats,
            conf,
            devices,
        })
    }
}
