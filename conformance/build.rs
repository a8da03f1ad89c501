//! Finds the scenarios and recordings that the suite embeds.
//!
//! They belong to other crates. `embedded/` links to them, so that `cargo package` takes copies.

use std::path::PathBuf;

fn main() {
    let here = PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default());
    // Git on Windows checks a link out as a text file.
    let folders = if here.join("embedded/scenarios").is_dir() {
        ["embedded/scenarios", "embedded/samples"]
    } else {
        ["../sim/scenarios", "../traces/samples"]
    };
    for (variable, folder) in ["SCENARIOS_FOLDER", "SAMPLES_FOLDER"].into_iter().zip(folders) {
        println!("cargo::rustc-env={variable}={}", here.join(folder).display());
        println!("cargo::rerun-if-changed={folder}");
    }
}
