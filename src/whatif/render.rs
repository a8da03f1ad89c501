//! The text form of a what-if answer.

use std::fmt::{self, Display, Formatter};

use super::{DeviceReport, Report};
use crate::job::SizeSource;
use crate::text::{Mebibytes, Printable, counted, duration, grouped, write_sections};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_sections(f, &self.devices, |device| &device.place)
    }
}

impl Display for DeviceReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_verdict(f)?;
        if let Some(cut) = self.cut {
            writeln!(f, "{}", cut.caveat(self.size.bound_bytes()))?;
        }
        let mut row = |label: &str, value: &dyn Display| write!(f, "\n  {label:<16}{value}");
        row("settings", &Printable(if self.conf.is_empty() { "none" } else { &self.conf }))?;
        row("size", &self.size)?;
        row("peak requested", &Mebibytes(self.peak_requested))?;
        row("peak reserved", &self.peak())?;
        let baseline = if self.request_log { "by default" } else { "as recorded" };
        row(baseline, &Mebibytes(self.recorded_peak_reserved))?;
        row("retries", &grouped(self.stat("num_alloc_retries")))?;
        row("OOMs", &grouped(self.stat("num_ooms")))?;
        let (calls, time) = (grouped(self.driver_calls), duration(self.driver_time_us));
        row("driver calls", &format_args!("{calls}, about {time}"))?;
        if !self.edited_blocks.is_empty() {
            row("edited", &counted(self.edited_blocks.iter().sum(), "block"))?;
        }
        writeln!(f)?;
        if !self.caveats.is_empty() {
            writeln!(f, "\n{}", self.caveats.join("\n"))?;
        }
        Ok(())
    }
}

impl DeviceReport {
    fn stat(&self, key: &str) -> u64 {
        self.memory_stats.get(key).map_or(0, |value| value.unsigned_abs())
    }

    fn peak(&self) -> String {
        let ([low, high], peak) =
            (self.peak_reserved_range, Mebibytes(self.stat("reserved_bytes.all.peak")));
        let basis = match self.estimate {
            _ if low == high => return peak.to_string(),
            true => "an estimate".to_owned(),
            false => format!("over {} placements and timings", self.trials),
        };
        format!("{peak} ({} to {}, {basis})", Mebibytes(low), Mebibytes(high))
    }

    fn write_verdict(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let peak_bytes = self.stat("reserved_bytes.all.peak");
        let bound = self.size.bound_bytes().map(Mebibytes);
        // Nobody asked about the size, and the job had room, so the peak is the news.
        if bound.is_none()
            || self.size.source == SizeSource::Noted && self.fits && self.cut.is_none()
        {
            let change = peak_bytes as f64 / self.recorded_peak_reserved.max(1) as f64 - 1.0;
            let baseline =
                if self.request_log { "a run with default settings" } else { "the recording" };
            let against = match change * 100.0 {
                percent if percent.abs() < 0.05 => format!("as in {baseline}"),
                percent => format!("{percent:+.1}% against {baseline}"),
            };
            writeln!(f, "It would reserve {} at its peak, {against}.", Mebibytes(peak_bytes))?;
        }
        let Some(bound) = bound else {
            return writeln!(f, "To see whether it fits a card, add --gpu, --capacity or --limit.");
        };
        if let Some(why) = self.doubt.survival.as_ref().filter(|_| !self.fits) {
            writeln!(f, "Not every request fits in {bound}, but the job may survive that.\n{why}")?;
            return writeln!(f, "`vramsim explain` shows which requests those are.");
        }
        let verb = match (self.fits, self.cut) {
            (true, Some(_)) => "gets past the recorded OOM",
            (true, None) => "fits",
            (false, _) => "does not fit",
        };
        if self.borderline {
            let (fitting, trials) = (self.fitting_trials, self.trials);
            writeln!(
                f,
                "It probably {verb} in {bound}, but it is borderline: {fitting} of {trials} placements and timings fit."
            )?;
        } else {
            writeln!(f, "It {verb} in {bound}.")?;
        }
        if let Some(least_bytes) = self.min_capacity {
            write!(f, "With these settings it needs about {}. ", Mebibytes(least_bytes))?;
        }
        let is_over = !self.fits && self.size.bound_bytes() < Some(self.peak_requested);
        if let Some(doubt) = self.doubt.of_size(self.peak_requested).filter(|_| is_over) {
            writeln!(f, "`vramsim tune` looks for settings that need less.\n{doubt}")
        } else if is_over {
            writeln!(
                f,
                "No setting can help: the blocks in use alone need {}.",
                Mebibytes(self.peak_requested)
            )
        } else if !self.fits || self.borderline {
            writeln!(f, "`vramsim tune` looks for settings that need less.")
        } else {
            Ok(())
        }
    }
}
