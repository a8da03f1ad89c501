//! `vramsim completions`.

use std::fmt;

use anyhow::{Context, Result};
use clap_complete::Shell;
use serde::Serialize;

use super::{Console, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell [default: yours].
    #[arg(ignore_case = true)]
    shell: Option<Shell>,
}

#[derive(Serialize)]
struct Script {
    script: String,
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.script)
    }
}

pub fn run(
    arguments: &Arguments,
    mut command: clap::Command,
    console: &Console,
) -> Result<Verdict> {
    let shell = arguments.shell.or_else(Shell::from_env);
    let shell = shell.context("name a shell: bash, zsh, fish, powershell or elvish")?;
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "vramsim", &mut script);
    console.print(&Script { script: String::from_utf8(script)? })?;
    Ok(Verdict::Yes)
}
