//! An explanation as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use vramsim_core::Bytes;

use super::log::Form;
use super::run::{Device, Moment};
use super::{Cause, Effect, Explanation, Oom, remedies, summary};
use crate::Printable;
use crate::text::{Mebibytes, counted, duration, grouped};

const WIDTH: usize = 96;
const LISTED: usize = 5;
const HOW_TO_RECORD: &str = "
To have remedies tested, and see who holds the memory, record the job's history and explain that:
  with vramsim.record(\"run.pickle\"):  # or: python -m vramsim record -- train.py
      train()
";

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        paragraph(f, "", "", &self.verdict)?;
        if let Some((first, others)) = self.next.split_first() {
            paragraph(f, "\nNext: ", "      ", first)?;
            if let Some(command) = self.trial.as_ref().and_then(|trial| trial.command.as_ref()) {
                writeln!(f, "        {command}")?;
            }
            others.iter().try_for_each(|step| paragraph(f, "Or:   ", "      ", step))?;
        }
        let lead = self.failure();
        if let Some(oom) = lead.filter(|oom| oom.form != Form::Snapshot) {
            message(f, oom)?;
        }
        if let Some(device) = self.devices.first() {
            self.device(f, device, lead)?;
        }
        self.other_devices(f)?;
        self.other_messages(f)?;
        let can_record = lead.is_none_or(|oom| !matches!(oom.form, Form::Host | Form::Metal));

        f.write_str(if can_record && !self.has_history() { HOW_TO_RECORD } else { "" })
    }
}

impl Explanation {
    fn device(&self, f: &mut Formatter<'_>, device: &Device, oom: Option<&Oom>) -> fmt::Result {
        let failure = oom.and_then(|oom| Some((oom, oom.moment.as_ref()?)));
        let moment = failure.map_or(&device.peak, |(_, moment)| moment);
        let when = match (failure, moment.event) {
            (Some(_), _) => "at the failure",
            (None, Some(_)) => "at the peak",
            (None, None) => "at the dump",
        };
        let place = moment
            .event
            .map(|event| format!(", event {}", grouped(event as u64)))
            .unwrap_or_default();

        writeln!(f, "\nMemory {when} ({}{place})", device.place)?;
        rows(f, &moment.breakdown.parts())?;
        writeln!(f, "  {:>11}  reserved by PyTorch", Bytes(moment.breakdown.reserved))?;
        if let Some((oom, _)) = failure {
            surroundings(f, oom)?;
        }
        pins(f, moment)?;
        let live_peak = device.peak_of_live.as_ref().filter(|_| failure.is_none());
        holders(f, live_peak.unwrap_or(moment), live_peak.map_or(when, |_| "when tensors peaked"))?;
        self.remedies(f)?;
        list(f, "Also", &self.findings(device))
    }

    /// What the verdict leaves out.
    pub(crate) fn findings(&self, device: &Device) -> Vec<String> {
        // The findings say these two in more detail.
        let is_new = |text: &&String| {
            !text.contains("mid-run")
                && !text.contains("vramsim replay")
                && !device.noted.doubts.contains(text)
        };
        let caveats = self.trial.iter().flat_map(|trial| &trial.caveats).filter(is_new).cloned();
        summary::findings(device, &self.verdict)
            .into_iter()
            .chain(caveats)
            .chain(self.notes.clone())
            .collect()
    }

    /// The best few, the recorded settings, and the worst as a warning.
    fn remedies(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(trial) = &self.trial else { return Ok(()) };
        let place =
            if self.devices.len() > 1 { format!(" on {}", trial.place) } else { String::new() };
        writeln!(
            f,
            "\nOf {} tried{place}, with {}",
            counted(self.remedies.len(), "setting"),
            trial.size
        )?;
        let with = |effect| self.remedies.iter().filter(move |remedy| remedy.effect == effect);
        let mut row = |[fits, needs, peak, time, conf]: [&dyn Display; 5]| {
            writeln!(f, "  {fits:<8} {needs:>11} {peak:>11} {time:>12}  {conf}")
        };
        row([&"fits", &"needs", &"peak", &"driver time", &"settings"])?;
        let worst = with(Effect::Worse).rev().take(2).collect::<Vec<_>>().into_iter().rev();
        for remedy in with(Effect::Better).take(3).chain(with(Effect::Recorded)).chain(worst) {
            let outcome = &remedy.outcome;
            let note = match remedy.effect {
                Effect::Recorded => " (as recorded)",
                Effect::Worse => " (worse: avoid)",
                _ if outcome.estimate => " (an estimate)",
                _ => "",
            };
            let (needs, peak) = (Mebibytes(outcome.min_capacity), Mebibytes(outcome.peak_reserved));
            let conf = format!("{}{note}", Printable(remedies::name(&outcome.conf)));
            row([&outcome.verdict(), &needs, &peak, &duration(outcome.driver_time_us), &conf])?;
        }
        if let Some(ours) = &trial.compact {
            let (needs, peak) = (Mebibytes(ours.min_capacity), Mebibytes(ours.peak_reserved));
            let conf = "backend:compact (by vramsim.install(), not a PyTorch setting)";
            row([&ours.verdict(), &needs, &peak, &duration(ours.driver_time_us), &conf])?;
        }
        Ok(())
    }

