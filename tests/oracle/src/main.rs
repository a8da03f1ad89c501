//! Runs PyTorch's own allocator beside vramsim's, with no GPU. See docs/oracle.md.

mod bench;
mod campaign;
mod checked;
mod child;
mod differential;
mod forward;
mod programs;
mod pytorch;
mod report;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use campaign::{Campaign, Mode, Summary};
use clap::Parser;
use pytorch::Release;
use vramsim_core::TorchVersion;

/// Runs PyTorch's own allocator beside vramsim's, with no GPU.
///
/// Exits with 0 on agreement, 1 on a difference or a fault, and 2 if it cannot run.
#[derive(Parser)]
#[command(name = "tests/oracle/run", bin_name = "tests/oracle/run")]
struct Arguments {
    /// Run only these scenario files or folders
    #[arg(conflicts_with_all = ["seed", "operations", "runs", "bench"])]
    scenarios: Vec<PathBuf>,
    /// The first seed; each further run takes the next
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Start runs until this many operations have been compared
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    operations: u64,
    /// Stop after this many seeds [default: no end, or 200 with --faults]
    #[arg(long, value_name = "N")]
    runs: Option<u64>,
    /// The PyTorch release, from 2.6 to 2.16
    #[arg(long, value_name = "VERSION", default_value_t = TorchVersion::DEFAULT)]
    torch: TorchVersion,
    /// Run PyTorch by itself, under the simulator's faults and checker
    #[arg(long, conflicts_with_all = ["operations", "bench"])]
    faults: bool,
    /// Time PyTorch, `native` and `compact`
    #[arg(long, conflicts_with_all = ["seed", "operations", "runs"])]
    bench: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Every run that differs is cut short, so with this many the target may never be reached.
const MOST_DIFFERING_RUNS: u64 = 100;

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(is_clean) => ExitCode::from(u8::from(!is_clean)),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(arguments: &Arguments) -> Result<bool> {
    let known = TorchVersion::new(2, 6)..=TorchVersion::new(2, 16);
    ensure!(known.contains(&arguments.torch), "the bridge is written for PyTorch 2.6 to 2.16");
    let cache = std::env::var_os("ORACLE_CACHE").context("start it through tests/oracle/run")?;
    let release = Release::prepare(arguments.torch, Path::new(&cache))?;
    if arguments.bench {
        return bench::run(&release, arguments.json).map(|()| true);
    }
    let mode = if arguments.faults { Mode::Faults } else { Mode::Compare };
    let mut campaign = Campaign { release: &release, mode, summary: Summary::default() };
    arguments.scenarios.iter().try_for_each(|path| campaign.run_path(path))?;
    if arguments.scenarios.is_empty() {
        run_seeds(&mut campaign, arguments)?;
    }
    let Summary { tally, confirmed_faults, mended_faults, findings, .. } = &campaign.summary;
    let claims = confirmed_faults.len() + mended_faults.len();
    let has_run = tally.runs > 0 || claims > 0 || !findings.is_empty();
    ensure!(has_run, "there was nothing that this release can run");
    if arguments.json {
        println!("{}", serde_json::to_string_pretty(&campaign.summary)?);
    } else {
        report::print(&campaign.summary, &release, mode);
    }
    Ok(campaign.summary.findings.is_empty())
}

fn run_seeds(campaign: &mut Campaign<'_>, arguments: &Arguments) -> Result<()> {
    if arguments.faults {
        let mut runs = 0..arguments.runs.unwrap_or(200);
        return runs.try_for_each(|run| campaign.run_seed(arguments.seed.wrapping_add(run)));
    }
    campaign.run_path(&repository().join("sim/scenarios"))?;
    for run in 0..arguments.runs.unwrap_or(u64::MAX) {
        campaign.run_seed(arguments.seed.wrapping_add(run))?;
        let Summary { tally, findings, .. } = &campaign.summary;
        let differing_runs: u64 = findings.values().map(|finding| finding.runs).sum();
        if tally.compared >= arguments.operations || differing_runs >= MOST_DIFFERING_RUNS {
            break;
        }
    }
    Ok(())
}

fn repository() -> &'static Path {
    let oracle = Path::new(env!("CARGO_MANIFEST_DIR"));
    oracle.ancestors().nth(2).unwrap_or(oracle)
}
