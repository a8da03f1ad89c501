//! Incident 1: the back end is chosen twice.

use vramsim_core::{Result, Settings};
use vramsim_sim::Rule;
use vramsim_sim::subject::{Command, Handles, Reply, Subject, tampered};

use crate::{assert_breaks, assert_seeds_find, failure_of};

/// Parses a later string on its own, and takes it for granted that the back end comes out the same.
fn parsing_twice(real: &mut Handles, command: &Command) -> Result<Reply> {
    if let Command::MergeSettings { text } = command
        && text.contains("backend")
        && let Some(allocator) = real.allocator()
    {
        let (at_load, now) = (allocator.settings()?.backend(), Settings::parse(text)?.backend());
        assert!(at_load == now, "the two parses disagree");
    }
    real.call(command)
}

#[test]
fn an_assertion_that_two_parses_agree_is_a_panic() {
    let faulty = tampered(parsing_twice);
    let failure = failure_of("1-back-end-chosen-twice", &faulty);
    let step = r#"merge-settings "roundup_power2_divisions:4,backend:cudaMallocAsync""#;
    assert_breaks(&failure, Rule::Panic, step);
    assert!(failure.to_string().contains("the two parses disagree"), "{failure}");
    assert_seeds_find(Rule::Panic, &faulty);
}

#[test]
fn a_refusal_that_applies_half_of_the_string_is_noticed() {
    let item_by_item = tampered(|real, command| match command {
        Command::MergeSettings { text } => text.split(',').try_fold(Reply::Done, |_, item| {
            real.call(&Command::MergeSettings { text: item.to_owned() })
        }),
        _ => real.call(command),
    });
    let failure = failure_of("1-back-end-chosen-twice", &item_by_item);
    assert!(failure.to_string().ends_with("small_pool = 33K: it is 40K"), "{failure}");
}
