//! The one way in which tests start the command, and the files that they give it.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;
use vramsim_traces::Snapshot;

pub const VRAMSIM: &str = env!("CARGO_BIN_EXE_vramsim");
pub const MIB: u64 = 1 << 20;
pub const PEAK: &str = "reserved_bytes.all.peak";
/// A sample that ends in an OOM from fragmentation, under a limit of 3,826 MiB.
pub const LORA: &str = "lora_checkpointed.tight";

/// A folder for one test's files, which is removed with it.
pub struct TestContext(TempDir);

impl TestContext {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    /// Writes a file and its folders, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.0.path().join(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub fn write_snapshot(&self, snapshot: &Snapshot) -> String {
        let path = self.path("written.pickle");
        vramsim_traces::write_path(snapshot, &path).unwrap();
        path
    }

    /// Writes a changed copy of a sample.
    pub fn changed(&self, name: &str, change: impl FnOnce(&mut Snapshot)) -> String {
        let mut snapshot = read_sample(name);
        change(&mut snapshot);
        self.write_snapshot(&snapshot)
    }

    /// Runs a line in this folder.
    pub fn run(&self, line: &str) -> Outcome {
        run(command(&words(line)).current_dir(&self.0), b"")
    }
}

#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn assert_refused(&self, expected: &str) {
        assert_eq!((self.status, self.stdout.as_str()), (2, ""), "{}", self.stderr);
        assert!(self.stderr.contains(expected), "{}", self.stderr);
    }

    /// Checks the status, and that the text has these words however it is wrapped.
    #[track_caller]
    pub fn assert_says(&self, status: i32, expected: &str) {
        let [text, expected] = [&self.stdout, expected]
            .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
        assert!(
            self.status == status && text.contains(&expected),
            "{expected}\nis not in {self:#?}"
        );
    }

    #[track_caller]
    pub fn assert_omits(&self, unwanted: &str) {
        assert!(!self.stdout.contains(unwanted), "{unwanted}\nis in {self:#?}");
    }

    #[track_caller]
    pub fn json_with(&self, status: i32) -> Value {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        self.json_with(0)
    }
}

/// A command line, split at its spaces.
pub fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// The command, in the repository's root, under bash and with no GPU.
///
/// In an argument, `@NAME` stands for the path of that sample.
pub fn command(arguments: &[&str]) -> Command {
    let expand = |word: &&str| match word.split_once('@') {
        Some((flag, name)) if !word.contains('/') => flag.to_owned() + &sample(name),
        _ => word.to_string(),
    };
    let mut command = Command::new(VRAMSIM);
    command.args(arguments.iter().map(expand)).current_dir(env!("CARGO_MANIFEST_DIR"));
    command.env("SHELL", "/bin/bash").env("CUDA_VISIBLE_DEVICES", "");
    command
}

pub fn run(command: &mut Command, input: &[u8]) -> Outcome {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { status: output.status.code().unwrap(), stdout, stderr }
}

pub fn vramsim(arguments: &[&str]) -> Outcome {
    piped(arguments, b"")
}

pub fn piped(arguments: &[&str], input: &[u8]) -> Outcome {
    run(&mut command(arguments), input)
}

/// The JSON, whether the answer is yes or no.
#[track_caller]
pub fn ask(arguments: &[&str]) -> Value {
    let outcome = vramsim(&[arguments, &["--json"]].concat());
    outcome.json_with(outcome.status.min(1))
}

/// The first device's part of that.
#[track_caller]
pub fn device(arguments: &[&str]) -> Value {
    ask(arguments)["devices"][0].take()
}

#[track_caller]
pub fn explain(arguments: &[&str]) -> Value {
    vramsim(&[&["explain", "--json"], arguments].concat()).json()
}

pub fn sample(name: &str) -> String {
    format!("{}/traces/samples/{name}.pickle.xz", env!("CARGO_MANIFEST_DIR"))
}

pub fn read_sample(name: &str) -> Snapshot {
    vramsim_traces::read_path(sample(name), |_| {}).unwrap()
}

/// What PyTorch itself reported of the sample's run.
pub fn facts_of(name: &str) -> Value {
    serde_json::from_slice(&fs::read(sample(name).replace("pickle.xz", "json")).unwrap()).unwrap()
}

/// The error that the sample's run ended with.
pub fn error_of(name: &str) -> String {
    facts_of(name)["oom"].as_str().unwrap().to_owned()
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// A list of two numbers, as a range.
#[track_caller]
pub fn range(ends: &Value) -> std::ops::RangeInclusive<u64> {
    ends[0].as_u64().unwrap()..=ends[1].as_u64().unwrap()
}

/// Checks some of a JSON value. Each key is a path into it, such as `ooms/0/cause`.
macro_rules! assert_has {
    ($value:expr, $expected:tt) => {
        let value = &$value;
        for (path, expected) in serde_json::json!($expected).as_object().unwrap() {
            assert_eq!(value.pointer(&format!("/{path}")), Some(expected), "{path}");
        }
    };
}
pub(crate) use assert_has;

/// The `kind` of each caveat or piece of advice in a list.
#[track_caller]
pub fn kinds(items: &Value) -> Vec<&str> {
    list(items).iter().map(|item| item["kind"].as_str().unwrap()).collect()
}

#[track_caller]
pub fn assert_says(text: &Value, expected: &str) {
    assert!(text.as_str().is_some_and(|text| text.contains(expected)), "{text}");
}
