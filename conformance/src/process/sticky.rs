//! Kernels that read outside their memory, and the sticky error that follows.

use vramsim_core::device::{Access, AccessKind, DeviceError};
use vramsim_core::{Error, Stream};

use super::{Start, survive};
use crate::case::{DEVICE, Fixture, MIB, Outcome, Stop, ensure};
use crate::contract::after_a_fault;

/// Far enough from a block that no driver has memory there.
const OVERRUN_BYTES: u64 = 1 << 45;

/// Makes a kernel fault, and returns the error that the device then gives.
fn fault(fixture: &Fixture) -> Outcome<DeviceError> {
    let on = fixture.stream()?;
    let block = fixture.filled(MIB, on, 1)?;
    let address = block.address().wrapping_sub(OVERRUN_BYTES);
    fixture
        .device()
        .launch(on.stream, &[Access { address, size_bytes: 4, kind: AccessKind::Read }])?;
    match fixture.device().synchronize_device() {
        Err(sticky @ DeviceError::Sticky { .. }) => Ok(sticky),
        other => Err(Stop::Failed(format!("waiting for a stray kernel gave {other:?}"))),
    }
}

pub(super) fn a_fault_is_reported_as_itself(start: Start<'_>, settings: &str) -> Outcome {
    let fixture = Fixture::new(start()?, settings)?;
    let (own, side) = (fixture.stream()?, fixture.stream()?);
    let total_bytes = fixture.device().memory_info()?.total_bytes;
    let block = fixture.filled(16 * MIB, own, 1)?;
    block.record_stream(side)?;
    let sticky = Err(Error::Device(fault(&fixture)?));
    let request = |size_bytes| fixture.allocator.allocate(size_bytes, own).map(drop);
    // Pages can still be mapped, so a request that fits may succeed.
    let (fitting, too_large) = (request(256 * MIB), request(total_bytes));
    ensure(fitting.is_ok() || fitting == sticky, format_args!("a request gave {fitting:?}"))?;
    ensure(too_large == sticky, format_args!("a request that cannot fit gave {too_large:?}"))?;
    ensure(fixture.allocator.stats(DEVICE)?.num_ooms == 0, "the fault was counted as an OOM")?;
    block.free()?;
    drop(fixture);
    survive()
}

/// Reads a word, and checks that it faults if blocks are guarded and goes unnoticed if not.
fn read_stray_word(fixture: &Fixture, address: u64) -> Outcome {
    let access = Access { address, size_bytes: 4, kind: AccessKind::Read };
    fixture.device().synchronize_device()?;
    fixture.device().launch(Stream::DEFAULT, &[access])?;
    let waited = fixture.device().synchronize_device();
    let is_right = match fixture.allocator.settings()?.guards_blocks() {
        true => matches!(waited, Err(DeviceError::Sticky { .. })),
        false => waited.is_ok(),
    };
    ensure(is_right, format_args!("waiting for the stray kernel gave {waited:?}"))?;
    survive()
}

pub(super) fn an_overrun_faults_only_under_guard(start: Start<'_>, settings: &str) -> Outcome {
    let (fixture, on) = (Fixture::new(start()?, settings)?, DEVICE.default_stream());
    let (block, _neighbour) = (fixture.filled(4096, on, 1)?, fixture.filled(4096, on, 2)?);
    read_stray_word(&fixture, block.address() + block.size_bytes())
}

pub(super) fn a_use_after_free_faults_only_under_guard(
    start: Start<'_>,
    settings: &str,
) -> Outcome {
    let (fixture, on) = (Fixture::new(start()?, settings)?, DEVICE.default_stream());
    let address = fixture.filled(4096, on, 1)?.address();
    let _next = fixture.filled(4096, on, 2)?;
    read_stray_word(&fixture, address)
}

/// Prints the answer to the one probe of the contract that needs a process of its own.
pub(super) fn probe_after_a_fault(start: Start<'_>, settings: &str) -> Outcome {
    let device = start()?;
    let fixture = Fixture::new(device.clone(), settings)?;
    println!("{}", after_a_fault::probe(device, || fault(&fixture).map(drop))?);
    survive()
}
