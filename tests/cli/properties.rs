//! What must hold of every answer, tried on generated jobs whose truth the simulator knows.
//!
//! `VRAMSIM_JOBS=500` tries more jobs than the usual few.

use rayon::prelude::*;
use serde_json::{Value, to_value};
use vramsim::job::{Job, Size};
use vramsim::{Question, Verdict, diff, explain, fit, tune, whatif};

use crate::generated::{AS_IT_IS, GeneratedJob, RealRun, Setup};
use crate::support::{MIB, PEAK, kinds, list};

/// A job, and a limit between what its tensors need and a little over what it reserves.
struct Case {
    seed: u64,
    job: GeneratedJob,
    whole: RealRun,
    limit: u64,
}

/// Checks each case, and returns the sum of what `check` returns.
fn for_each_case(usual_count: u64, check: impl Fn(&Case) -> usize + Sync) -> usize {
    let count = std::env::var("VRAMSIM_JOBS").map_or(usual_count, |it| it.parse().unwrap());
    let case = |seed| {
        let job = GeneratedJob::new(seed);
        let whole = job.run(AS_IT_IS);
        let waste = whole.peak_reserved - whole.peak_requested;
        let limit = whole.peak_requested - 20 * MIB + waste * (seed % 7).pow(2) / 30;
        check(&Case { seed, job, whole, limit: limit / MIB * MIB })
    };
    (0..count).into_par_iter().map(case).sum()
}

impl Case {
    fn run_under(&self, conf: &str, limit: u64) -> RealRun {
        self.job.run(Setup { conf, limit: Some(limit), ..AS_IT_IS })
    }

