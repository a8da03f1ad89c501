//! Which command lines of `vramsim run` and `vramsim record` name a program, and which scenarios.
#![allow(clippy::panic, clippy::unwrap_used, reason = "test support")]

use std::process::{Command, Output};

use vramsim::commands::{self, Launch, Next};

fn launch(line: &str) -> Launch {
    match commands::main(line.split(' ').map(Into::into).collect(), &[]) {
        Next::Launch(launch) => launch,
        other => panic!("{line}: {other:?}"),
    }
}

fn vramsim(line: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_vramsim")).args(line.split(' ')).output().unwrap()
}

#[test]
fn the_program_keeps_all_its_words_with_or_without_the_separator() {
    let programs = [
        "train.py",
        "train.py --conf x --json --help -o y -- z.scenario",
        "-m train --help",
        "torchrun --nproc-per-node 2 train.py",
        "python train.py",
    ];
    let starts =
        ["run", "--json run --conf backend:native", "record", "record -o a.py --stacks=all"];
    for (start, program) in starts.iter().flat_map(|start| programs.map(|each| (start, each))) {
        for line in [format!("{start} {program}"), format!("{start} -- {program}")] {
            assert_eq!(launch(&line).program, program.split(' ').collect::<Vec<_>>(), "{line}");
        }
    }
}

#[test]
fn run_can_also_record() {
    let Launch { installs, conf, recording, .. } = launch(
        "run --conf backend:native --record a.pickle --stacks none --max-entries 50,000 -- ./train.sh",
    );
    let recording = recording.unwrap();
    assert_eq!((installs, conf.as_deref()), (true, Some("backend:native")));
    assert_eq!(recording.path.to_str(), Some("a.pickle"));
    assert_eq!(recording.options_json(), r#"{"max_entries":50000,"stacks":null}"#);
    assert!(!launch("record train.py").installs);
}

#[test]
fn scenarios_may_follow_the_separator_too() {
    let folder = "sim/scenarios/incidents";
    let plain = vramsim(&format!("run {folder} {folder} --backend native"));
    assert!(plain.status.success());
    assert_eq!(vramsim(&format!("run --backend native -- {folder} {folder}")), plain);
    assert_eq!(vramsim(&format!("run --backend native {folder} -- {folder}")), plain);
}

#[test]
fn a_line_that_cannot_be_carried_out_says_why() {
    for (line, cause) in [
        ("run -- train.py", "pip package"),
        ("record train.py", "pip package"),
        ("run", "<SCENARIO>"),
        ("record", "<PROGRAM>"),
        ("run --conf backend:native", "<PROGRAM>"),
        ("run --conf backend:native a.scenario", "--conf"),
        ("run --backend native -- train.py", "--backend"),
        ("run --stacks all -- train.py", "--record"),
        ("run --cnof x -- train.py", "--conf"),
        ("record --max-entries 0 train.py", "--max-entries"),
    ] {
        let output = vramsim(line);
        let said = String::from_utf8_lossy(&output.stderr);
        let said = said.split("Usage:").next().unwrap();
        assert!(output.status.code() == Some(2) && said.contains(cause), "{line}: {said}");
    }
}
