//! The same program on PyTorch's allocator and on `native`, call by call.

mod compare;
mod devices;
mod known;
mod statistics;
mod tally;
mod twin;

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Result, bail};
pub use compare::{Difference, gist};
use devices::Ours;
pub use tally::{Counts, Tally};
use twin::{Parting, Twin};
use vramsim_sim::Rule;
use vramsim_sim::run::{Verdict, run_on};
use vramsim_sim::scenario::Scenario;
use vramsim_sim::subject::{Command, Reply, Subject};

use crate::programs::{BACKEND, total_bytes};
use crate::pytorch::{Release, Thrown};

thread_local! {
    /// The runner owns its subject, so the twin lives here, where it can be read afterwards.
    static TWIN: RefCell<Option<Result<Twin>>> = const { RefCell::new(None) };
}

/// Runs a generated program on both. It loads PyTorch, so a process can do it only once.
pub fn compare(release: &Release, scenario: &Scenario) -> Result<(Tally, Option<Difference>)> {
    let machine = Ours::new(&scenario.setup);
    let call = |command: &Command| {
        TWIN.with_borrow_mut(|twin| match twin {
            Some(Ok(twin)) => twin.call(command),
            _ => Ok(Reply::Unavailable),
        })
    };
    let build = |device, _: &str| {
        let (settings, sizes) = (&scenario.setup.settings, total_bytes(&scenario.setup));
        TWIN.set(Some(Twin::new(release, settings, sizes, machine.clone(), device)));
        Ok(Box::new(call) as Box<dyn Subject>)
    };
    let report = run_on(scenario, BACKEND, &build, Arc::new(machine.clone()), &machine);
    let Some(twin) = TWIN.take() else { bail!("the program cannot run: {:?}", report.verdict) };
    let Twin { tally, parting, .. } = match twin.map_err(anyhow::Error::downcast::<Thrown>) {
        Ok(twin) => twin,
        Err(Ok(refusal)) => {
            let (ours, theirs) = ("it accepts them".to_owned(), refusal.to_string());
            return Ok((Tally::default(), Some(Difference::new("the settings", ours, theirs))));
        }
        Err(Err(error)) => return Err(error),
    };
    let rule = report.broken_rule();
    let difference = match (parting, report.verdict) {
        (Some(Parting::Unexplained(difference)), _) => Some(difference),
        // The checker takes the newest scope to win, as it does from 2.10 on.
        _ if rule == Some(Rule::GraphMemory) && !release.is_at_least(10) => None,
        (_, Verdict::Failed(failure)) => {
            Some(Difference { kind: "native broke a rule".into(), detail: failure.to_string() })
        }
        _ => None,
    };
    Ok((tally, difference))
}
