//! The text form of a what-if answer.

use std::fmt::{self, Display, Formatter};

use super::{DeviceReport, Report, Verdict};
use crate::job::SizeSource;
use crate::text::{Mebibytes, counted, duration, grouped, paragraphs, row, table, write_sections};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_sections(f, &self.devices, |device| &device.place)
    }
}

impl Display for DeviceReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_verdict(f)?;
        let (first, last): (Vec<_>, _) = self.caveats.iter().partition(|it| it.qualifies_verdict());
        paragraphs(f, "", ["", ""], &first)?;
        paragraphs(f, "", ["", ""], self.advice.as_slice())?;
        let baseline = if self.request_log { "by default" } else { "as recorded" };
        let (calls, time) = (grouped(self.driver_calls), duration(self.driver_time_us));
        let rows = [
            row!["settings", if self.conf.is_empty() { "none" } else { &self.conf }],
            row!["size", self.size],
            row!["peak requested", Mebibytes(self.peak_requested)],
            row!["peak reserved", self.peak()],
            row![baseline, Mebibytes(self.recorded_peak_reserved)],
            row!["retries", grouped(self.stat("num_alloc_retries"))],
            row!["OOMs", grouped(self.stat("num_ooms"))],
            row!["driver calls", format!("{calls}, about {time}")],
        ];
        let edited = self.edited_blocks.iter().copied().reduce(usize::saturating_add);
        writeln!(f)?;
        table(
            f,
            "<<",
            rows.into_iter().chain(edited.map(|it| row!["edited", counted(it, "block")])),
        )?;
        paragraphs(f, "\n", ["", ""], &last)
    }
}

impl DeviceReport {
    fn stat(&self, key: &str) -> u64 {
        self.memory_stats.get(key).map_or(0, |value| value.unsigned_abs())
    }

    fn peak(&self) -> String {
        let [low, high] = self.peak_reserved_range.map(Mebibytes);
        let peak = Mebibytes(self.stat("reserved_bytes.all.peak"));
        match self.estimate {
            _ if low == high => peak.to_string(),
            true => format!("{peak} ({low} to {high}, an estimate)"),
            false => {
                format!("{peak} ({low} to {high}, over {} placements and timings)", self.trials)
            }
        }
    }

    fn write_verdict(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let peak = Mebibytes(self.stat("reserved_bytes.all.peak"));
        let size = self.size.bound_bytes().map(Mebibytes);
        // The peak comes first if the user gave no size and the job had room.
        if size.is_none()
            || self.size.source == SizeSource::Noted && self.fits && self.fatal_oom.is_none()
        {
            let change = peak.0 as f64 / self.recorded_peak_reserved.max(1) as f64 - 1.0;
            let baseline =
                if self.request_log { "a run with default settings" } else { "the recording" };
            let against = match change * 100.0 {
                percent if percent.abs() < 0.05 => format!("as in {baseline}"),
                percent => format!("{percent:+.1}% against {baseline}"),
            };
            writeln!(f, "It would reserve {peak} at its peak, {against}.")?;
        }
        let Some(size) = size else {
            return writeln!(f, "To see whether it fits a card, add --gpu, --capacity or --limit.");
        };
        let verb = match (self.fits, self.fatal_oom) {
            (true, Some(_)) => "gets past the recorded OOM",
            (true, None) => "fits",
            (false, _) => "does not fit",
        };
        match self.verdict {
            Verdict::MaySurvive => {
                return writeln!(
                    f,
                    "Not every request fits in {size}, but the job may survive that."
                );
            }
            Verdict::Fits | Verdict::Fails => writeln!(f, "It {verb} in {size}.")?,
            Verdict::ProbablyFits | Verdict::ProbablyFails => writeln!(
                f,
                "It probably {verb} in {size}, but it is borderline: {} of {} placements and timings fit.",
                self.fitting_trials, self.trials
            )?,
        }
        let least = self.min_capacity.map(Mebibytes);
        least.map_or(Ok(()), |least| writeln!(f, "With these settings it needs about {least}."))
    }
}
