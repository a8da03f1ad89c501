//! Jobs with a file for each rank: which is worst, which cannot be read, and which belong together.

use serde_json::{Value, json};
use vramsim_traces::{Note, Snapshot};

use crate::generated::{AS_IT_IS, GeneratedJob};
use crate::metadata::text;
use crate::support::*;

fn small() -> Snapshot {
    GeneratedJob::new(1).run(AS_IT_IS).snapshot
}

fn pickled(snapshot: &Snapshot) -> Vec<u8> {
    let mut pickle = Vec::new();
    vramsim_traces::write(snapshot, &mut pickle).unwrap();
    pickle
}

fn noted(notes: &[(&str, Note)]) -> Snapshot {
    let mut snapshot = small();
    snapshot.notes.insert("format".to_owned(), Note::Integer(1));
    snapshot.notes.extend(notes.iter().map(|(key, note)| ((*key).to_owned(), note.clone())));
    snapshot
}

fn of_devices(answer: &Value, key: &str) -> Value {
    list(&answer["devices"]).iter().map(|device| device[key].clone()).collect()
}

#[test]
fn rank_is_the_noted_number_or_else_the_one_in_the_name_or_else_null() {
    let context = TestContext::new();
    context.write("job/a.pickle", pickled(&small()));
    context.write("job/b.rank1.pickle", pickled(&noted(&[("rank", Note::Integer(5))])));
    context.write("job/c.rank_02.pickle", pickled(&small()));
    for command in ["explain job", "whatif job", "tune job", "diff job job"] {
        let answer = context.run(&format!("{command} --json")).json();
        assert_eq!(of_devices(&answer, "rank"), json!([null, 5, 2]), "{command}");
        assert_eq!(answer["devices"][1]["file"], "b.rank1.pickle", "{command}");
    }
    let alone = context.run("whatif job/b.rank1.pickle --json").json();
    assert_has!(alone["devices"][0], {"rank": 5, "file": null});
}

#[test]
fn a_truncated_rank_is_named_and_the_rest_give_no_plain_yes() {
    let (context, whole) = (TestContext::new(), pickled(&small()));
    let packed = std::fs::read(sample(LORA)).unwrap();
    context.write("job/run.rank0.pickle", &whole);
    for damaged in [&whole[..whole.len() / 2], &packed[..packed.len() / 2], &[]] {
        context.write("job/run.rank1.pickle", damaged);
        for command in ["explain job", "whatif job", "tune job", "fit --batch=2=job"] {
            let line = format!("{command} --gpu=T4");
            let said = context.run(&line);
            let text = said.stdout.replace('\n', " ");
            let first = text.split(". ").next().unwrap();
            assert!(first.contains("cannot tell") && first.contains("rank1.pickle"), "{said:#?}");
            let answer = context.run(&format!("{line} --json")).json();
            assert_eq!(
                answer.get("borderline").unwrap_or(&answer["devices"][0]["borderline"]),
                true
            );
        }
    }
    context.run("diff job job").assert_says(0, "run.rank1.pickle was left out");
    context.write("job/run.rank0.pickle", &whole[..100]);
    context.run("whatif job").assert_refused("run.rank0.pickle");
}

#[test]
fn ranks_with_no_file_give_no_plain_yes_unless_one_file_was_picked() {
    for (ranks, world_size, missing) in [
        (&[0, 3][..], None, Some("ranks 1 to 2 are missing")),
        (&[0, 1], Some(3), Some("rank 2 is missing")),
        (&[1], Some(u32::MAX.into()), Some("ranks 0, 2 to 4294967294 are missing")),
        (&[0, 1], Some(2), None),
    ] {
        let context = TestContext::new();
        for &rank in ranks {
            let mut snapshot = noted(&[("rank", Note::Integer(rank))]);
            snapshot
                .notes
                .extend(world_size.map(|it| ("world_size".to_owned(), Note::Integer(it))));
            context.write(&format!("job/{rank}.pickle"), pickled(&snapshot));
        }
        for command in ["explain job", "whatif job", "fit --batch=2=job"] {
            let said = context.run(&format!("{command} --gpu=T4"));
            let text = said.stdout.replace('\n', " ");
            let first = text.split(". ").next().unwrap();
            assert_eq!(first.contains("cannot tell"), missing.is_some(), "{said:#?}");
            assert!(missing.is_none_or(|it| first.contains(it)), "{said:#?}");
        }
        let last = ranks[ranks.len() - 1];
        for command in ["explain", "whatif"] {
            let said = context.run(&format!("{command} job/{last}.pickle --gpu=T4"));
            said.assert_says(0, &format!("This is only rank {last} of the job"));
            said.assert_omits("cannot tell");
        }
    }
}

