//! RMM's log in every command.

use serde_json::Value;

use crate::support::*;

/// 30 MiB from before the log, then 100, 50 and 20 MiB, and a refusal of 400 MiB with 70 in use.
const LOG: &str = "\
Thread,Time,Action,Pointer,Size,Stream
7,23:59:59.999000,allocate,0x7f0000000000,104857600,0
7,23:59:59.999900,allocate,0x7f0010000000,52428800,0x55aa
7,00:00:00.000100,free,0x7e0000000000,31457280,0
7,00:00:00.000200,allocate,(nil),0,0
7,00:00:00.000300,free,0x7f0000000000,104857600,0x55aa
7,00:00:00.000400,allocate,0x7f0000000000,20971520,0
7,00:00:00.000500,allocate failure,(nil),419430400,0
";

fn whatif(log: &[u8]) -> Value {
    piped(&["whatif", "--json", "-"], log).json()["devices"][0].take()
}

#[test]
fn the_fatal_request_counts_and_blocks_older_than_the_log_are_held_from_its_start() {
    let answer = whatif(LOG.as_bytes());
    assert_eq!(answer["cut"]["needed"], 470 * MIB);
    assert_eq!(answer["memory_stats"]["reserved_bytes.all.peak"], 580 * MIB);
    let survived = whatif(format!("{LOG}7,00:00:01.0,allocate,0x10,2097152,0\n").as_bytes());
    assert_eq!(survived["peak_requested"], 180 * MIB);
    assert_eq!(survived["recording_cut_short"], false);
}

#[test]
fn every_command_says_whose_figures_they_are() {
    for (arguments, status, words) in [
        (&["whatif", "--capacity=1G"][..], 0, "not what RMM did"),
        (&["whatif", "--capacity=400M"], 1, "does not fit"),
        (&["whatif"], 0, "as in a run with default settings"),
        (&["tune"], 0, "settings do not act on RMM"),
        (&["explain"], 0, "RMM refused 1 request, the last for 400.00 MiB with 70.00 MiB in use"),
        (&["replay"], 0, "Nothing to compare"),
        (&["replay", "--limit=400M"], 0, "OOMs 1"),
    ] {
        piped(&[arguments, &["-"]].concat(), LOG.as_bytes()).assert_says(status, words);
    }
}

#[test]
fn a_log_that_went_through_a_spreadsheet_or_was_cut_off_reads_the_same() {
    let quoted = |line: &str| format!("\"{}\"\r\n", line.replace(',', "\",\""));
    let reversed = |line: &str| line.rsplit(',').collect::<Vec<_>>().join("\t") + "\n";
    let utf16 = format!("\u{feff}{LOG}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}sep=;\nMy run\n\n{};;;;;\n", LOG.replace(',', ";")),
        LOG.lines().map(quoted).collect::<String>().replace("52428800", "52,428,800"),
        LOG.lines().map(reversed).collect(),
        LOG.to_uppercase().replace('\n', "\r"),
        LOG.trim_end().to_owned(),
        format!("{LOG}7,00:00:00.000600,free,0x7f00"),
    ];
    let clean = whatif(LOG.as_bytes());
    for log in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(whatif(&log), clean, "{}", String::from_utf8_lossy(&log));
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (good, bad, words) in [
        ("52428800", "5.24E+07", "line 3 of this RMM log"),
        ("free", "grow", "line 4 of"),
        ("Size,", "", "no Size column"),
    ] {
        let outcome = piped(&["whatif", "-"], LOG.replace(good, bad).as_bytes());
        outcome.assert_refused(words);
        outcome.assert_refused(bad);
    }
}
