//! The `vramsim` command, which the binary and the pip package share. It is not a stable API.
//!
//! There is one module per subcommand, and a few for what they share.

mod completions;
mod config;
mod conform;
mod console;
mod diff;
mod evidence;
mod explain;
mod fit;
mod flags;
mod input;
mod launch;
mod line;
mod replay;
mod report;
mod run;
mod simulate;
mod tune;
mod whatif;
mod whole_file;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};

use clap::error::ContextKind;
use console::Console;
pub use console::{InMemory, Reply};
pub use launch::{Launch, Recording};
use line::{Cli, Done};

use crate::Printable;

const BAD_INPUT: u8 = 2;

/// The answer to a command's question, which is its exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Yes = 0,
    No = 1,
}

impl From<bool> for Verdict {
    fn from(is_yes: bool) -> Self {
        if is_yes { Self::Yes } else { Self::No }
    }
}

/// What is left for the process to do.
#[derive(Debug)]
pub enum Next {
    /// End with this status.
    Exit(u8),
    /// Start a Python program, which only the pip package can do.
    Launch(Launch),
}

/// Runs the command that `words` spell, and prints its answer or its error.
///
/// `itself` is the words that start another copy of this command.
pub fn main(words: Vec<OsString>, itself: &[OsString]) -> Next {
    let cli = match Cli::read(words) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return Next::Exit(if usage.use_stderr() { BAD_INPUT } else { 0 });
        }
    };
    let console = Console::Terminal { is_json: cli.json };
    match cli.run(itself, &console) {
        Ok(Done::Answered(verdict)) => Next::Exit(verdict as u8),
        Ok(Done::Launch(launch)) => Next::Launch(launch),
        Err(error) => Next::Exit(refuse(&format!("{error:#}"))),
    }
}

/// Prints an error, and returns the exit status for it.
pub fn refuse(message: &str) -> u8 {
    let _ = writeln!(io::stderr(), "error: {}", printable(message));
    BAD_INPUT
}

/// Runs a command for a calling program, and prints nothing. The error is a message.
pub fn ask(words: Vec<OsString>, inputs: Vec<InMemory>) -> Result<Reply, String> {
    let cli = Cli::read(words).map_err(|usage| printable(&without_usage(&usage)))?;
    let console = Console::Caller { inputs, reply: Default::default() };
    cli.run(&[], &console).map_err(|error| printable(&format!("{error:#}")))?;
    Ok(console.into_reply())
}

/// The flag at fault and the reason, without the advice that is for a terminal.
fn without_usage(error: &clap::Error) -> String {
    if let (Some(flag), Some(reason)) = (error.get(ContextKind::InvalidArg), error.source()) {
        return format!("{}: {reason}", flag.to_string().split(' ').next().unwrap_or_default());
    }
    let text = error.to_string();
    text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().to_owned()
}

fn printable(message: &str) -> String {
    message.lines().map(|line| Printable(line).to_string()).collect::<Vec<_>>().join("\n")
}