#[test]
fn a_job_that_had_not_ended_fits_only_so_far() {
    let context = TestContext::new();
    for (occasion, gap) in [
        ("sigterm", Some("the job was stopped")),
        ("save", Some("before the job ended")),
        ("exit", None),
    ] {
        let path = context.write_snapshot(&noted(&[("written_at", text(occasion))]));
        let verdict = if gap.is_some() { "fits-so-far" } else { "fits" };
        assert_has!(device(&["whatif", &path, "--gpu=T4"]), {
            "verdict": verdict, "recording_cut_short": gap.is_some(),
        });
        vramsim(&["whatif", &path, "--gpu=T4"]).assert_says(0, gap.unwrap_or("It fits"));
        let answer = explain(&[&path]);
        assert_says(&answer["verdict"], gap.unwrap_or("No request failed."));
        assert_has!(answer, {"advice/0/is_partial": gap.is_some()});
    }
}

#[test]
fn a_damaged_file_is_a_rank_if_it_is_named_like_one_that_was_read() {
    let (context, packed) =
        (TestContext::new(), std::fs::read(sample("graphs_and_pools.default")).unwrap());
    context.write("job/gpu9.xz", &packed);
    context.write("job/weights.xz", &packed[..100]);
    context.run("whatif job --gpu=T4").assert_says(0, "It fits");
    for damaged in [&packed[..packed.len() / 2], &[]] {
        context.write("job/gpu10.xz", damaged);
        for line in ["whatif job", "explain job", "explain job/gpu9.xz job/gpu10.xz"] {
            let said = context.run(&format!("{line} --gpu=T4"));
            said.assert_says(0, "cannot tell");
            said.assert_says(0, "gpu10.xz was left out");
        }
    }
    context.run("explain job/gpu9.xz job/weights.xz").assert_refused("cut off");
}

#[test]
fn only_the_newest_job_in_a_folder_is_read() {
    let (context, mut newer) = (TestContext::new(), noted(&[("job", text("a"))]));
    let mut older = noted(&[("job", text("b"))]);
    for (snapshot, start_us) in [(&mut newer, 1 << 52), (&mut older, 1 << 51)] {
        snapshot.histories.iter_mut().flatten().for_each(|event| event.time_us += start_us);
    }
    // A copy changes the files' times, so here the older job's is the latest.
    for (rank, snapshot) in [(0, &newer), (1, &newer), (2, &small()), (3, &older)] {
        context.write(&format!("job/run.rank{rank}.pickle"), pickled(snapshot));
    }
    for command in ["explain", "whatif", "tune"] {
        let answer = context.run(&format!("{command} job --json")).json();
        assert_eq!(of_devices(&answer, "rank"), json!([0, 1, 2]), "{command}");
        let said = context.run(&format!("{command} job"));
        said.assert_says(0, "of an earlier job, and were left out: run.rank3.pickle.");
        said.assert_says(0, "note no job, and were taken to be of this one: run.rank2.pickle.");
    }
}

#[test]
fn every_command_picks_the_same_worst_rank() {
    let context = TestContext::new();
    let mut runs = (0..20).map(|seed| GeneratedJob::new(seed).run(AS_IT_IS)).collect::<Vec<_>>();
    runs.sort_by_key(|run| run.peak_reserved);
    // One rank holds more, and the other reserves more.
    let pair =
        runs.windows(2).find(|it| it[0].peak_requested > it[1].peak_requested * 6 / 5).unwrap();
    for (rank, run) in pair.iter().enumerate() {
        context.write(&format!("rank{rank}.pickle"), pickled(&run.snapshot));
    }
    let too_small = format!("--limit={}", pair[0].peak_requested - MIB);
    for (size, worst) in [("--gpu=H100", 1), (&too_small, 0)] {
        for command in ["explain", "whatif", "tune"] {
            let answer = ask(&[command, &context.path(""), size]);
            assert_eq!(answer["devices"][0]["rank"], worst, "{command} {size}");
        }
    }
}
