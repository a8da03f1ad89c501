//! Pools keep their counts and their memory through handles, scopes, graphs and checkpoints.
#![no_main]

use libfuzzer_sys::fuzz_target;
use vramsim_fuzz::{Mix, check};

fuzz_target!(|bytes: &[u8]| {
    check(bytes, Mix::Pools, |setup| setup.devices.truncate(2));
});
