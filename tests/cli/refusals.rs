//! Command lines that cannot be carried out: status 2, no answer, and an error that says why.

use crate::support::*;

#[test]
fn a_refused_line_gets_its_cause() {
    for (line, cause) in [
        ("conform --on cuda", "NVIDIA driver"),
        ("conform --on sim --only nothing-like-it", "no case's name contains"),
        ("explain no-such.log", "no-such.log: cannot read it"),
        ("fit --batch=run.pickle", "as in 2=two.pickle"),
        ("fit --batch=2=@bert_mlm.t4_batch2 --batch=4=@bert_mlm.t4_batch4", "give --gpu"),
        ("record", "<PROGRAM>"),
        ("record train.py", "pip package"),
        ("record --max-entries 0 train.py", "--max-entries"),
        ("replay no-such-file", "no-such-file"),
        ("replay x --conf max_split_size_mb=128", "unknown setting \"max_split_size_mb=128\""),
        ("replay x --conf expandable_segments:true", "True or False"),
        ("replay x --conf large_segment_size_mb:32 --torch 2.5", "is newer than PyTorch 2.5"),
        ("replay x --limit 24", "did you mean 24GiB"),
        ("replay @cudnn_benchmark.default --device 3", "for device 3; devices with data: 0"),
        ("run", "<PROGRAM>"),
        ("run -- train.py", "pip package"),
        ("run --conf backend:native", "<PROGRAM>"),
        ("run --backend native -- train.py", "--backend"),
        ("run --stacks all -- train.py", "--record"),
        ("run --cnof x -- train.py", "--conf"),
        ("run a.scenario", "`vramsim scenario`"),
        ("run -- sim/scenarios/incidents", "`vramsim scenario`"),
        ("run --fail-each-call a.scenario", "`vramsim scenario`"),
        ("run --backend native sim/scenarios/incidents", "`vramsim scenario`"),
        ("scenario --backend nativ x", "native"),
        ("simulate --backend jemalloc", "name native"),
        ("simulate --shard 3/2", "I/N"),
        ("simulate --time soon", "90s"),
        ("simulate --runs 0", "--runs"),
        ("simulate --jobs 0", "--jobs"),
        ("whatif x --conf backend:compact,slak_fraction:0.1", "slak_fraction"),
        ("whatif x --conf guard_blocks:True", "mean backend:compact,guard_blocks:True?"),
        ("whatif @gpt2_varlen.default --drop nowhere.py:1", "nowhere.py:1"),
    ] {
        let mut outcome = vramsim(&words(line));
        // The usage that follows an error names every flag.
        outcome.stderr.truncate(outcome.stderr.find("Usage:").unwrap_or(usize::MAX));
        outcome.assert_refused(cause);
        let with_flag = format!("--json {line}");
        assert_says(&vramsim(&words(&with_flag)).json_with(2)["error"]["message"], cause);
    }
}
