//! Running out of memory and failing driver calls leave the allocator usable, and leak nothing.
#![no_main]

use libfuzzer_sys::fuzz_target;
use vramsim_fuzz::{Mix, check};

fuzz_target!(|bytes: &[u8]| {
    // A small device is soon full.
    check(bytes, Mix::Faults, |setup| setup.devices[0] = setup.devices[0].min(Some(128 << 20)));
});
