//! `vramsim diff`.

use std::path::PathBuf;

use crate::diff::Report;
use anyhow::{Result, ensure};
use vramsim_core::DeviceId;

use super::input::read_job;
use super::{Console, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot, a folder with one for each rank, or - for standard input.
    first: PathBuf,
    /// The one to compare it with.
    second: PathBuf,
    /// Only this device [default: all that have data].
    #[arg(long, value_name = "INDEX")]
    device: Option<u32>,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Verdict> {
    let Arguments { first, second, device } = arguments;
    ensure!(first != "-" || second != "-", "only one recording can come from standard input");
    let (first, second) = (read_job(first, console)?, read_job(second, console)?);
    console.print(&Report::new(&first, &second, device.map(DeviceId))?)?;
    Ok(Verdict::Yes)
}
