//! The text form of the largest batch.

use std::fmt::{self, Display, Formatter};

use super::{Batch, Report};
use crate::text::{Mebibytes, grouped, or_empty, paragraph, paragraphs, row, table};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let size = Mebibytes(self.size.bound_bytes().unwrap_or(u64::MAX));
        let verdict = match (grouped(self.max_batch), self.max_batch > 0, self.estimate) {
            (_, false, false) => format!("No batch fits in {size}, not even 1"),
            (_, false, true) => format!("An estimate: no batch fits in {size}, not even 1"),
            (batch, true, false) => format!("The largest batch that fits in {size} is {batch}"),
            (batch, true, true) => {
                format!("An estimate: the largest batch that fits in {size} is about {batch}")
            }
        };
        let gap = self.gap.as_ref().filter(|_| self.max_batch > 0 || self.borderline);
        let doubt =
            gap.map(|gap| format!(", but the recording cannot tell for the whole job: {gap}"));
        paragraph(f, ["", ""], format!("{verdict}{}.", or_empty(&doubt)))?;
        if let Some(safe) = self.safe_batch.filter(|&safe| safe < self.max_batch) {
            writeln!(f, "That is borderline; {} fits in every placement tried.", grouped(safe))?;
        }
        let (first, last): (Vec<_>, _) = self.caveats.iter().partition(|it| it.qualifies_verdict());
        paragraphs(f, "", ["", ""], self.advice.as_slice())?;
        paragraphs(f, "", ["", ""], &first)?;

        let recorded: Vec<_> = self.recorded_batches.iter().map(|&it| grouped(it)).collect();
        let from = format!("batch {}, {}", recorded.join(" and "), self.place);
        let conf = if self.conf.is_empty() { "none" } else { &self.conf };
        writeln!(f)?;
        table(f, "<<", [row!["settings", conf], row!["size", self.size], row!["from", from]])?;
        writeln!(f)?;
        let header = row!["batch", "requested", "reserved", "retries", "fits"];
        table(f, ">>>><", [header].into_iter().chain(self.batches.iter().map(cells)))?;
        paragraphs(f, "\n", ["", ""], &last)
    }
}

fn cells(batch: &Batch) -> [String; 5] {
    let reserved = batch.peak_reserved.map_or("-".into(), |bytes| Mebibytes(bytes).to_string());
    let retries = batch.retries.map_or("-".to_owned(), grouped);
    row![grouped(batch.batch), Mebibytes(batch.peak_requested), reserved, retries, batch.verdict()]
}
