//! `vramsim config`, `--conf` and `vramsim completions`.

use serde_json::Value;
use vramsim::Shell;
use vramsim::config::Report;

use crate::support::*;

const EXPANDABLE: &str = "expandable_segments:True";

fn judge(text: &str, version: &str) -> Report {
    Report::new(text, version.parse().unwrap(), Shell::Posix)
}

#[test]
fn each_string_gets_the_verdict_of_pytorchs_own_parser_and_what_was_meant() {
    for line in include_str!("../../core/tests/data/settings.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let [old, new] = ["2.5", "2.11"].map(|it| judge(case["typed"].as_str().unwrap(), it));
        assert_eq!(old.valid, case["torch_2_5"] == "accepted", "{line}");
        assert_eq!(new.valid, case["torch_2_11"] == "accepted", "{line}");
        assert_eq!(new.aborts_at_import, case["torch_2_11"] == "aborts at import", "{line}");
        assert_eq!(new.corrected.as_deref(), case["meant"].as_str(), "{line}");
    }
}

#[test]
fn a_whole_line_is_judged_by_the_value_that_it_sets() {
    for line in [
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py --lr=3",
        "$ export PYTORCH_CUDA_ALLOC_CONF='expandable_segments:True'  # from a forum",
        "export PYTORCH_ALLOC_CONF=expandable_segments:True;",
        "os.environ[\"PYTORCH_CUDA_ALLOC_CONF\"] = \"expandable_segments:True\"",
        "os.environ.setdefault('PYTORCH_CUDA_ALLOC_CONF', 'expandable_segments:True')",
        "$env:PYTORCH_CUDA_ALLOC_CONF = 'expandable_segments:True'",
        "set \"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\"",
        "set -gx PYTORCH_CUDA_ALLOC_CONF expandable_segments:True",
        "%env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "  PYTORCH_CUDA_ALLOC_CONF: \"expandable_segments:True\"\r\n",
    ] {
        let report = judge(line, "2.11");
        assert_eq!(report.problem, None, "{line}");
        assert_eq!(report.corrected.as_deref(), Some(EXPANDABLE), "{line}");
    }
}

#[test]
fn slips_are_corrected() {
    let both = "expandable_segments:True,max_split_size_mb:128";
    for (typed, meant) in [
        ("EXPANDABLE-SEGMENTS = TRUE", EXPANDABLE),
        ("“expandable segments：true”.", EXPANDABLE),
        ("expandable_segments:True.", EXPANDABLE),
        ("export PYTORCH_CUDA_ALLOC_CONFIG=expandable_segments:True", EXPANDABLE),
        ("set PYTORCH_CUDA_ALLOC_CONF=\"expandable_segments:True\"", EXPANDABLE),
        ("export PYTORCH_CUDA_ALLOC_CONF = expandable_segments:True", EXPANDABLE),
        ("expandable_segments:1 max_split_size:128 MB", both),
        ("{'expandable_segments': True, 'max_split_size_mb': 128}", both),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments,max_split_size_mb=<128>", both),
        ("max_split_size_gb:0.5", "max_split_size_mb:512"),
        ("max_split_size_mb:1,024", "max_split_size_mb:1024"),
        ("garbage_collection_threshold:80%", "garbage_collection_threshold:0.8"),
        ("cudamallocasync", "backend:cudaMallocAsync"),
        ("backend=CudaMallocAsync", "backend:cudaMallocAsync"),
        ("roundup_power2_division=[256:1; >:4]", "roundup_power2_divisions:[256:1,>:4]"),
    ] {
        let report = judge(typed, "2.11");
        assert_eq!((report.valid, report.corrected.as_deref()), (false, Some(meant)), "{typed}");
    }
    for typed in ["max_split_size_mb", "expandable_segments:True,turbo:on", "[", "é:\u{1b}"] {
        assert_eq!(judge(typed, "2.11").corrected, None, "{typed}");
    }
}

#[test]
fn settings_that_do_nothing_get_one_warning_each() {
    for (typed, words) in [
        ("garbage_collection_threshold:0.8", "without a memory fraction"),
        ("backend:cudaMallocAsync,max_split_size_mb:64", "does nothing under"),
        ("max_non_split_rounding_mb:64", "without max_split_size_mb"),
        ("max_split_size_mb:2048GB", "reads 2048 MiB"),
        ("max_split_size_mb:134217728", "is in MiB"),
        ("max_split_size_mb:64,max_split_size_mb:128", "128 replaces 64"),
        ("pinned_num_register_threads:8", "without pinned_use_cuda_host_register"),
    ] {
        let warnings = judge(typed, "2.11").warnings;
        assert!(warnings.len() == 1 && warnings[0].contains(words), "{typed}: {warnings:?}");
    }
    let sound = judge("garbage_collection_threshold:0.8,per_process_memory_fraction:0.9", "2.11");
    assert_eq!((sound.warnings, sound.accepted_since.as_deref()), (vec![], Some("2.10")));
    assert!(!judge("PYTORCH_ALLOC_CONF=expandable_segments:True", "2.8").valid);
}

