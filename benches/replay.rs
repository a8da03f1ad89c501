//! How fast recordings replay once they are in memory, in CPU time where that is known.
//!
//! Usage: `cargo bench --bench replay [-- FILE…]`. The default is a sample of GPT-2 training.

use std::error::Error;
use std::time::Instant;

use vramsim_replay::{Options, replay};

const SAMPLE: &str = "traces/samples/gpt2_varlen.default.pickle.xz";
/// Rounds go on for this long, since the kernel counts CPU time in ticks.
const LEAST_SECONDS: f64 = 1.0;

/// This thread's CPU time, which other jobs on the machine do not add to. Only Linux tells it.
fn cpu_seconds() -> Option<f64> {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    Some(text.split(' ').next()?.parse::<f64>().ok()? / 1e9).filter(|&seconds| seconds > 0.0)
}

/// The events of every device, and the mean time of a round in seconds.
fn measure(path: &str) -> Result<(usize, f64), Box<dyn Error>> {
    let snapshot = vramsim_traces::read_path(path, |_| {})?;
    let (devices, start, cpu_start) = (snapshot.devices(), Instant::now(), cpu_seconds());
    let spent = || match cpu_seconds().zip(cpu_start) {
        Some((now, then)) => now - then,
        None => start.elapsed().as_secs_f64(),
    };
    let (mut rounds, mut events) = (0, 0);
    while spent() < LEAST_SECONDS {
        (rounds, events) = (rounds + 1, 0);
        for &device in &devices {
            events += replay(&snapshot, device, &Options::default())?.map_or(0, |run| run.events);
        }
    }
    Ok((events, spent() / f64::from(rounds)))
}

fn main() -> Result<(), String> {
    // Cargo passes a flag of its own.
    let mut paths: Vec<_> = std::env::args().skip(1).filter(|path| path != "--bench").collect();
    if paths.is_empty() {
        paths.push(SAMPLE.to_owned());
    }
    for path in paths {
        let (events, seconds) = measure(&path).map_err(|error| format!("{path}: {error}"))?;
        let rate = events as f64 / seconds / 1e6;
        println!("{rate:5.1} million events a second over {events:7} events  {path}");
    }
    Ok(())
}
