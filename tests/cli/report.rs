//! The HTML page, as a file and in Chromium.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use vramsim_core::Action;
use vramsim_traces::Frame;

use crate::support::*;

const BROWSERS: [&str; 3] = ["chromium", "chromium-browser", "google-chrome"];
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --window-size=1200,2000 --dump-dom";

/// Writes the report, and returns what `probe.js` saw as it used the page.
fn browse(context: &TestContext, trace: &str) -> Value {
    let is_installed = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    let browser = BROWSERS.into_iter().find(is_installed).ok_or("Chromium is not on PATH").unwrap();
    let path = context.path("report.html");
    vramsim(&["report", trace, "-o", &path, "--json"]).json();
    let probe = format!("<head><script>{}</script>", include_str!("probe.js"));
    fs::write(&path, fs::read_to_string(&path).unwrap().replacen("<head>", &probe, 1)).unwrap();

    let mut command = Command::new(browser);
    command.args(FLAGS.split(' ')).arg(format!("--user-data-dir={}", context.path("profile")));
    // Chromium refuses to run its sandbox as root.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&fs::metadata(&path).unwrap()) == 0 {
        command.arg("--no-sandbox");
    }
    let page =
        String::from_utf8(command.arg(format!("file://{path}")).output().unwrap().stdout).unwrap();
    let seen = page.rsplit_once("<xmp>").unwrap().1.split_once("</xmp>").unwrap().0;
    let seen: Value = serde_json::from_str(seen).unwrap();
    assert_eq!(json!([seen["errors"], seen["fetched"]]), json!([[], 0]));
    seen
}

#[test]
#[ignore = "needs Chromium"]
fn in_a_browser_the_page_draws_zooms_and_switches_moments() {
    let seen = browse(&TestContext::new(), &sample(LORA));
    assert_eq!(seen["headline"], "Out of memory from fragmentation");
    assert_says(&seen["remedies"], "expandable_segments:True");
    assert!(seen["chartInk"].as_f64() > Some(0.3) && seen["mapInk"].as_f64() > Some(0.3), "{seen}");
    assert_eq!(seen["ranges"][0], json!([0, 17594]));
    let [from, to] = [0, 1].map(|end| seen["ranges"][1][end].as_u64().unwrap());
    assert!(2000 < from && from < to && to < 12000, "{seen}");
    assert_eq!(seen["ranges"][2], seen["ranges"][0]);
    assert_says(&seen["mapTip"], "in a segment of 742.00 MiB");
    assert_says(&seen["legends"][0], "705.33 MiB free, but pinned");
    assert_ne!(seen["legends"][1], seen["legends"][0]);
    assert_says(&seen["flames"][0], "backward pass (772.48 MiB)");
    assert!(!seen["flames"][1].as_str().unwrap().contains("backward pass"), "{seen}");
}

#[test]
#[ignore = "needs Chromium"]
fn in_a_browser_markup_in_a_recording_stays_text() {
    let name = "</script><img src=x onerror=alert(1)> /* data */ <!--";
    let context = TestContext::new();
    let trace = context.changed("cudnn_benchmark.default", |snapshot| {
        let stack = snapshot.stacks.intern([Frame::new("a.py", 1, name)]);
        let requests =
            snapshot.histories[0].iter_mut().filter(|event| event.action == Action::Alloc);
        requests.for_each(|event| event.stack = stack);
    });
    let seen = browse(&context, &trace);
    assert_says(&seen["flames"][0], name);
    assert_eq!(seen["images"], 0);
}

#[test]
#[ignore = "needs Chromium"]
fn in_a_browser_a_snapshot_with_no_history_has_a_map_and_no_chart() {
    let context = TestContext::new();
    let trace = context.changed(LORA, |snapshot| snapshot.histories.clear());
    let seen = browse(&context, &trace);
    assert!(seen["chartInk"].is_null() && seen["mapInk"].as_f64() > Some(0.3), "{seen}");
}

#[test]
fn a_failed_report_leaves_the_old_file() {
    let context = TestContext::new();
    let path = context.path("report.html");
    fs::write(&path, "old").unwrap();
    vramsim(&["report", &error_of(LORA), "-o", &path]).assert_refused("needs a snapshot");
    vramsim(&["report", &path, "-o", &path]).assert_refused("is the input");
    assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    assert_eq!(fs::read_dir(context.path("")).unwrap().count(), 1);
}
