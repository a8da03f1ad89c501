//! The `vramsim` command, run for a terminal or as a function.

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use vramsim::commands::{self, InMemory, Launch, Next};

pyo3::import_exception!(vramsim._errors, Error);

/// What a Rust program ends with after a panic.
const PANIC_STATUS: u8 = 101;
const SIGNAL_CHECK_PERIOD: Duration = Duration::from_millis(50);
/// As much as the binary's main thread has.
const STACK_BYTES: usize = 8 << 20;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(refuse, module)?)?;
    module.add_function(wrap_pyfunction!(ask, module)?)
}

#[derive(IntoPyObject)]
enum Left {
    Status(u8),
    Launch {
        program: Vec<OsString>,
        installs: bool,
        conf: Option<String>,
        /// The path, and the options as JSON.
        recording: Option<(OsString, String)>,
    },
}

/// Runs a command line. Returns its exit status, or the program that it asks to launch.
#[pyfunction]
fn main(python: Python<'_>, words: Vec<OsString>, itself: Vec<OsString>) -> Left {
    match python.detach(|| catch_unwind(|| commands::main(words, &itself))) {
        Err(_) => Left::Status(PANIC_STATUS),
        Ok(Next::Exit(status)) => Left::Status(status),
        Ok(Next::Launch(Launch { program, installs, conf, recording })) => {
            let recording = recording.map(|each| (each.path.clone().into(), each.options_json()));
            Left::Launch { program, installs, conf, recording }
        }
    }
}

/// Prints an error as the command does, and returns the exit status for it.
#[pyfunction]
fn refuse(message: OsString) -> u8 {
    commands::refuse(&message.to_string_lossy())
}

/// Runs a command line silently, and returns its JSON and its notes. `inputs` are files' contents,
/// by the names that stand for them in `words`.
#[pyfunction]
fn ask(
    python: Python<'_>,
    words: Vec<OsString>,
    inputs: Vec<(PathBuf, PyBackedBytes)>,
) -> PyResult<(String, Vec<String>)> {
    let inputs = inputs.into_iter().map(|(name, bytes)| -> InMemory { (name, Box::new(bytes)) });
    let inputs = inputs.collect();
    let reply = interruptibly(python, || commands::ask(words, inputs))?.map_err(Error::new_err)?;
    Ok((reply.json, reply.notes))
}

/// Waits for `work` without the GIL. If a signal's handler raises, the work is left to run out.
fn interruptibly<T: Send + 'static>(
    python: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    // A pool for each call, since a forked child would wait for ever on the global pool's threads.
    let pool = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build();
    let pool = pool.map_err(|error| Error::new_err(format!("cannot start a thread: {error}")))?;
    let (sender, mut receiver) = mpsc::channel();
    pool.spawn(move || drop(sender.send(catch_unwind(AssertUnwindSafe(work)))));
    loop {
        // Lent mutably, as a receiver cannot be shared.
        let receiver = &mut receiver;
        match python.detach(move || receiver.recv_timeout(SIGNAL_CHECK_PERIOD)) {
            Ok(Ok(result)) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => python.check_signals()?,
            _ => return Err(Error::new_err("vramsim has a bug; standard error says where")),
        }
    }
}
