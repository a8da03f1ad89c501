//! `vramsim conform`.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use vramsim_conformance::{Device, Report, Suite};
use vramsim_gpu::{CudaDevice, StartError};
use vramsim_sim::SimDevice;

use super::terminal::{Terminal, named_file};
use crate::output::{Format, Output};

#[derive(clap::Args)]
pub struct Arguments {
    /// The device to test.
    #[arg(long, value_name = "DEVICE")]
    on: Target,
    /// Run only the cases whose names contain this text.
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Leave out the cases that misuse memory on purpose, for a run under compute-sanitizer.
    #[arg(long)]
    clean_only: bool,
    /// The shared library for the dlclose cases [default: the one that is built beside vramsim]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// Also write the results to this file as JUnit XML.
    #[arg(long, value_name = "FILE", value_parser = named_file())]
    junit: Option<PathBuf>,
    /// Also write the device's answers to the driver contract to this file.
    #[arg(long, value_name = "FILE", value_parser = named_file())]
    #[arg(conflicts_with_all = ["only", "clean_only"])]
    answers: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Target {
    /// The simulator.
    Sim,
    /// The GPUs of this machine. Nothing else should be using them.
    Cuda,
}

const LIBRARY: &str = "vramsim_conformance_library";

fn simulator() -> Device {
    Arc::new(SimDevice::builder().devices([80 << 30; 2]).os_threads(true).build())
}

#[allow(unsafe_code, reason = "the driver's boundary")]
fn gpu() -> Result<CudaDevice, StartError> {
    // SAFETY: the suite's kernels write only to the blocks that it has allocated.
    CudaDevice::new().map(|driver| unsafe { driver.with_test_kernels() })
}

/// Runs one case and returns whether it passed, if the suite started this process for that.
fn run_if_child(arguments: &Arguments) -> Option<bool> {
    #[cfg(unix)]
    return vramsim_conformance::run_if_child(|| match arguments.on {
        Target::Sim => Ok(simulator()),
        Target::Cuda => Ok(Arc::new(gpu().map_err(|error| error.to_string())?)),
    })
    .map(|status| status == ExitCode::SUCCESS);
    #[cfg(not(unix))]
    None
}

/// `itself` is the words that start another copy of this command.
pub fn run(arguments: &Arguments, itself: &[OsString], terminal: &Terminal) -> Result<bool> {
    if let Some(has_passed) = run_if_child(arguments) {
        return Ok(has_passed);
    }
    let create = |path| Output::create(path, Format::Results, &[]);
    let [junit, answers] =
        [&arguments.junit, &arguments.answers].map(|path| path.as_deref().map(create).transpose());
    let (junit, answers) = (junit?, answers?);
    let report = match arguments.on {
        Target::Sim => run_suite(Suite::new("the simulator", simulator), "sim", arguments, itself)?,
        Target::Cuda => {
            // Contexts take a while to create, so the cases share them.
            let driver = gpu()?.with_two_devices();
            let description = driver.describe()?;
            let fresh = move || Arc::new(driver.on_same_contexts()) as Device;
            run_suite(Suite::new(description, fresh), "cuda", arguments, itself)?
        }
    };
    let kind = if arguments.clean_only { "clean case" } else { "case" };
    ensure!(!report.cases.is_empty(), "no {kind}'s name contains {:?}", arguments.only);
    for (file, text) in [(junit, report.junit()), (answers, report.answers())] {
        file.map_or(Ok(()), |file| file.write(|out| out.write_all(text.as_bytes())))?;
    }
    Ok(terminal.print(&report)?.is_conforming())
}

fn run_suite(
    suite: Suite,
    target: &str,
    arguments: &Arguments,
    itself: &[OsString],
) -> Result<Report> {
    #[cfg(unix)]
    let suite = {
        let (program, first_words) = itself.split_first().context("cannot find this program")?;
        let program = PathBuf::from(program);
        let beside = program.with_file_name(format!("{DLL_PREFIX}{LIBRARY}{DLL_SUFFIX}"));
        let given = arguments.library.as_ref().map(|path| {
            path.canonicalize().with_context(|| format!("cannot open {}", path.display()))
        });
        let library = given.transpose()?.or(Some(beside).filter(|path| path.exists()));
        let is_whole_suite = arguments.only.is_empty() && !arguments.clean_only;
        if library.is_none() && is_whole_suite {
            eprintln!(
                "warning: the dlclose cases need a library; make it with `cargo build` in \
                 vramsim's source, and give --library"
            );
        }
        let words = first_words.iter().cloned().chain(["conform", "--on", target].map(Into::into));
        let children = vramsim_conformance::Children::new(program, words);
        suite.children(library.into_iter().fold(children, |children, path| children.library(path)))
    };
    let spinner = ProgressBar::new_spinner();
    let suite = suite.only(&arguments.only).clean_only(arguments.clean_only);
    let report = suite.run_watched(|name| spinner.set_message(name.to_owned()));
    spinner.finish_and_clear();
    Ok(report)
}
