//! The settings string for what was in effect.

use crate::support::*;

fn conf(recorded: &str, fields: &str) -> String {
    let settings = format!(r#"{{"PYTORCH_CUDA_ALLOC_CONF": "{recorded}", {fields}}}"#);
    read(format!(r#"{{"segments": [], "allocator_settings": {settings}}}"#))
        .settings
        .unwrap()
        .conf()
}

#[test]
fn a_string_that_says_everything_is_unchanged() {
    for path in snapshots_in(SAMPLES) {
        let run = std::fs::read(path.with_extension("").with_extension("json")).unwrap();
        let run: serde_json::Value = serde_json::from_slice(&run).unwrap();
        let settings = vramsim_traces::read_path(&path, |_| {}).unwrap().settings.unwrap();
        // One run changed its settings after the environment's were noted.
        let has_switched = run["workload"] == "switch_expandable";
        let expected =
            if has_switched { "expandable_segments:True".into() } else { run["conf"].clone() };
        assert_eq!(settings.conf(), expected, "{path:?}");
    }
    let cases = [
        (" max_split_size_mb : 64MB, ", r#""max_split_size": 67108864"#),
        ("roundup_power2_divisions:[1:2,>:4]", r#""roundup_power2_divisions": {"1": 2, "2": 4}"#),
        ("", r#""max_split_size": -1.0, "pinned_num_register_threads": 1.0"#),
        ("garbage_collection_threshold:.60", r#""garbage_collection_threshold": 0.6"#),
        ("release_lock_on_hipmalloc:True", r#""release_lock_on_cudamalloc": true"#),
        ("expandable_segments:False", r#""expandable_segments": false, "max_split_size": -1"#),
    ];
    for (recorded, fields) in cases {
        assert_eq!(conf(recorded, fields), recorded);
    }
}

#[test]
fn what_an_earlier_string_set_is_added() {
    let recorded = "roundup_power2_divisions:[4:2,64:8]";
    let expected = format!("{recorded},expandable_segments:True");
    assert_eq!(conf(recorded, r#""expandable_segments": true"#), expected);
    assert_eq!(
        conf("", r#""max_split_size": 134217728, "garbage_collection_threshold": 0.7"#),
        "max_split_size_mb:128,garbage_collection_threshold:0.7"
    );
    assert_eq!(
        conf("", r#""roundup_power2_divisions": {"1": 0, "4": 2, "64": 8}"#),
        "roundup_power2_divisions:[1:0,4:2,64:8]"
    );
}

#[test]
fn what_did_not_take_effect_is_dropped() {
    let recorded = "expandable_segments:True,backend:native";
    assert_eq!(conf(recorded, r#""expandable_segments": false"#), "backend:native");
}
