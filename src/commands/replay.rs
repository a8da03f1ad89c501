//! `vramsim replay`.

use std::path::PathBuf;

use crate::parse_size;
use crate::replay::{Options, Report};
use anyhow::{Context, Result, bail};
use vramsim_core::{DeviceId, Settings, TorchVersion};
use vramsim_traces::Snapshot;

use super::input::{check_conf, name_of, read_snapshot};
use super::{Console, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot: a pickle, JSON or trace_plot page, plain or compressed; - for standard input.
    trace: PathBuf,
    /// A PYTORCH_CUDA_ALLOC_CONF string to use in place of the recorded one.
    #[arg(long, value_name = "SETTINGS")]
    conf: Option<String>,
    /// The memory that the device has for the allocator, such as 24GiB [default: noted, or inferred].
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    capacity: Option<u64>,
    /// PyTorch's per-process memory fraction, as a size [default: noted, or inferred].
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    limit: Option<u64>,
    /// Replay only this device [default: all that have data].
    #[arg(long, value_name = "INDEX")]
    device: Option<u32>,
    /// Follow this PyTorch release's rules, such as 2.5 [default: noted, or inferred].
    #[arg(long, value_name = "VERSION")]
    torch: Option<TorchVersion>,
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Verdict> {
    let (conf, version) =
        (check_conf(arguments.conf.as_deref(), arguments.torch)?, arguments.torch);
    let parse = |conf| {
        Settings::parse_as_torch(conf, version.unwrap_or_default())
            .or_else(|_| Settings::parse(conf))
    };
    let mut options = Options::default();
    options.settings = conf.as_deref().map(parse).transpose().context("--conf")?;
    options.capacity_bytes = arguments.capacity;
    options.limit_bytes = arguments.limit;
    options.torch_version = arguments.torch;

    let snapshot = read_snapshot(&arguments.trace, console)?;
    let devices = chosen_devices(&snapshot, arguments.device)?;
    let report =
        Report::new(&snapshot, &devices, &options).with_context(|| name_of(&arguments.trace))?;
    console.print(&report)?;
    Ok(report.is_exact().into())
}

fn chosen_devices(snapshot: &Snapshot, chosen: Option<u32>) -> Result<Vec<DeviceId>> {
    let devices = snapshot.devices();
    let Some(chosen) = chosen.map(DeviceId) else { return Ok(devices) };
    if !devices.contains(&chosen) {
        let others: Vec<_> = devices.iter().map(DeviceId::to_string).collect();
        let others = if others.is_empty() { "none".to_owned() } else { others.join(", ") };
        bail!("the snapshot has no data for device {chosen}; devices with data: {others}");
    }
    Ok(vec![chosen])
}
