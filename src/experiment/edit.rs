//! Scaling the blocks of one call site.

use std::str::FromStr;

use serde::Serialize;
use vramsim_core::{BlockState, Tag};
use vramsim_replay::{Program, Step};
use vramsim_traces::{Frame, Stacks};

/// Multiplies the size of every block whose stack passes through a site. 0 drops them.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Edit {
    /// `file.py:LINE`, `file.py`, or a function's name. A file is matched by the end of its path.
    pub site: String,
    /// The factor.
    pub factor: f64,
}

/// The text is not a site and a factor.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "write it as SITE=FACTOR, such as model.py:120=0.5 or cross_entropy=2; the factor is from 0 to 1,000"
)]
pub struct ParseEditError;

impl FromStr for Edit {
    type Err = ParseEditError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (site, factor) = text.rsplit_once('=').ok_or(ParseEditError)?;
        Self::scaling(site, factor)
    }
}

impl Edit {
    /// Scales the blocks of a site by a factor such as `0.5`, `50%` or `2x`.
    pub fn scaling(site: &str, factor: &str) -> Result<Self, ParseEditError> {
        let factor = match factor.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
            None => factor.trim().trim_end_matches('x').parse(),
        };
        let factor = factor.ok().filter(|factor| (0.0..=1000.0).contains(factor));
        Ok(Self { site: site.trim().to_owned(), factor: factor.ok_or(ParseEditError)? })
    }

    /// Drops the blocks of a site.
    pub fn dropping(site: &str) -> Self {
        Self { site: site.trim().to_owned(), factor: 0.0 }
    }

    fn matches(&self, frame: Frame<'_>) -> bool {
        let with_line =
            self.site.rsplit_once(':').and_then(|(file, line)| Some((file, line.parse().ok()?)));
        let (file, line) = with_line.unwrap_or((&self.site, frame.line));
        let folder = frame.filename.strip_suffix(file).filter(|_| !file.is_empty());
        let is_file =
            folder.is_some_and(|folder| folder.is_empty() || folder.ends_with(['/', '\\']));
        is_file && line == frame.line || frame.name == self.site
    }

    /// Changes the program, and returns how many blocks that touched.
    pub(crate) fn apply(&self, stacks: &Stacks, program: &mut Program) -> usize {
        let is_edited = |&tag: &Tag| stacks.frames(tag).any(|frame| self.matches(frame));
        let edited: std::collections::BTreeSet<_> = stacks.tags().filter(is_edited).collect();
        let requests = program.entries.iter_mut().filter_map(|entry| match &mut entry.step {
            Step::Allocate { size_bytes, stack, .. } => Some((*stack, size_bytes)),
            _ => None,
        });
        let runs = program.start.iter_mut().flat_map(|segment| &mut segment.layout.runs);
        let held =
            runs.flat_map(|run| &mut run.blocks).filter(|block| block.state != BlockState::Free);
        let sizes = requests.chain(held.map(|block| (block.tag, &mut block.requested_bytes)));
        let scale = |(_, size_bytes): (_, &mut u64)| {
            *size_bytes = (*size_bytes as f64 * self.factor).ceil() as u64
        };
        sizes.filter(|(tag, _)| edited.contains(tag)).map(scale).count()
    }
}
