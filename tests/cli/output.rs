//! The files that commands write.
#![cfg(unix)]

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::{TestContext, sample, vramsim};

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
