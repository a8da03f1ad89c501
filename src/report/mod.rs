//! An explanation as one HTML page that needs no network.

mod chart;
mod flame;
mod map;

use std::io::{self, Write};

use chart::Chart;
use flame::Flame;
use map::Segment;
use serde::Serialize;

use crate::Question;
use crate::explain::{Device, Effect, Explanation, Log, Moment, Oom, Remedy};
use crate::job::{Job, JobError};
use crate::sites::Sites;
use crate::text::grouped;

const TEMPLATE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPTS: [&str; 4] = [
    include_str!("common.js"),
    include_str!("chart.js"),
    include_str!("state.js"),
    include_str!("page.js"),
];

/// The points of all charts together, and the blocks of all maps. They bound the page's size.
const POINTS: usize = 100_000;
const BLOCKS: usize = 200_000;

/// The page of `vramsim report`.
#[derive(Clone, Debug, Serialize)]
pub struct Page {
    title: String,
    verdict: String,
    next: Vec<String>,
    /// The line to paste, which belongs to the first of `next`.
    command: Option<String>,
    tried_with: Option<String>,
    remedies: Vec<RemedyRow>,
    devices: Vec<DevicePage>,
}

#[derive(Clone, Debug, Serialize)]
struct RemedyRow {
    cells: [String; 6],
    effect: Effect,
    /// The effect that colours the row. Needing less is not shown as a gain if the job still fails.
    colour: Effect,
    needs: u64,
}

impl From<&Remedy> for RemedyRow {
    fn from(Remedy { outcome, effect }: &Remedy) -> Self {
        let colour =
            if *effect == Effect::Better && !outcome.fits { Effect::Same } else { *effect };
        Self { cells: outcome.cells(None), effect: *effect, colour, needs: outcome.min_capacity }
    }
}

#[derive(Clone, Debug, Serialize)]
struct DevicePage {
    name: String,
    findings: Vec<String>,
    chart: Chart,
    states: Vec<State>,
    /// The moments that have no map, to keep the page small.
    left_out: usize,
}

/// One moment, drawn.
#[derive(Clone, Debug, Serialize)]
struct State {
    name: String,
    event: Option<usize>,
    caption: String,
    request: Option<u64>,
    parts: [(u64, &'static str); 8],
    /// The free memory that each of the worst sites pins.
    pins: Vec<(u64, String)>,
    sites: Vec<String>,
    segments: Vec<Segment>,
    flame: Flame,
}

impl Page {
    /// Explains the job, and lays the answer out. `title` names the input.
    pub fn new(
        title: &str,
        job: &Job,
        logs: &[Log],
        question: &Question,
    ) -> Result<Self, JobError> {
        let answer = Explanation::new(job, logs, question)?;
        let mut ooms = answer.ooms.as_slice();
        let mut devices = Vec::new();
        for device in &answer.devices {
            let own;
            (own, ooms) = ooms.split_at(device.failures);
            devices.push(DevicePage::new(job, &answer, device, own));
        }
        let trial = answer.trial.as_ref();
        Ok(Self {
            title: title.to_owned(),
            command: trial.and_then(|trial| trial.command.clone()),
            tried_with: trial.map(|trial| trial.size.to_string()),
            verdict: answer.verdict,
            next: answer.advice.into_iter().map(|advice| advice.text).collect(),
            remedies: answer.remedies.iter().map(RemedyRow::from).collect(),
            devices,
        })
    }

    /// What happened, in words.
    pub fn verdict(&self) -> &str {
        &self.verdict
    }

    /// Writes the whole page.
    pub fn write_html(&self, mut output: impl Write) -> io::Result<()> {
        // With no `<` in it, nothing from a recording can end the element that holds the data.
        let data = serde_json::to_string(self)?.replace('<', "\\u003c");
        let script = SCRIPTS.concat();
        let page = TEMPLATE.replace("/* style */", STYLE).replace("/* script */", &script);
        output.write_all(page.replacen("/* data */", &data, 1).as_bytes())
    }
}

impl DevicePage {
    fn new(job: &Job, answer: &Explanation, device: &Device, ooms: &[Oom]) -> Self {
        let snapshot = &job.ranks()[device.rank_index].snapshot;
        let sites = Sites::new(snapshot, vramsim_core::DeviceId(device.place.device));
        let failures = ooms.iter().rev().filter_map(|oom| {
            let name = format!("OOM at event {}", grouped(oom.event? as u64));
            Some((name, oom.moment.as_ref()?, Some(oom)))
        });
        let (mut harmful, harmless): (Vec<_>, Vec<_>) =
            failures.partition(|(.., oom)| oom.is_some_and(|oom| !oom.workspace_search));
        let earlier = harmful.split_off(harmful.len().min(1));
        let peak = if !device.has_history { "At the dump" } else { "Peak of reserved memory" };
        let moments = (harmful.into_iter().chain([(peak.to_owned(), &device.peak, None)]))
            .chain(
                device
                    .peak_of_live
                    .iter()
                    .map(|moment| ("Peak of tensors".to_owned(), moment, None)),
            )
            .chain(earlier.into_iter().chain(harmless));

        let (mut states, mut left_out, mut blocks_left) =
            (Vec::new(), 0, BLOCKS / answer.devices.len());
        for (name, moment, oom) in moments {
            let blocks = moment.layout.parts.len();
            let has_layout = blocks > 0 || moment.breakdown.reserved == 0;
            if states.is_empty() || has_layout && blocks <= blocks_left {
                states.push(State::new(name, moment, oom, &sites, blocks > blocks_left));
                blocks_left = blocks_left.saturating_sub(blocks);
            } else {
                left_out += 1;
            }
        }
        Self {
            name: device.place.to_string(),
            findings: answer.findings(Some(device)),
            chart: Chart::new(device, ooms, POINTS / answer.devices.len()),
            states,
            left_out,
        }
    }
}

impl State {
    fn new(
        name: String,
        moment: &Moment,
        oom: Option<&Oom>,
        sites: &Sites<'_>,
        is_coarse: bool,
    ) -> Self {
        let mut caption = oom.map(|oom| oom.verdict.clone()).unwrap_or_default();
        if !moment.exact {
            caption += " The replay had diverged by now, so there is no map.";
        }
        Self {
            name,
            event: moment.event,
            caption,
            request: oom.and_then(|oom| oom.figures.requested),
            parts: moment.breakdown.parts(),
            pins: moment
                .pins
                .iter()
                .take(5)
                .filter(|pin| pin.pinned > moment.breakdown.reserved / 1000)
                .map(|pin| (pin.pinned, pin.holder.site.to_string()))
                .collect(),
            sites: moment.layout.sites.iter().map(ToString::to_string).collect(),
            segments: if moment.exact {
                map::segments(&moment.layout, is_coarse)
            } else {
                Vec::new()
            },
            flame: Flame::new(&moment.layout, sites),
        }
    }
}
