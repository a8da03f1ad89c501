//! The `vramsim` command, which the binary and the pip package share. It is not a stable API.

mod conform;
mod grammar;
mod launch;
mod scenario;
mod simulate;
mod terminal;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use grammar::{Cli, Command, Explain};
pub use launch::{Launch, RecordOptions};
use terminal::Terminal;
use vramsim_core::DeviceId;

use crate::load::Input;
use crate::whatif::Edit;
use crate::{Printable, Question, Shell, ask};

const BAD_INPUT: u8 = 2;

/// What is left for the process to do.
#[derive(Debug)]
pub enum Next {
    /// End with this status.
    Exit(u8),
    /// Start a Python program, which only the pip package can do.
    Launch(Launch),
}

#[derive(derive_more::Display, serde::Serialize)]
struct Completions {
    script: String,
}

/// Runs the command that `words` spell, and prints its answer or its error.
///
/// `itself` is the words that start another copy of this command.
pub fn main(words: Vec<OsString>, itself: &[OsString]) -> Next {
    let done = match Cli::try_parse_from([&"vramsim".into()].into_iter().chain(&words)) {
        Ok(cli) => run(cli.command, itself, &Terminal { is_json: cli.json }),
        Err(usage) => launch::check_refused_line(&words, &usage).map(|()| {
            let _ = usage.print();
            Next::Exit(if usage.use_stderr() { BAD_INPUT } else { 0 })
        }),
    };
    done.unwrap_or_else(|error| Next::Exit(refuse(&format!("{error:#}"))))
}

/// Prints an error, and returns the exit status for it.
pub fn refuse(message: &str) -> u8 {
    let lines: Vec<_> = message.lines().map(|line| Printable(line).to_string()).collect();
    let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
    BAD_INPUT
}

fn input(path: PathBuf) -> Input {
    if path.as_os_str() == "-" { Input::Stdin } else { Input::Path(path) }
}

fn run(command: Command, itself: &[OsString], out: &Terminal) -> Result<Next> {
    let inputs = |files: Vec<PathBuf>| files.into_iter().map(input).collect::<Vec<_>>();
    let is_yes = match command {
        Command::Explain(Explain { files, flags }) => {
            out.print(ask::explain(&inputs(files), &flags.question(), out)?).map(|_| true)?
        }
        Command::Report { output, explain: Explain { files, flags } } => out
            .print(ask::report(&inputs(files), &output, &flags.question(), out)?)
            .map(|_| true)?,
        Command::Whatif { trace, flags, scale: mut edits, drop, output } => {
            edits.extend(drop.iter().map(|site| Edit::dropping(site)));
            let question = Question { edits, ..flags.question() };
            out.print(ask::whatif(&input(trace), output.as_deref(), &question, out)?)?.fits()
        }
        Command::Tune { trace, flags, no_expandable, no_async } => {
            let mut question = flags.question();
            question.rules_out_expandable = no_expandable;
            question.rules_out_driver_pool = no_async;
            out.print(ask::tune(&input(trace), &question, out)?)?.fits
        }
        Command::Fit { batch, flags, at } => {
            let inputs: Vec<_> = batch.into_iter().map(|(size, it)| (size, input(it))).collect();
            let question = Question { also_at: at, ..flags.question() };
            out.print(ask::fit(&inputs, &question, out)?)?.max_batch > 0
        }
        Command::Config { words, torch, shell } => {
            let conf = (!words.is_empty()).then(|| words.join(" "));
            let shell = shell.unwrap_or_else(Shell::of_user);
            let question =
                Question { conf, shell, torch_version: Some(torch), ..Question::default() };
            out.print(ask::config(&question, out)?)?.valid
        }
        Command::Diff { first, second, device } => {
            let question = Question { device: device.map(DeviceId), ..Question::default() };
            out.print(ask::diff(&input(first), &input(second), &question, out)?).map(|_| true)?
        }
        Command::Replay { trace, conf, flags } => {
            let question = Question { conf, ..flags.question(None) };
            !out.print(ask::replay(&input(trace), &question, out)?)?.has_diverged()
        }
        Command::Record(arguments) => return Ok(Next::Launch(arguments.launch())),
        Command::Run(arguments) => return arguments.launch().map(Next::Launch),
        Command::Scenario(arguments) => scenario::run(&arguments, out)?,
        Command::Conform(arguments) => conform::run(&arguments, itself, out)?,
        Command::Simulate(arguments) => simulate::run(&arguments, out)?,
        Command::Completions { shell } => {
            let shell = shell.or_else(clap_complete::Shell::from_env);
            let shell = shell.context("name a shell: bash, zsh, fish, powershell or elvish")?;
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "vramsim", &mut script);
            out.print(Completions { script: String::from_utf8(script)? }).map(|_| true)?
        }
    };
    Ok(Next::Exit(u8::from(!is_yes)))
}
