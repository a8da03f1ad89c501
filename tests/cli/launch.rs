//! The command lines of `vramsim run` and `vramsim record`.

use vramsim::commands::{self, Launch, Next};

fn launch(line: &str) -> Launch {
    match commands::main(line.split(' ').map(Into::into).collect(), &[]) {
        Next::Launch(launch) => launch,
        other => panic!("{line}: {other:?}"),
    }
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
    let (path, options) = recording.unwrap();
    assert_eq!((installs, conf.as_deref()), (true, Some("backend:native")));
    assert_eq!(path.to_str(), Some("a.pickle"));
    assert_eq!(options.stacks.as_deref(), Some("none"));
    assert_eq!(options.max_entries.map(u64::from), Some(50_000));
    assert!(!launch("record train.py").installs);
}
