//! A fork while blocks are alive, as a data loader's workers make.
#![allow(unsafe_code, reason = "fork is a C interface")]

use vramsim_core::Error;

use super::{Start, survive};
use crate::case::{Fixture, MIB, Outcome, ensure};

pub(super) fn a_forked_child_leaves_the_memory_alone(start: Start<'_>, settings: &str) -> Outcome {
    let fixture = Fixture::new(start()?, settings)?;
    let (own, side) = (fixture.stream()?, fixture.stream()?);
    let block = fixture.filled(16 * MIB, own, 1)?;
    block.record_stream(side)?;
    // SAFETY: the child only uses the allocator, which is what is being tested, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        fixture.device().note_fork();
        let is_refused = fixture.allocator.allocate(MIB, own).map(drop) == Err(Error::Forked);
        drop((block, fixture));
        // SAFETY: it ends the process, and skips the exit handlers that belong to the parent.
        unsafe { libc::_exit(i32::from(!is_refused)) };
    }
    let mut status = 0;
    // SAFETY: the call writes one integer.
    let is_reaped = child > 0 && unsafe { libc::waitpid(child, &raw mut status, 0) } == child;
    ensure(is_reaped && status == 0, format_args!("the forked child's status is {status:#x}"))?;
    fixture.check_patterns(|fixture| fixture.verify(&block, own, 1))?;
    survive()
}
