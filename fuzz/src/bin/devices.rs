//! Whatever device a thread is on, a call leaves it there and touches only the device it is about.
#![no_main]

use libfuzzer_sys::fuzz_target;
use vramsim_fuzz::{Mix, check};

fuzz_target!(|bytes: &[u8]| {
    // The smallest and the largest differ, and every device that an operation can name exists.
    check(bytes, Mix::Devices, |setup| {
        setup.devices = vec![setup.devices[0], Some(96 << 20), Some(2 << 30)]
    });
});
