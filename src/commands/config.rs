//! `vramsim config`.

use crate::config::Report;
use anyhow::{Context, Result};
use vramsim_core::TorchVersion;

use super::flags::ShellFlag;
use super::{Console, Verdict};

/// In the order in which PyTorch looks for them.
const VARIABLES: [&str; 3] =
    ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];

#[derive(clap::Args)]
pub struct Arguments {
    /// A PYTORCH_CUDA_ALLOC_CONF string, or the line that sets it [default: this shell's].
    #[arg(value_name = "STRING")]
    words: Vec<String>,
    /// The PyTorch release, such as 2.5.
    #[arg(long, value_name = "VERSION", default_value_t)]
    torch: TorchVersion,
    #[command(flatten)]
    shell: ShellFlag,
}

fn from_environment(console: &Console) -> Result<String> {
    let set = VARIABLES.into_iter().find_map(|name| Some((name, std::env::var_os(name)?)));
    let (name, value) =
        set.context("give a settings string; PYTORCH_CUDA_ALLOC_CONF is not set")?;
    let value = value.to_string_lossy().into_owned();
    console.note(format!("checking {name}={value}"));
    let quote = if value.contains('\'') { '"' } else { '\'' };
    // As an assignment, so that the name is judged too and the value is taken as it is.
    Ok(format!("{name}={quote}{value}{quote}"))
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Verdict> {
    let text = if arguments.words.is_empty() {
        from_environment(console)?
    } else {
        arguments.words.join(" ")
    };
    let report = Report::new(&text, arguments.torch, arguments.shell.shell());
    console.print(&report)?;
    Ok(report.valid.into())
}
