//! `vramsim whatif`.

use std::path::PathBuf;

use crate::whatif::{Edit, Question, Report};
use anyhow::Result;

use super::flags::{RunFlags, SizeFlags};
use super::input::{check_conf, read_job};
use super::whole_file::WholeFile;
use super::{Console, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot, a folder with one for each rank, or - for standard input.
    trace: PathBuf,
    /// A PYTORCH_CUDA_ALLOC_CONF string to use in place of the recorded one.
    #[arg(long, value_name = "SETTINGS")]
    conf: Option<String>,
    #[command(flatten)]
    size: SizeFlags,
    /// Multiply the blocks made under a line, file or function, as in model.py:120=0.5.
    #[arg(long, value_name = "SITE=FACTOR")]
    scale: Vec<Edit>,
    /// Leave out the blocks made under a line, file or function.
    #[arg(long, value_name = "SITE")]
    drop: Vec<String>,
    /// Also write the simulated run as a snapshot.
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    runs: RunFlags,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Verdict> {
    let dropped = arguments.drop.iter().map(|site| Edit::dropping(site));
    let question = Question {
        conf: check_conf(arguments.conf.as_deref(), arguments.runs.torch)?,
        size: arguments.size.size(),
        edits: arguments.scale.iter().cloned().chain(dropped).collect(),
    };
    let file =
        arguments.output.as_deref().map(|path| WholeFile::create_beside(path, &arguments.trace));
    let file = file.transpose()?;

    let job = read_job(&arguments.trace, console)?;
    let runs = arguments.runs.runs(&job)?;
    let report = Report::new(&runs, &question)?;
    if let Some(file) = file {
        let snapshot = question.simulated_snapshot(&runs)?;
        file.write(|out| vramsim_traces::write(&snapshot, out))?;
    }
    console.print(&report)?;
    Ok(report.fits().into())
}