    fn other_devices(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.devices.len() > 1 {
            writeln!(f, "\nAll devices, worst first: peak reserved, and peak in tensors")?;
        }
        for device in self.devices.iter().filter(|_| self.devices.len() > 1) {
            let (reserved, live) = (Bytes(device.peak_reserved), Bytes(device.peak_live));
            let outcome = match (device.failures, device.recording_cut_short) {
                (0, _) => String::new(),
                (_, true) => ", ran out of memory".to_owned(),
                (count, false) => format!(", survived {}", counted(count, "failure")),
            };
            writeln!(f, "  {reserved:>11} {live:>11}  {}{outcome}", device.place)?;
        }
        Ok(())
    }

    /// One entry for each cause among the messages.
    fn other_messages(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut groups: BTreeMap<(bool, Cause), Vec<usize>> = BTreeMap::new();
        for (index, oom) in self.ooms.iter().enumerate() {
            if oom.form != Form::Snapshot && Some(index) != self.lead {
                groups.entry((oom.form == Form::Warning, oom.cause)).or_default().push(index);
            }
        }
        let lead =
            self.lead.map(|index| &self.ooms[index]).filter(|oom| oom.form != Form::Snapshot);
        let entry = |group: &Vec<usize>| {
            let first = &self.ooms[group[0]];
            let place = match group.len() {
                1 => format!("At {}", place(first)),
                count => format!("{}, from {}", counted(count, "message"), place(first)),
            };
            let is_alike =
                lead.is_some_and(|lead| (lead.cause, lead.form) == (first.cause, first.form));
            format!("{place}: {}", if is_alike { "the same cause." } else { &first.verdict })
        };
        list(f, "Other messages", &groups.values().map(entry).collect::<Vec<_>>())
    }
}

