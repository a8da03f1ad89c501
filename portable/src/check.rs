//! Running a function under many seeds.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Cause, Failure, Simulated};

pub(crate) const SEED_VARIABLE: &str = "VRAMSIM_SEED";
const DEFAULT_SEEDS: u64 = 100;
const BACK_ENDS: [&str; 4] =
    ["backend:native", "expandable_segments:True", "backend:compact", "backend:cudaMallocAsync"];

/// Runs `function` on the simulator under 100 seeds, and returns the first failure.
pub fn check<T, E: Display>(
    function: impl FnMut(&Simulated) -> Result<T, E>,
) -> Result<(), Failure> {
    Check::default().run(function)
}

/// A [`check`] with other seeds or settings.
///
/// A seed picks the back end, the driver's addresses, and the pace and order of the streams' work.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Check {
    seed_count: Option<u64>,
    seed: Option<u64>,
    settings: Option<String>,
}

impl Check {
    /// Runs this many seeds, from 0 on.
    pub fn seeds(self, count: u64) -> Self {
        Self { seed_count: Some(count), ..self }
    }

    /// Runs only this seed, as the environment variable `VRAMSIM_SEED` also does.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Uses these settings, in PyTorch's grammar, in place of each back end in turn.
    pub fn settings(self, conf: impl Into<String>) -> Self {
        Self { settings: Some(conf.into()), ..self }
    }

    /// Runs `function` once for each seed, on a new device, and returns the first failure.
    pub fn run<T, E: Display>(
        &self,
        mut function: impl FnMut(&Simulated) -> Result<T, E>,
    ) -> Result<(), Failure> {
        let unrun = |why| Failure { seed: None, settings: String::new(), cause: Cause::Error(why) };
        self.chosen_seeds().map_err(unrun)?.try_for_each(|seed| {
            let back_end = BACK_ENDS[(seed % BACK_ENDS.len() as u64) as usize];
            let settings = self.settings.as_deref().unwrap_or(back_end);
            let device = Simulated::new(seed, settings).map_err(|it| unrun(it.to_string()))?;
            let stopped = match catch_unwind(AssertUnwindSafe(|| function(&device).map(drop))) {
                Ok(returned) => returned.err().map(|error| Cause::Error(error.to_string())),
                Err(panic) => Some(Cause::Panic(message_of(&*panic).to_owned())),
            };
            // A race comes first, since it may be why the function stopped.
            let failure =
                |cause| Failure { seed: Some(seed), settings: settings.to_owned(), cause };
            device.first_race().or(stopped).map(failure).map_or(Ok(()), Err)
        })
    }

    fn chosen_seeds(&self) -> Result<std::ops::RangeInclusive<u64>, String> {
        let text = std::env::var_os(SEED_VARIABLE).unwrap_or_default();
        let text = text.to_string_lossy();
        let parse = || text.parse().map_err(|_| format!("{SEED_VARIABLE} is not a seed: {text:?}"));
        match self.seed.map(Ok).or((!text.is_empty()).then(parse)).transpose()? {
            Some(seed) => Ok(seed..=seed),
            None => {
                let last = self.seed_count.unwrap_or(DEFAULT_SEEDS).checked_sub(1);
                Ok(0..=last.ok_or("a check needs at least one seed")?)
            }
        }
    }
}

fn message_of(panic: &dyn Any) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
