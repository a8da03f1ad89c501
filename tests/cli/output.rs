//! The files that commands write.
#![cfg(unix)]

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn a_private_file_keeps_its_permissions() {
    let (context, trace) = (TestContext::new(), sample("graph_streams.reuse"));
    for arguments in [
        &["report", &trace, "-o"][..],
        &["whatif", &trace, "-o"],
        &["conform", "--on=sim", "--only=memory/freeing_null", "--junit"],
    ] {
        let path = context.write("private", "old");
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        assert_eq!(vramsim(&[arguments, &[&path]].concat()).status, 0, "{arguments:?}");
        assert_ne!(fs::read(&path).unwrap(), b"old", "{arguments:?}");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn an_output_replaces_no_recording_and_no_file_of_another_kind() {
    let context = TestContext::new();
    let recording = fs::read(sample("graph_streams.reuse")).unwrap();
    let log = b"step 1\n".to_vec();
    for (line, name, contents) in [
        ("report @graph_streams.reuse -o FILE", "a.pickle.xz", &recording),
        ("report @graph_streams.reuse -o FILE", "a.html", &recording),
        ("report @graph_streams.reuse -o FILE", "train.log", &log),
        ("whatif @graph_streams.reuse -o FILE", "b.pickle.xz", &recording),
        ("whatif @graph_streams.reuse -o FILE", "page", &b"<!doctype html>".to_vec()),
        ("conform --on=sim --junit FILE", "c.pickle.xz", &recording),
        ("record -o FILE -m train", "train.py", &log),
        ("run --record FILE -m train", "weights.pkl", &b"GGUF".to_vec()),
    ] {
        let path = context.write(name, contents);
        context.run(&line.replace("FILE", name)).assert_refused("would be replaced");
        assert_eq!(&fs::read(path).unwrap(), contents, "{line}");
    }
}

#[test]
fn an_output_replaces_no_input_under_any_name() {
    let context = TestContext::new();
    let log = context.write("stderr", error_of(LORA));
    std::os::unix::fs::symlink(&log, context.path("link.html")).unwrap();
    for line in ["stderr -o ./stderr", "stderr -o link.html", ". -o stderr"] {
        context.run(&format!("report @graph_streams.reuse {line}")).assert_refused("is the input");
        assert_eq!(fs::read_to_string(&log).unwrap(), error_of(LORA));
    }
}

#[test]
fn an_output_replaces_an_earlier_one() {
    let context = TestContext::new();
    for line in ["report @graph_streams.reuse -o a.page", "whatif @graph_streams.reuse -o a.run"] {
        assert_eq!([context.run(line).status, context.run(line).status], [0, 0], "{line}");
    }
}

#[test]
fn a_dash_is_standard_output_or_is_refused() {
    let context = TestContext::new();
    let page = context.run("report @graph_streams.reuse -o -");
    assert!(page.stdout.starts_with("<!doctype html>") && page.stdout.ends_with("</html>\n"));
    let mut whatif = command(&["whatif", "@graph_streams.reuse", "-o", "-"]);
    let snapshot = whatif.current_dir(context.path("")).output().unwrap().stdout;
    assert_eq!(piped(&["replay", "-"], &snapshot).status, 0);
    for line in ["record -o - train.py", "run --record - train.py", "conform --on=sim --junit -"] {
        context.run(line).assert_refused("cannot go to standard output");
    }
    assert_says(&context.run("report x -o - --json").json_with(2)["error"]["message"], "both need");
    assert_eq!(fs::read_dir(context.path("")).unwrap().count(), 0);
}
