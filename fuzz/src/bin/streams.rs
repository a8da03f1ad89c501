//! No memory is reused or released while a stream or a graph may still touch it.
#![no_main]

use libfuzzer_sys::fuzz_target;
use vramsim_fuzz::{Mix, check};

fuzz_target!(|bytes: &[u8]| {
    // With one device, most streams can use most blocks. The `devices` target crosses them.
    check(bytes, Mix::Streams, |setup| setup.devices.truncate(1));
});
