//! The flags that several commands share.

use crate::job::{Card, Job, JobError, Run, Size};
use crate::parse_size;
use crate::tune::Shell;
use vramsim_core::{DeviceId, TorchVersion};

#[derive(clap::Args)]
pub struct SizeFlags {
    /// The memory that the device has for the allocator, such as 24GiB [default: what the recording notes or shows].
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub capacity: Option<u64>,
    /// PyTorch's per-process memory fraction, as a size.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub limit: Option<u64>,
    /// A card, such as T4, A100-40GB or 4090, less an allowance for CUDA and its libraries.
    #[arg(long, value_name = "CARD", conflicts_with = "capacity")]
    pub gpu: Option<Card>,
}

impl SizeFlags {
    pub fn size(&self) -> Option<Size> {
        self.gpu
            .map(|card| Size::of_card(card, self.limit))
            .or(Size::given(self.capacity, self.limit))
    }
}

#[derive(clap::Args)]
pub struct RunFlags {
    /// Only this device [default: all that have data].
    #[arg(long, value_name = "INDEX")]
    pub device: Option<u32>,
    /// Follow this PyTorch release's rules, such as 2.5 [default: noted, or inferred].
    #[arg(long, value_name = "VERSION")]
    pub torch: Option<TorchVersion>,
}

impl RunFlags {
    pub fn runs<'a>(&self, job: &'a Job) -> Result<Vec<Run<'a>>, JobError> {
        job.runs(self.device.map(DeviceId), self.torch)
    }
}

#[derive(clap::Args)]
pub struct ShellFlag {
    /// The shell that the line to paste is for, or python [default: yours].
    #[arg(long, value_name = "NAME")]
    shell: Option<Shell>,
}

impl ShellFlag {
    pub fn shell(&self) -> Shell {
        let own = || std::env::var("SHELL").ok()?.parse().ok();
        self.shell.or_else(own).unwrap_or(if cfg!(windows) {
            Shell::PowerShell
        } else {
            Shell::Posix
        })
    }
}
