//! A recorded program at any batch.

use vramsim_core::Result;
use vramsim_replay::{Program, Step};

use super::Batch;
use super::requests::{given_sizes, optional_entries};
use super::size_model::SizeModel;
use crate::experiment::Experiment;

/// The most trials of each batch, each with other addresses and stream timing.
const MOST_TRIALS: usize = 15;
/// Long recordings get fewer, so that each batch takes about this many steps.
const STEP_BUDGET: usize = 1_000_000;

/// How a program's sizes follow the batch.
pub(super) struct SizeModels {
    /// With the index of each request's entry.
    pub requests: Vec<(usize, SizeModel)>,
    /// For the blocks that no request makes.
    pub given: Vec<SizeModel>,
    /// Whether much of it is guessed.
    pub is_estimate: bool,
}

pub(super) struct ScaledJob<'a> {
    pub experiment: Experiment<'a>,
    pub models: SizeModels,
}

impl ScaledJob<'_> {
    fn program_at(&self, batch: u64) -> Program {
        let mut program = self.experiment.run.replay.program.clone();
        let mut resize = |entry: usize, new_bytes| {
            if let Step::Allocate { size_bytes, .. } = &mut program.entries[entry].step {
                *size_bytes = new_bytes;
            }
        };
        let optional = optional_entries(self.experiment.run);
        (0..optional.len()).filter(|&entry| optional[entry]).for_each(|entry| resize(entry, 0));
        self.models
            .requests
            .iter()
            .for_each(|&(entry, model)| resize(entry, model.size_bytes(batch)));
        for (size_bytes, model) in given_sizes(&mut program).zip(&self.models.given) {
            *size_bytes = model.size_bytes(batch);
        }
        if self.experiment.settings != self.experiment.run.settings {
            program.entries.retain(|entry| !matches!(entry.step, Step::SetExpandable(_)));
        }
        program
    }

    pub fn try_batch(&self, batch: u64) -> Result<Batch> {
        let experiment = Experiment {
            program: std::borrow::Cow::Owned(self.program_at(batch)),
            is_edited: true,
            ..self.experiment.clone()
        };
        let trials =
            (STEP_BUDGET / experiment.program.entries.len().max(1)).clamp(1, MOST_TRIALS) | 1;
        let outcomes = experiment.outcomes(trials)?;
        let (fits, stats) = (outcomes.fits(), &outcomes.typical().1.stats);
        Ok(Batch {
            batch,
            fits,
            borderline: outcomes.is_borderline(),
            peak_requested: match fits {
                true => stats.requested_bytes.all.peak,
                false => experiment.unbounded()?.stats.requested_bytes.all.peak,
            },
            peak_reserved: fits.then_some(stats.reserved_bytes.all.peak),
            retries: fits.then_some(stats.num_alloc_retries),
        })
    }
}
