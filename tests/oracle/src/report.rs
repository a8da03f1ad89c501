//! A campaign's summary as text.

use crate::campaign::{Finding, Mode, Summary};
use crate::differential::Counts;
use crate::pytorch::Release;

pub fn print(summary: &Summary, release: &Release, mode: Mode) {
    let Summary { tally, skipped, confirmed_faults, mended_faults, findings } = summary;
    for (kind, Finding { origin, runs, detail, scenario }) in findings {
        println!("== {kind} (runs: {runs}; first: {origin})\n{detail}\n\n{scenario}");
    }
    if !skipped.is_empty() {
        println!(
            "Files skipped, since their settings or fault are not this release's: {}.",
            skipped.len()
        );
    }
    if !confirmed_faults.is_empty() {
        println!("Files on which PyTorch by itself fails as they say: {}.", confirmed_faults.len());
    }
    if !mended_faults.is_empty() {
        println!("Files whose fault this release has mended: {}.", mended_faults.len());
    }
    let (version, runs, kinds) = (release.version, tally.runs, findings.len());
    if mode == Mode::Faults {
        return println!("PyTorch {version} by itself. Runs: {runs}. Kinds of fault: {kinds}.");
    }
    let (compared, events, uncompared) = (tally.compared, tally.events, tally.uncompared.total());
    let percent = 100.0 * uncompared as f64 / (compared + uncompared).max(1) as f64;
    println!(
        "PyTorch {version} and native: {compared} operations and {events} events compared in {runs} runs."
    );
    print_counts("Operations that reached:", &tally.reached);
    print_counts("Operations compared with an allowance:", &tally.allowances);
    print_counts(
        &format!("Left uncompared: {uncompared} more, {percent:.1}% of all."),
        &tally.uncompared,
    );
    match kinds {
        0 => println!("\nNo unexplained difference."),
        _ => println!("\nKinds of unexplained difference: {kinds}. Each is shrunk above."),
    }
}

fn print_counts(title: &str, counts: &Counts) {
    println!("\n{title}");
    counts.0.iter().for_each(|(name, count)| println!("{count:>10}  {name}"));
}
