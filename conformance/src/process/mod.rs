//! The cases that can crash or hang a process. Each runs in a child of its own.
//!
//! The child says that it got to the end with a line on its standard output. Some do so from an
//! exit handler, so the line and a clean exit status are both required.

mod exit;
mod fork;
pub mod library;
mod sticky;

use std::ffi::OsString;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use wait_timeout::ChildExt;

use crate::case::{BACK_ENDS, Fixture, Outcome, Stop, TestCase, ensure};
use crate::{Case, Device, contract};

const SURVIVED: &str = "vramsim: the case got to its end";
/// A hang, as on a lock that was held at a fork, is a failure too.
const TIMEOUT: Duration = Duration::from_secs(60);
const CASE_VARIABLE: &str = "VRAMSIM_CONFORMANCE_CASE";
const LIBRARY_VARIABLE: &str = "VRAMSIM_CONFORMANCE_LIBRARY";
const PROBE: (&str, Check) = ("what_works_after_a_fault", sticky::probe_after_a_fault);
const UNLOADING: &str = "library_unloaded_under_a_block";

/// Makes the driver, when the case is ready for it.
type Start<'a> = &'a dyn Fn() -> Outcome<Device>;
type Check = fn(Start<'_>, &str) -> Outcome;

const CHECKS: [(&str, Check); 7] = [
    ("an_overrun_faults_only_under_guard", sticky::an_overrun_faults_only_under_guard),
    ("a_use_after_free_faults_only_under_guard", sticky::a_use_after_free_faults_only_under_guard),
    ("a_fault_is_reported_as_itself", sticky::a_fault_is_reported_as_itself),
    ("blocks_freed_after_the_driver_at_exit", exit::blocks_freed_after_the_driver),
    ("blocks_freed_by_a_thread_local", exit::blocks_freed_by_a_thread_local),
    ("a_forked_child_leaves_the_memory_alone", fork::a_forked_child_leaves_the_memory_alone),
    (UNLOADING, library::unloaded_under_a_block),
];

/// How the suite starts child processes.
#[derive(Clone, Debug)]
pub struct Children {
    program: PathBuf,
    arguments: Vec<OsString>,
    library: Option<PathBuf>,
}

impl Children {
    /// The program must call [`run_if_child`] before it touches the driver.
    pub fn new(
        program: impl Into<PathBuf>,
        arguments: impl IntoIterator<Item: Into<OsString>>,
    ) -> Self {
        let arguments = arguments.into_iter().map(Into::into).collect();
        Self { program: program.into(), arguments, library: None }
    }

    /// A shared library made with [`export_library`](crate::export_library), for the `dlclose` case.
    #[must_use]
    pub fn library(self, path: impl AsRef<Path>) -> Self {
        Self { library: Some(path.as_ref().to_owned()), ..self }
    }

    /// Returns the first line that the child printed.
    fn run(&self, check: &str, settings: &str) -> Outcome<String> {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env(CASE_VARIABLE, format!("{check}/{settings}"));
        if check == UNLOADING {
            let library = self.library.as_ref().ok_or(Stop::Lacks("a shared library to unload"))?;
            command.env(LIBRARY_VARIABLE, library);
        }
        let failed = |error| Stop::Failed(format!("the child process failed: {error}"));
        // A pipe that nobody reads would fill up and block the child.
        let mut output = tempfile::tempfile().map_err(failed)?;
        let child =
            command.stdin(Stdio::null()).stdout(output.try_clone().map_err(failed)?).spawn();
        let mut child = child.map_err(failed)?;
        let Some(status) = child.wait_timeout(TIMEOUT).map_err(failed)? else {
            child.kill().and_then(|()| child.wait()).map_err(failed)?;
            return Err(Stop::Failed("the child process hung".to_owned()));
        };
        let mut said = String::new();
        output.rewind().and_then(|()| output.read_to_string(&mut said)).map_err(failed)?;
        let has_survived = status.success() && said.contains(SURVIVED);
        ensure(
            has_survived,
            format_args!("the child process ended with {status}: {}", said.trim()),
        )?;
        Ok(said.lines().next().unwrap_or_default().to_owned())
    }
}

pub(crate) fn cases(children: Option<&Children>) -> impl Iterator<Item = TestCase> {
    let for_probe = children.cloned();
    let probe = contract::test_case(format!("process/{}", PROBE.0), move |device| {
        let capabilities = device.virtual_memory().zip(device.stream_ordered_pools());
        capabilities.ok_or(Stop::Lacks("virtual memory and stream-ordered pools"))?;
        for_probe.ok_or(Stop::Lacks("child processes"))?.run(PROBE.0, "")
    });
    let checks = CHECKS.into_iter().flat_map(move |(check, _)| {
        BACK_ENDS.map(|(back_end, settings)| {
            let children = children.cloned();
            let run = move |device| {
                // The child cannot report a skip, so a back end that the device lacks is found here.
                Fixture::new(device, settings)?;
                children.ok_or(Stop::Lacks("child processes"))?.run(check, settings).map(drop)
            };
            TestCase::new(format!("process/{check}/{back_end}"), run).misusing(true)
        })
    });
    checks.chain([probe.misusing(true)])
}

/// If this process is a child of the suite, runs its case on the driver that `start` makes, and
/// returns the status that `main` should return.
pub fn run_if_child(start: impl Fn() -> Result<Device, String>) -> Option<ExitCode> {
    let case = std::env::var(CASE_VARIABLE).ok()?;
    let (name, settings) = case.split_once('/')?;
    let (_, check) = CHECKS.iter().chain([&PROBE]).find(|(known, _)| *known == name)?;
    Some(match check(&|| start().map_err(Stop::Failed), settings) {
        Ok(()) => ExitCode::SUCCESS,
        Err(stop) => {
            println!("{}", Case::from(Err(stop)).message.unwrap_or_default());
            ExitCode::FAILURE
        }
    })
}

fn survive() -> Outcome {
    println!("{SURVIVED}");
    Ok(())
}
