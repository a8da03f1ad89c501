//! `vramsim tune`.

use std::path::PathBuf;

use crate::tune::{Question, Report};
use anyhow::Result;
use indicatif::ProgressStyle;

use super::flags::{RunFlags, ShellFlag, SizeFlags};
use super::input::read_job;
use super::{Console, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot, a folder with one for each rank, or - for standard input.
    trace: PathBuf,
    #[command(flatten)]
    size: SizeFlags,
    /// Rule out expandable segments, which CUDA IPC and some platforms cannot use.
    #[arg(long)]
    no_expandable: bool,
    /// Rule out backend:cudaMallocAsync.
    #[arg(long)]
    no_async: bool,
    #[command(flatten)]
    shell: ShellFlag,
    #[command(flatten)]
    runs: RunFlags,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Verdict> {
    let question = Question {
        size: arguments.size.size(),
        rules_out_expandable: arguments.no_expandable,
        rules_out_driver_pool: arguments.no_async,
        torch_version: arguments.runs.torch,
        shell: arguments.shell.shell(),
        ..Question::default()
    };

    let job = read_job(&arguments.trace, console)?;
    let runs = arguments.runs.runs(&job)?;
    let style = ProgressStyle::with_template("trying settings {wide_bar} {pos}/{len}")?;
    let bar = console.progress(None, style);
    let report = Report::new(&runs, &question, |done, most| {
        bar.set_length(most as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    let report = report?;
    console.print(&report)?;
    Ok(report.fits.into())
}
