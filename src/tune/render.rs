//! The text form of a search's result.

use std::fmt::{self, Display, Formatter};

use super::{Candidate, DeviceReport, Report};
use crate::text::{Mebibytes, Printable, duration, grouped};

const LISTED: usize = 8;
/// A gain of less than this share is not worth a change.
const WORTHWHILE: f64 = 0.02;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some((worst, others)) = self.devices.split_first() else { return Ok(()) };
        self.write_verdict(f, worst)?;
        if let Some(cut) = self.devices.iter().find_map(|device| device.cut) {
            writeln!(f, "{}", cut.caveat(worst.size.bound_bytes()))?;
        }
        let place = if others.is_empty() {
            "With".to_owned()
        } else {
            format!("On {}, the worst, with", worst.place)
        };
        writeln!(f, "\n{place} {}:\n", worst.size)?;
        worst.write_table(f)?;
        if !others.is_empty() {
            writeln!(f, "\nUnder the first of these settings:")?;
        }
        for device in others {
            let best = device.best();
            writeln!(
                f,
                "  {} needs {} (fits: {})",
                device.place,
                Mebibytes(best.min_capacity),
                best.verdict()
            )?;
        }
        let compact = self.devices.iter().filter_map(|device| device.compact.as_ref());
        if let Some(compact) = compact.max_by_key(|compact| (!compact.fits, compact.min_capacity)) {
            let (needs, peak) = (Mebibytes(compact.min_capacity), Mebibytes(compact.peak_reserved));
            writeln!(
                f,
                "\nvramsim's own allocator, backend:compact, would need {needs} and peak at {peak} (fits: {}).\n\
                 It is not a PyTorch setting: call vramsim.install() before the job uses CUDA.",
                compact.verdict()
            )?;
        }
        if !worst.caveats.is_empty() {
            writeln!(f, "\n{}", worst.caveats.join("\n"))?;
        }
        Ok(())
    }
}

impl Report {
    fn write_verdict(&self, f: &mut Formatter<'_>, worst: &DeviceReport) -> fmt::Result {
        let (best, recorded) = (worst.best(), &worst.recorded);
        let (needs, needed) = (Mebibytes(best.min_capacity), Mebibytes(recorded.min_capacity));
        let name = if best.conf.is_empty() {
            "no settings".to_owned()
        } else {
            Printable(&best.conf).to_string()
        };
        let gains = |device: &DeviceReport| {
            let (best, recorded) = (device.best(), &device.recorded);
            let is_less = |new: u64, old: u64| (new as f64) < old as f64 * (1.0 - WORTHWHILE);
            best.fits && (!recorded.fits || recorded.borderline && !best.borderline)
                || is_less(best.min_capacity, recorded.min_capacity)
                || is_less(best.peak_reserved, recorded.peak_reserved)
        };
        let size_doubt = worst.doubt.of_size(best.min_capacity).filter(|_| best != recorded);
        match worst.size.bound_bytes().map(Mebibytes) {
            Some(bound) if !self.fits && worst.doubt.survival.is_some() => {
                let why = worst.doubt.survival.as_deref().unwrap_or_default();
                return writeln!(
                    f,
                    "No setting that was tried meets every request in {bound}, but the job may survive that.\n\
                     {why}\n`vramsim explain` shows which requests those are."
                );
            }
            Some(bound) if !self.fits && size_doubt.is_some() => {
                let doubt = size_doubt.unwrap_or_default();
                writeln!(
                    f,
                    "Try {name}: the job then needs {needs} instead of {needed}, which is still over {bound}.\n{doubt}"
                )?;
            }
            Some(bound) if !self.fits => {
                let in_use = Mebibytes(worst.peak_requested);
                if worst.peak_requested > bound.0 {
                    writeln!(
                        f,
                        "No setting can make it fit in {bound}: the blocks in use alone need {in_use}."
                    )?;
                } else {
                    writeln!(f, "No setting that was tried makes it fit in {bound}.")?;
                }
                return writeln!(
                    f,
                    "Use a smaller batch or a larger card. With {name} it needs {needs}."
                );
            }
            _ if !self.devices.iter().any(gains) => {
                return writeln!(
                    f,
                    "Keep the settings as they are: none that was tried does better. The job needs {needed}."
                );
            }
            Some(bound) if !recorded.fits => {
                let verb = if worst.cut.is_some() { "gets past the recorded OOM" } else { "fits" };
                let doubt = if best.borderline { "probably " } else { "" };
                writeln!(
                    f,
                    "Use {name}: the job then {doubt}{verb} in {bound}. It needs {needs} instead of {needed}."
                )?;
            }
            _ => {
                let (peak, was) =
                    (Mebibytes(best.peak_reserved), Mebibytes(recorded.peak_reserved));
                writeln!(
                    f,
                    "Use {name}: the job then needs {needs} instead of {needed}, and peaks at {peak} instead of {was}."
                )?;
            }
        }
        writeln!(f, "\n    {}\n", self.command)
    }
}

impl DeviceReport {
    fn write_table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut row = |[fits, needs, peak, retries, time, conf]: [&dyn Display; 6]| {
            writeln!(f, "  {fits:<10} {needs:>11} {peak:>11} {retries:>8} {time:>12}  {conf}")
        };
        row([&"fits", &"needs", &"peak", &"retries", &"driver time", &"settings"])?;
        let is_listed = self.candidates.iter().take(LISTED).any(|listed| listed == &self.recorded);
        for candidate in
            self.candidates.iter().take(LISTED).chain((!is_listed).then_some(&self.recorded))
        {
            let conf = Printable(if candidate.conf.is_empty() { "none" } else { &candidate.conf });
            let note = match candidate {
                _ if candidate == &self.recorded => " (as recorded)",
                Candidate { estimate: true, .. } => " (an estimate)",
                _ => "",
            };
            let (needs, peak) =
                (Mebibytes(candidate.min_capacity), Mebibytes(candidate.peak_reserved));
            let (retries, time) = (grouped(candidate.retries), duration(candidate.driver_time_us));
            row([
                &candidate.verdict(),
                &needs,
                &peak,
                &retries,
                &time,
                &format_args!("{conf}{note}"),
            ])?;
        }
        Ok(())
    }
}

impl Candidate {
    pub(crate) fn verdict(&self) -> &'static str {
        match (self.fits, self.borderline) {
            (true, false) => "yes",
            (true, true) => "probably",
            (false, true) => "unlikely",
            (false, false) => "no",
        }
    }
}
