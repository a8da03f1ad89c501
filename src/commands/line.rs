//! The command line: its grammar, and which module answers each subcommand.

use std::ffi::OsString;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use super::launch::{self, Launch};
use super::{
    Console, Verdict, completions, config, conform, diff, explain, fit, replay, report, run,
    simulate, tune, whatif,
};

/// Understand PyTorch's GPU memory with no GPU.
#[derive(Parser)]
#[command(name = "vramsim", bin_name = "vramsim", version)]
#[command(after_help = "Exit status: 0 done, 1 the answer is no, 2 bad input or usage.")]
pub struct Cli {
    /// Print the answer as JSON, with sizes in bytes.
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say why a job ran out of memory and what to do, from a snapshot, a log or a pasted message.
    Explain(explain::Arguments),
    /// Write that answer as one HTML page, with charts, that works offline.
    Report(report::Arguments),
    /// Run a snapshot's requests under other settings, on another card, or with blocks scaled.
    Whatif(whatif::Arguments),
    /// Find the settings under which a job needs the least memory.
    Tune(tune::Arguments),
    /// Find the largest batch that fits, from recordings at small ones.
    Fit(fit::Arguments),
    /// Say what PyTorch does with a settings string, and correct one that it refuses.
    Config(config::Arguments),
    /// Compare two recordings by call site.
    Diff(diff::Arguments),
    /// Run a snapshot's requests through our allocator and compare every decision with PyTorch's.
    Replay(replay::Arguments),
    /// Run a Python program, and record its GPU memory as a snapshot.
    #[command(override_usage = launch::RECORD_USAGE, after_help = launch::PROGRAMS)]
    Record(launch::RecordArguments),
    /// Run a Python program on our allocator, or scenario files on a simulated GPU.
    #[command(override_usage = launch::RUN_USAGE, after_help = launch::PROGRAMS)]
    Run {
        #[command(flatten)]
        scenarios: run::Arguments,
        #[command(flatten)]
        program: launch::RunArguments,
    },
    /// Check that a device behaves as the allocator and the simulator assume.
    Conform(conform::Arguments),
    /// Look for bugs in our allocator with seeded programs on a simulated GPU.
    Simulate(simulate::Arguments),
    /// Print a script that completes vramsim's commands and flags in a shell.
    Completions(completions::Arguments),
}

/// What a subcommand came to.
pub enum Done {
    Answered(Verdict),
    Launch(Launch),
}

impl Cli {
    /// Reads the words after the program's name.
    pub fn read(mut words: Vec<OsString>) -> Result<Self, clap::Error> {
        launch::settle_separator(&mut words, Self::command());
        Self::try_parse_from(["vramsim".into()].into_iter().chain(words))
    }

    /// `itself` is the words that start another copy of this command.
    pub fn run(self, itself: &[OsString], console: &Console) -> Result<Done> {
        let verdict = match self.command {
            Command::Explain(arguments) => explain::run(&arguments, console),
            Command::Report(arguments) => report::run(&arguments, console),
            Command::Whatif(arguments) => whatif::run(&arguments, console),
            Command::Tune(arguments) => tune::run(&arguments, console),
            Command::Fit(arguments) => fit::run(&arguments, console),
            Command::Config(arguments) => config::run(&arguments, console),
            Command::Diff(arguments) => diff::run(&arguments, console),
            Command::Replay(arguments) => replay::run(&arguments, console),
            Command::Record(arguments) => return Ok(Done::Launch(arguments.into())),
            Command::Run { scenarios, program } => match program.launch() {
                Some(launch) => return Ok(Done::Launch(launch)),
                None => run::run(&scenarios, console),
            },
            Command::Conform(arguments) => conform::run_if_child(&arguments)
                .map_or_else(|| conform::run(&arguments, itself, console), Ok),
            Command::Simulate(arguments) => simulate::run(&arguments, console),
            Command::Completions(arguments) => {
                completions::run(&arguments, Self::command(), console)
            }
        };
        verdict.map(Done::Answered)
    }
}
