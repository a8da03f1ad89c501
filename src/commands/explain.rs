//! `vramsim explain`.

use std::path::PathBuf;

use crate::explain::{Explanation, Question};
use anyhow::Result;
use vramsim_core::DeviceId;

use super::evidence::Evidence;
use super::flags::{RunFlags, ShellFlag, SizeFlags};
use super::{Console, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot, a log, a folder of them, the error message in quotes, or - for standard input.
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    size: SizeFlags,
    #[command(flatten)]
    shell: ShellFlag,
    #[command(flatten)]
    runs: RunFlags,
}

impl Arguments {
    pub fn question(&self) -> Question {
        Question {
            size: self.size.size(),
            device: self.runs.device.map(DeviceId),
            torch_version: self.runs.torch,
            shell: self.shell.shell(),
        }
    }
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Verdict> {
    let (job, logs) = Evidence::read(&arguments.files, console)?;
    console.print(&Explanation::new(&job, &logs, &arguments.question())?)?;
    Ok(Verdict::Yes)
}