fn place(oom: &Oom) -> String {
    let line =
        oom.line.zip(oom.source.as_ref()).map(|(line, source)| format!("line {line} of {source}"));
    let rank = oom.rank.map(|rank| format!("rank {rank}"));
    let device = oom.device.map(|device| format!("GPU {device}"));
    [line, rank, device].into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn message(f: &mut Formatter<'_>, oom: &Oom) -> fmt::Result {
    if let Some(allocated) = oom.figures.allocated {
        writeln!(f, "\nMemory at the failure ({})", Printable(&place(oom)))?;
        let pools = oom.figures.private_pools.unwrap_or(0);
        let unused = oom.figures.unused.unwrap_or(0) - pools;
        let totals = [
            (allocated, "tensors"),
            (pools, "free in private pools"),
            (unused, "reserved by PyTorch, but unused"),
        ];
        match oom.breakdown {
            Some(breakdown) => rows(f, &breakdown.parts())?,
            None => rows(f, &totals)?,
        }
        surroundings(f, oom)?;
    }
    list(f, "Also", &oom.notes)
}

/// The rest of the device, and how near the request came.
fn surroundings(f: &mut Formatter<'_>, oom: &Oom) -> fmt::Result {
    let figures = &oom.figures;
    let rest = [
        (figures.outside_pytorch, "this process, outside PyTorch"),
        (figures.other_processes.filter(|&bytes| bytes > 32 << 20), "other processes"),
        (figures.elsewhere(), "other processes, and this one outside PyTorch"),
        (figures.free, "free on the GPU"),
    ];
    rows(f, &rest.map(|(bytes, name)| (bytes.unwrap_or(0), name)))?;
    let site = oom.site.as_ref().filter(|site| site.phase != crate::sites::Phase::Unknown);
    if let Some(site) = site {
        writeln!(f, "  The request came from: {site}")?;
    }
    let needed = figures.segment.or(figures.requested).unwrap_or(0);
    match (oom.limit_range, oom.short_by) {
        (Some(range), _) => {
            let reach = figures.reserved().unwrap_or(0) + needed;
            let miss = [range[1], range[0]].map(|limit| reach.saturating_sub(limit));
            writeln!(
                f,
                "  It needed {} more, and missed by {}.",
                Bytes(needed),
                super::wording::mib_range(miss)
            )
        }
        (None, Some(bytes)) => {
            writeln!(f, "  It needed {} more, and missed by {}.", Bytes(needed), Bytes(bytes))
        }
        (None, None) => Ok(()),
    }
}

fn rows(f: &mut Formatter<'_>, rows: &[(u64, &str)]) -> fmt::Result {
    let mut rows = rows.iter().filter(|(bytes, _)| *bytes > 0);
    rows.try_for_each(|(bytes, name)| writeln!(f, "  {:>11}  {name}", Bytes(*bytes)))
}

fn pins(f: &mut Formatter<'_>, moment: &Moment) -> fmt::Result {
    let notable = moment.pins.iter().filter(|pin| pin.pinned > moment.breakdown.reserved / 100);
    for (index, pin) in notable.take(3).enumerate() {
        f.write_str(if index == 0 { "\nWhat pins the free memory\n" } else { "" })?;
        let (blocks, bytes) = (counted(pin.holder.blocks, "block"), Bytes(pin.holder.bytes));
        writeln!(f, "  {:>11}  by {blocks} ({bytes}): {}", Bytes(pin.pinned), pin.holder.site)?;
    }
    Ok(())
}

fn holders(f: &mut Formatter<'_>, moment: &Moment, when: &str) -> fmt::Result {
    let is_named = |holder: &super::Holder| holder.site != crate::sites::Site::default();
    if !moment.holders.iter().any(is_named) {
        return Ok(());
    }
    writeln!(f, "\nLargest holders {when}")?;
    let least_bytes = moment.breakdown.live / 200;
    for holder in moment.holders.iter().take(LISTED).filter(|holder| holder.bytes >= least_bytes) {
        writeln!(
            f,
            "  {:>11}  {} ({})",
            Bytes(holder.bytes),
            holder.site,
            counted(holder.blocks, "block")
        )?;
    }
    let phases = moment.phases.iter().map(|share| (share.name.to_string(), share.bytes));
    let labels = moment.annotations.iter().map(|share| (share.name.clone(), share.bytes));
    for (title, shares) in
        [("By phase: ", phases.collect::<Vec<_>>()), ("By annotation: ", labels.collect())]
    {
        let notable = shares.iter().take(LISTED).filter(|(_, bytes)| *bytes >= least_bytes);
        let items: Vec<_> =
            notable.map(|(name, bytes)| format!("{name} {}", Bytes(*bytes))).collect();
        if !items.is_empty() {
            paragraph(f, &format!("  {title}"), "    ", &items.join(", "))?;
        }
    }
    Ok(())
}

fn list(f: &mut Formatter<'_>, title: &str, items: &[String]) -> fmt::Result {
    if !items.is_empty() {
        writeln!(f, "\n{title}")?;
    }
    items.iter().try_for_each(|item| paragraph(f, "  - ", "    ", item))
}

/// Wraps text, but never between a number and its unit.
fn paragraph(f: &mut Formatter<'_>, first: &str, indent: &str, text: &str) -> fmt::Result {
    let text = Printable(text).to_string();
    let mut words: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match words.last_mut() {
            Some(last) if word.get(1..3) == Some("iB") || word.starts_with("bytes") => {
                *last += &format!(" {word}")
            }
            _ => words.push(word.to_owned()),
        }
    }
    let mut line = first.to_owned();
    for (index, word) in words.iter().enumerate() {
        if index > 0 && line.chars().count() + 1 + word.chars().count() > WIDTH {
            writeln!(f, "{}", std::mem::replace(&mut line, indent.to_owned()))?;
        } else if index > 0 {
            line.push(' ');
        }
        line += word;
    }
    writeln!(f, "{line}")
}