#[test]
fn a_call_is_judged_by_its_argument() {
    for call in [
        "torch.cuda.memory._set_allocator_settings(\"expandable_segments:True\")",
        ">>> torch._C._accelerator_setAllocatorSettings( 'expandable_segments:True' )  # late",
        "if on(): _set_allocator_settings(env=\"expandable_segments:True\")",
    ] {
        let report = judge(call, "2.11");
        assert_eq!((report.valid, report.settings[0].key), (true, "expandable_segments"), "{call}");
    }
    let slip = judge("memory._set_allocator_settings('max_split_size_mb=64')", "2.11");
    assert_eq!(slip.command.unwrap(), "memory._set_allocator_settings(\"max_split_size_mb:64\")");
    assert!(!slip.valid && !slip.aborts_at_import);
    let no_string = judge("_set_allocator_settings(conf)", "2.11");
    assert!(no_string.problem.unwrap().contains("no string") && no_string.command.is_none());
}

#[test]
fn each_error_of_the_table_is_explained_and_corrected() {
    let table: Value = toml::from_str(include_str!("../../src/config/errors.toml")).unwrap();
    for row in list(&table["error"]) {
        let [sample, problem] = ["sample", "problem"].map(|key| row[key].as_str().unwrap());
        let report = judge(sample, "2.11");
        assert!(
            report.is_message && report.to_string().replace("\n ", "").contains(problem),
            "{report}"
        );
        assert_eq!(report.valid, row["is_harmless"] == true, "{sample}");
        assert_eq!(report.corrected.as_deref(), row["corrected"].as_str(), "{sample}");
    }
    let old = judge("Unrecognized CachingAllocator option: expandable_segments", "2.11");
    assert!(old.problem.unwrap().contains("needs PyTorch 2.1 ") && old.corrected.is_none());
    let both = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:false\n\
                RuntimeError: Expected a single True/False argument for expandable_segments";
    assert_eq!(judge(both, "2.11").corrected.unwrap(), "expandable_segments:False");
}

#[test]
fn a_key_of_a_later_release_is_no_mistake() {
    let conf = "expandable_segments:True,expandable_segments_reserve:24G";
    for (release, valid) in [("2.11", false), ("2.15", true)] {
        let report = judge(conf, release);
        assert_eq!((report.valid, report.accepted_since.as_deref()), (valid, Some("2.15")));
        assert_eq!((report.settings[1].value.as_str(), report.warnings), ("24G", vec![]));
    }
    let slip = judge("throw_on_cudamalloc_oom=true", "2.11");
    assert!(slip.problem.unwrap().ends_with("meant throw_on_cudamalloc_oom:True"));
    assert_eq!(slip.accepted_since.as_deref(), Some("2.12"));
}

#[test]
fn another_ports_variable_is_named_and_kept() {
    let report = judge("export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True", "2.11");
    assert!(report.problem.unwrap().contains("torch_npu") && !report.valid);
    assert_eq!(report.command.unwrap(), "export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True");
}

#[test]
fn any_jumble_gets_a_verdict_and_every_correction_is_accepted() {
    let pieces = "PYTORCH_CUDA_ALLOC_CONF|export |set |=|:|,| |\"|'|[|]|>|é|：|true|64|GB|.|-|%|\
                  max_split_size_mb|backend|native|expandable_segment|roundup_power2_divisions";
    let (pieces, mut state, mut corrections): (Vec<_>, u64, u32) =
        (pieces.split('|').collect(), 1, 0);
    let mut piece = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        pieces[(state >> 33) as usize % pieces.len()]
    };
    for length in (1..9).cycle().take(20_000) {
        let typed: String = (0..length).map(&mut piece).collect();
        if let Some(corrected) = judge(&typed, "2.11").corrected {
            assert!(judge(&corrected, "2.11").valid, "{typed:?} became {corrected:?}");
            corrections += 1;
        }
    }
    assert!(corrections > 1000);
}

#[test]
fn every_command_gives_the_same_advice_before_it_reads_a_file() {
    run(command(&["config"]).env("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb=64"), b"")
        .assert_says(1, "export PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64");
    for command in [["replay", "none"], ["whatif", "none"], ["fit", "--batch=2=none"]] {
        vramsim(&[&command[..], &["--conf", "max_split_size_mb=64"]].concat())
            .assert_refused("did you mean max_split_size_mb:64?");
    }
    assert_eq!(vramsim(&["config", "export", "PYTORCH_CUDA_ALLOC_CONF=backend:native"]).status, 0);
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish", "PowerShell"] {
        let script = vramsim(&["completions", shell]);
        script.assert_says(0, "whatif");
        script.assert_says(0, "no-expandable");
    }
    assert_eq!(vramsim(&["completions"]), vramsim(&["completions", "bash"]));
}
