//! The grammar of `vramsim record` and `vramsim run -- PROGRAM`. The pip package carries them out.

use std::ffi::{OsStr, OsString};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use clap::ArgGroup;
use serde_json::{Value, json};

pub const RECORD_USAGE: &str = "vramsim record [OPTIONS] -- PROGRAM [ARGS]...";
pub const RUN_USAGE: &str = "vramsim run [--conf SETTINGS] [--record FILE] -- PROGRAM [ARGS]...
       vramsim run [--backend BACKEND] [--fail-each-call] SCENARIO...";
pub const PROGRAMS: &str = "\
PROGRAM is a script (train.py), a module (-m train) or any command that starts Python
(torchrun --nproc-per-node 2 train.py). The exit status is the program's. Running one needs
vramsim's pip package.";

/// A program to start, and what to do in each of its processes that imports torch.
#[derive(Debug)]
pub struct Launch {
    /// Its name and arguments.
    pub program: Vec<OsString>,
    /// Whether it runs on our allocator.
    pub installs: bool,
    /// That allocator's settings.
    pub conf: Option<String>,
    /// What to record.
    pub recording: Option<Recording>,
}

/// The arguments of Python's `vramsim.record`.
#[derive(Debug)]
pub struct Recording {
    /// The file to write.
    pub path: PathBuf,
    options: RecordOptions,
}

impl Recording {
    /// The keyword arguments that were given, as a JSON object.
    pub fn options_json(&self) -> String {
        let RecordOptions { stacks, max_entries } = &self.options;
        let stacks =
            stacks.as_ref().map(|kind| ("stacks", json!((kind != "none").then_some(kind))));
        let max_entries = max_entries.map(|count| ("max_entries", json!(count)));
        Value::from_iter(stacks.into_iter().chain(max_entries)).to_string()
    }
}

#[derive(Debug, clap::Args)]
struct RecordOptions {
    /// The stack to keep for each allocation; all adds C++ frames [default: python].
    #[arg(long, value_name = "KIND", value_parser = ["python", "all", "none"])]
    stacks: Option<String>,
    /// How many of each device's latest events to keep, or all [default: a million].
    #[arg(long, value_name = "COUNT", value_parser = parse_count)]
    max_entries: Option<NonZeroU64>,
}

impl RecordOptions {
    const FLAGS: [&str; 2] = ["stacks", "max_entries"];
}

fn parse_count(text: &str) -> Result<NonZeroU64, &'static str> {
    match text {
        "all" => Ok(NonZeroU64::MAX),
        _ => text.replace([',', '_'], "").parse().or(Err("give a whole number from 1, or all")),
    }
}

#[derive(clap::Args)]
pub struct RecordArguments {
    /// The snapshot to write. Each rank writes its own, and .gz or .xz compresses it.
    #[arg(short, long, value_name = "FILE", default_value = "run.pickle")]
    output: PathBuf,
    #[command(flatten)]
    options: RecordOptions,
    /// The program and its arguments.
    #[arg(last = true, required = true)]
    program: Vec<OsString>,
}

impl From<RecordArguments> for Launch {
    fn from(RecordArguments { output, options, program }: RecordArguments) -> Self {
        let recording = Some(Recording { path: output, options });
        Self { program, installs: false, conf: None, recording }
    }
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group(
    ArgGroup::new("program_arguments")
        .args(["conf", "record", "program"])
        .multiple(true)
        .requires("program")
        .conflicts_with("scenario_arguments")
))]
#[command(group(
    ArgGroup::new("needs_a_file").args(RecordOptions::FLAGS).multiple(true).requires("record")
))]
pub struct RunArguments {
    /// The allocator's settings [default: VRAMSIM_ALLOC_CONF, or else backend:compact].
    #[arg(long, value_name = "SETTINGS")]
    conf: Option<String>,
    /// Also record the program to this snapshot, as `vramsim record` does.
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    options: RecordOptions,
    /// The program and its arguments.
    #[arg(last = true)]
    program: Vec<OsString>,
}

impl RunArguments {
    /// `None` if the command is about scenarios.
    pub fn launch(self) -> Option<Launch> {
        let Self { conf, record, options, program } = self;
        let recording = record.map(|path| Recording { path, options });
        (!program.is_empty()).then_some(Launch { program, installs: true, conf, recording })
    }
}

/// Makes `--` stand before a program and never before scenarios, however they were typed.
pub fn settle_separator(words: &mut Vec<OsString>, grammar: clap::Command) {
    let Some(name) = words.iter().position(|word| !is_flag(word)) else { return };
    let is_record = words[name] == "record";
    let subcommand = grammar.find_subcommand(&words[name]);
    let Some(subcommand) = subcommand.filter(|_| is_record || words[name] == "run") else { return };
    let start = name + 1 + count_flags(&words[name + 1..], subcommand);
    let Some(operands @ [first, rest @ ..]) = words.get(start..) else { return };
    if first != "--" && (is_record || first == "-m" || names_a_script(operands)) {
        words.insert(start, "--".into());
    } else if !is_record && let Some(at) = operands.iter().position(|word| word == "--") {
        let are_scenarios = at > 0 || rest.first().is_some_and(|word| is_scenario(word));
        if are_scenarios && !names_a_script(&operands[at..]) {
            words.remove(start + at);
            for path in words[start + at..].iter_mut().filter(|path| is_flag(path)) {
                *path = Path::new(".").join(&path).into();
            }
        }
    }
}

/// How many of the first words are our own flags and their values.
fn count_flags(words: &[OsString], subcommand: &clap::Command) -> usize {
    let takes_value = |word: &OsStr| {
        subcommand.get_arguments().filter(|flag| flag.get_action().takes_values()).any(|flag| {
            flag.get_long().is_some_and(|long| *word == *format!("--{long}"))
                || flag.get_short().is_some_and(|short| *word == *format!("-{short}"))
        })
    };
    let is_ours = |word: &&OsString| is_flag(word) && *word != "--" && *word != "-m";
    let mut count = 0;
    while let Some(flag) = words.get(count).filter(is_ours) {
        count += 1 + usize::from(takes_value(flag));
    }
    count
}

fn is_flag(word: &OsStr) -> bool {
    word != "-" && word.as_encoded_bytes().starts_with(b"-")
}

fn has_extension(word: &OsStr, wanted: &str) -> bool {
    Path::new(word).extension().is_some_and(|extension| extension == wanted)
}

fn names_a_script(words: &[OsString]) -> bool {
    words.first().is_some_and(|first| !is_scenario(first))
        && words.iter().any(|word| has_extension(word, "py"))
}

/// Not every folder counts, since one such as `python` may share a command's name.
fn is_scenario(word: &OsStr) -> bool {
    let holds_scenarios = || {
        Path::new(word).is_dir()
            && super::run::files_under(Path::new(word)).is_ok_and(|files| !files.is_empty())
    };
    word == "-" || has_extension(word, "scenario") || holds_scenarios()
}