    /// The job recorded whole, and with each thing that a recording can lack.
    fn recordings(&self) -> [(&'static str, RealRun); 4] {
        let limit = Some(self.limit - self.seed % 2 * self.limit / 8);
        let max_events = self.whole.snapshot.histories[0].len() / (2 + self.seed as usize % 3);
        [
            ("whole", AS_IT_IS),
            ("wrapped", Setup { max_events, ..AS_IT_IS }),
            ("limited", Setup { limit, ..AS_IT_IS }),
            ("catching", Setup { limit, catches_ooms: true, ..AS_IT_IS }),
        ]
        .map(|(name, setup)| (name, self.job.run(setup)))
    }

    /// One of those, in turn, for a check that is too slow to make on all.
    fn one_recording(&self) -> (String, RealRun) {
        let (name, run) = self.recordings().into_iter().nth(self.seed as usize % 4).unwrap();
        (format!("job {}, {name}, in {} MiB", self.seed, self.limit / MIB), run)
    }

    fn question(&self, conf: Option<&str>) -> Question {
        let mut question = Question::default();
        (question.size, question.conf) =
            (Size::given(None, Some(self.limit)), conf.map(Into::into));
        question
    }
}

fn job_of(run: &RealRun) -> Job {
    run.snapshot.clone().into()
}

fn predict(job: &Job, question: &Question) -> whatif::DeviceReport {
    whatif::Report::new(&job.runs(None, None).unwrap(), question).unwrap().devices.remove(0)
}

fn tuned(job: &Job, question: &Question) -> Value {
    to_value(tune::Report::new(&job.runs(None, None).unwrap(), question, |_, _| {}).unwrap())
        .unwrap()
}

fn explained(job: &Job, question: &Question) -> Value {
    to_value(explain::Explanation::new(job, &[], question).unwrap()).unwrap()
}

/// Does what the advice says, and returns whether it promised anything.
fn follow(case: &Case, advice: &Value, recorded: &RealRun, name: &str) -> bool {
    let (kind, bytes) =
        (advice["kind"].as_str().unwrap(), |key: &str| advice[key].as_u64().unwrap());
    let conf = advice["conf"].as_str().unwrap_or("backend:compact");
    let failure_in = |limit| case.run_under(conf, limit).first_failure;
    let gets_through = |limit| {
        let is_past = |met| advice["ends_in_oom"] == true && Some(met) > recorded.first_failure;
        failure_in(limit).is_none_or(is_past)
    };
    assert!(advice["is_partial"] != true || advice["spare"].is_null(), "{name}: {advice:#}");
    let is_kept = match kind {
        "tensors-do-not-fit" => bytes("tensors") <= case.whole.peak_requested,
        _ if ["is_partial", "is_uncertain", "estimate"].iter().any(|key| advice[key] == true) => {
            return false;
        }
        "use-settings-to-fit" | "install" => {
            gets_through(case.limit) && gets_through(bytes("needs"))
        }
        "keep-settings" => gets_through(case.limit) && gets_through(bytes("recorded_needs")),
        "use-settings-to-save" => {
            let [new, old] = [conf, ""].map(|conf| case.run_under(conf, case.limit).peak_reserved);
            let saves = advice["ends_in_oom"] == true || new <= old + old / 100;
            gets_through(case.limit) && gets_through(bytes("needs")) && saves
        }
        "no-setting-fits" => failure_in(case.limit).is_some(),
        _ => return false,
    };
    assert!(is_kept, "{name}: {advice:#}");
    true
}

#[test]
fn advice_that_is_followed_does_what_it_promised() {
    let promises = for_each_case(16, |case| {
        let (name, recorded) = case.one_recording();
        let answer = explained(&job_of(&recorded), &case.question(None));
        crate::advice::assert_consistent(&answer);
        list(&answer["advice"]).iter().filter(|it| follow(case, it, &recorded, &name)).count()
    });
    assert!(promises >= 8, "{promises}");
}

#[test]
fn a_plain_verdict_is_true_and_a_cut_history_is_never_surer_than_the_whole() {
    let is_plain = |verdict| matches!(verdict, Verdict::Fits | Verdict::Fails);
    let plain_verdicts = for_each_case(42, |case| {
        let conf = ["", "expandable_segments:True", "max_split_size_mb:64", "backend:compact"];
        let conf = conf[case.seed as usize % 4];
        let really_fits = case.run_under(conf, case.limit).first_failure.is_none();
        let answers = (case.recordings())
            .map(|(name, run)| (name, predict(&job_of(&run), &case.question(Some(conf)))));
        for (name, answer) in &answers {
            let name = format!("job {}, {name}: {answer}", case.seed);
            let is_flagged = answer.borderline || answer.recording_cut_short && answer.fits;
            assert!(is_flagged || answer.fits == really_fits, "{name}");
            if is_plain(answer.verdict) {
                assert!(!is_flagged && answer.verdict == answers[0].1.verdict, "{name}");
            } else {
                let text = answer.to_string().replace('\n', " ");
                let first = text.split(". ").next().unwrap();
                let doubts = ["cannot tell", "borderline", "may survive"];
                assert!(doubts.iter().any(|words| first.contains(words)), "{name}");
            }
        }
        answers.iter().filter(|(_, answer)| is_plain(answer.verdict)).count()
    });
    assert!(plain_verdicts >= 42, "{plain_verdicts}");
}

#[test]
fn all_commands_agree_on_each_figure() {
    for_each_case(8, |case| {
        let (name, recorded) = case.one_recording();
        let (job, question) = (job_of(&recorded), case.question(None));
        let (explained, tuned) = (explained(&job, &question), tuned(&job, &question));
        let (device, candidates) = (&tuned["devices"][0], list(&tuned["devices"][0]["candidates"]));
        assert!(list(&explained["remedies"]).len() >= 5, "{name}");
        for remedy in list(&explained["remedies"]) {
            // Where nothing can fit, `explain` tries fewer settings, and so other pairs of them.
            let Some(candidate) = candidates.iter().find(|it| it["conf"] == remedy["conf"]) else {
                assert_eq!(remedy["fits"], false, "{name}");
                continue;
            };
            let mut remedy = remedy.clone();
            remedy.as_object_mut().unwrap().remove("effect");
            assert_eq!(&remedy, candidate, "{name}");
        }
        assert!(
            tuned["fits"] == false || explained["remedies"][0]["conf"] == tuned["conf"],
            "{name}"
        );
        let advised = kinds(&explained["advice"]);
        let is_shared = |kind: &&str| advised.contains(kind) || *kind == "run-explain";
        assert!(kinds(&tuned["advice"]).iter().all(is_shared), "{name}: {advised:?}");

        for candidate in [&candidates[0], &candidates[5], &device["recorded"], &device["compact"]] {
            let answer =
                to_value(predict(&job, &case.question(candidate["conf"].as_str()))).unwrap();
            for key in ["fits", "borderline", "verdict", "driver_calls"] {
                assert_eq!(answer[key], candidate[key], "{name}: {key} of {candidate}");
            }
            assert_eq!(answer["memory_stats"][PEAK], candidate["peak_reserved"], "{name}");
            assert_eq!(answer["peak_requested"], device["peak_requested"], "{name}");
            let [need, peak] =
                ["min_capacity", "peak_reserved"].map(|key| candidate[key].as_u64().unwrap());
            match candidate["fits"] == true {
                // These two depend on the limit itself.
                true if ["expandable", "garbage"]
                    .iter()
                    .any(|it| candidate.to_string().contains(it)) =>
                {
                    assert!(need <= case.limit)
                }
                true => assert!(need <= peak, "{name}: {candidate}"),
                false => assert!(need > case.limit && answer["min_capacity"] == need, "{name}"),
            }
        }
        let peak = predict(&job, &question).recorded_peak_reserved;
        assert_eq!(explained["devices"][0]["peak_reserved"], peak, "{name}");
        let compared = diff::Report::new(&job, &job, None).unwrap();
        assert_eq!(compared.devices[0].after.peak_reserved, peak, "{name}");
        assert!(name.contains("wrapped") || peak == recorded.peak_reserved, "{name}");
        1
    });
}

#[test]
fn every_breakdown_adds_up() {
    let sum = |parts: &mut dyn Iterator<Item = &Value>| -> u64 {
        parts.map(|part| part.as_u64().unwrap()).sum()
    };
    let moments = for_each_case(12, |case| {
        let (name, recorded) = case.one_recording();
        let answer = explained(&job_of(&recorded), &Question::default());
        let device = &answer["devices"][0];
        assert_eq!(device["peak"]["breakdown"]["reserved"], device["peak_reserved"], "{name}");
        let failures = list(&answer["ooms"]).iter().map(|oom| &oom["moment"]);
        let moments = failures.chain([&device["peak"], &device["peak_of_live"]]);
        let moments: Vec<_> = moments.filter(|moment| !moment.is_null()).collect();
        for moment in &moments {
            let mut parts = moment["breakdown"].as_object().unwrap().clone();
            assert_eq!(parts.remove("reserved").unwrap(), sum(&mut parts.values()), "{name}");
            for shares in ["phases", "holders"].map(|key| list(&moment[key])) {
                assert_eq!(parts["live"], sum(&mut shares.iter().map(|it| &it["bytes"])), "{name}");
            }
        }
        // "The rest" is reserved memory less the most that tensors held, so both are of one moment.
        let is_one_moment = device["peak"]["breakdown"]["live"] == device["peak_live"];
        assert!(is_one_moment || !answer["verdict"].to_string().contains("Of the rest"), "{name}");
        moments.len()
    });
    assert!(moments > 12, "{moments}");
}

#[test]
fn the_largest_batch_runs_and_the_next_does_not() {
    let plain_answers = for_each_case(12, |case| {
        let jobs = [2, 3].map(|batch| (batch, job_of(&case.job.run(Setup { batch, ..AS_IT_IS }))));
        let runs = jobs.each_ref().map(|(batch, job)| (*batch, job.runs(None, None).unwrap()));
        let (mut question, limit) = (Question::default(), Some(3 * case.limit));
        question.size = Size::given(None, limit);
        let answer = fit::Report::new(&runs, &question).unwrap();
        for row in &answer.batches {
            let real = case.job.run(Setup { batch: row.batch, limit, ..AS_IT_IS });
            let name = format!("job {}, batch {}: {answer}", case.seed, row.batch);
            assert!(row.borderline || row.fits == real.first_failure.is_none(), "{name}");
            let is_whole = real.first_failure.is_none();
            assert!(!is_whole || row.peak_requested == real.peak_requested, "{name}");
        }
        usize::from(!answer.borderline)
    });
    assert!(plain_answers >= 6, "{plain_answers}");
}
