//! The text form of a search's result.

use std::fmt::{self, Display, Formatter};

use super::Report;
use crate::search::write_table;
use crate::text::{Mebibytes, paragraph, paragraphs};

const LISTED: usize = 8;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some((worst, others)) = self.devices.split_first() else { return Ok(()) };
        if let Some(gap) = self.devices.iter().flat_map(|device| &device.gaps).next() {
            paragraph(
                f,
                ["", ""],
                format!("The recording cannot tell what the whole job needs: {gap}."),
            )?;
            writeln!(f)?;
        }
        for advice in &self.advice {
            paragraph(f, ["", ""], advice)?;
            if advice.value.changes_settings() {
                writeln!(f, "\n    {}", self.command)?;
            }
            writeln!(f)?;
        }
        match others {
            [] => writeln!(f, "With {}:\n", worst.size)?,
            _ => writeln!(f, "On {}, the worst, with {}:\n", worst.place, worst.size)?,
        }
        let mut listed: Vec<_> = worst.candidates.iter().take(LISTED).collect();
        listed.extend(Some(&worst.recorded).filter(|recorded| !listed.contains(recorded)));
        let note = |candidate| (candidate == &worst.recorded).then_some("as recorded");
        write_table(f, listed.into_iter().map(|candidate| candidate.cells(note(candidate))))?;
        if !others.is_empty() {
            writeln!(f, "\nUnder the first of these settings:")?;
        }
        for device in others {
            let (needs, verdict) = (Mebibytes(device.best().min_capacity), device.best().verdict);
            writeln!(f, "  {} needs {needs} (fits: {verdict})", device.place)?;
        }
        let compact = self.devices.iter().filter_map(|device| device.compact.as_ref());
        if let Some(compact) = compact.max_by_key(|compact| (!compact.fits, compact.min_capacity)) {
            let [fits, needs, peak, ..] = compact.cells(None);
            writeln!(
                f,
                "\nvramsim's own allocator, backend:compact, would need {needs} and peak at {peak} (fits: {fits}).\n\
                 It is not a PyTorch setting: call vramsim.install() before the job uses CUDA."
            )?;
        }
        // A caveat on any rank's verdict is one on the whole job's.
        let of_others = others.iter().flat_map(|it| &it.caveats).find(|it| it.qualifies_verdict());
        let has_own = worst.caveats.iter().any(|it| it.qualifies_verdict());
        let caveats: Vec<_> =
            of_others.filter(|_| !has_own).into_iter().chain(&worst.caveats).collect();
        paragraphs(f, "\n", ["", ""], &caveats)
    }
}
