//! Blocks that are freed only as their thread or their process ends.
#![allow(unsafe_code, reason = "exit handlers are a C interface")]

use std::cell::RefCell;
use std::sync::{Mutex, PoisonError};

use vramsim_core::{Block, PoolOptions};

use super::{Start, survive};
use crate::case::{DEVICE, Fixture, MIB, Outcome, ensure};
use crate::tested::TestDevice;

/// Blocks in each state that makes a free call the driver. They alone keep the allocator alive.
pub(super) fn last_blocks(fixture: Fixture) -> Outcome<Vec<Block<TestDevice>>> {
    let (own, side) = (fixture.stream()?, fixture.stream()?);
    let shared = fixture.filled(16 * MIB, own, 1)?;
    shared.record_stream(side)?;
    let pool = fixture.allocator.create_pool(PoolOptions::default())?;
    let pooled = pool.enter(DEVICE).map(|_scope| fixture.filled(3 * MIB, own, 2))??;
    Ok(vec![shared, pooled, fixture.filled(512, DEVICE.default_stream(), 3)?])
}

pub(super) fn blocks_freed_after_the_driver(start: Start<'_>, settings: &str) -> Outcome {
    static GLOBAL: Mutex<Vec<Block<TestDevice>>> = Mutex::new(Vec::new());
    extern "C" fn at_exit() {
        let blocks = std::mem::take(&mut *GLOBAL.lock().unwrap_or_else(PoisonError::into_inner));
        if !blocks.is_empty() {
            drop(blocks);
            let _ = survive();
        }
    }
    // Handlers run last to first, so this one runs after those that the driver is about to add.
    // SAFETY: the handler is an ordinary function that does not unwind.
    ensure(unsafe { libc::atexit(at_exit) } == 0, "no exit handler could be added")?;
    let blocks = last_blocks(Fixture::new(start()?, settings)?)?;
    *GLOBAL.lock().unwrap_or_else(PoisonError::into_inner) = blocks;
    Ok(())
}

pub(super) fn blocks_freed_by_a_thread_local(start: Start<'_>, settings: &str) -> Outcome {
    thread_local!(static KEPT: RefCell<Vec<Block<TestDevice>>> = const { RefCell::new(Vec::new()) });
    let device = start()?;
    let blocks = last_blocks(Fixture::new(device.clone(), settings)?)?;
    let free_bytes = device.memory_info()?.free_bytes;
    // That thread has no current device, and drops the blocks as it ends.
    let ended = std::thread::spawn(move || KEPT.set(blocks)).join();
    ensure(ended.is_ok(), "the thread panicked")?;
    device.synchronize_device()?;
    ensure(device.memory_info()?.free_bytes >= free_bytes + 16 * MIB, "the memory did not return")?;
    survive()
}
