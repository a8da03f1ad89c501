//! Blocks that are still held when a thread ends, when the process exits, and when it forks.
#![cfg(test)]
#![cfg(unix)]
#![expect(unsafe_code, reason = "fork and atexit are C functions")]

use std::cell::RefCell;
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{env, thread};

use vramsim_core::{Allocator, Block, DeviceStream, Error, Settings, Stream};
use vramsim_host_device::HostDevice;

const STREAM: DeviceStream = HostDevice::ID.default_stream();

// Each test that uses these has a process to itself.
static DEVICE: LazyLock<HostDevice> = LazyLock::new(|| HostDevice::new(32 << 20));
static HELD: Mutex<Option<Block<HostDevice>>> = Mutex::new(None);

thread_local! {
    static HELD_BY_THREAD: RefCell<Option<Block<HostDevice>>> = const { RefCell::new(None) };
}

/// The last owner of its allocator. Another stream has used it, so freeing it needs the driver.
fn lone_block(device: &HostDevice) -> Block<HostDevice> {
    let allocator = Allocator::new(device.clone(), Settings::default()).unwrap();
    let block = allocator.allocate(100, STREAM).unwrap();
    block.record_stream(HostDevice::ID.stream(Stream(7))).unwrap();
    block
}

/// Runs the current test again in a new process, where `body` runs and `report` is an exit handler.
/// That process must succeed, and end its output with `last_line`.
fn assert_exits_saying(body: fn(), report: extern "C" fn(), last_line: &str) {
    const IS_CHILD: &str = "HOST_DEVICE_TEST_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        // SAFETY: the handler is a plain function, which lives as long as the process.
        assert_eq!(unsafe { libc::atexit(report) }, 0);
        return body();
    }
    // The test runner names each thread after its test.
    let (mut command, this) = (Command::new(env::current_exe().unwrap()), thread::current());
    let test = this.name().unwrap();
    let output =
        command.args(["--exact", test, "--nocapture"]).env(IS_CHILD, "1").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stderr).lines().last(), Some(last_line));
}

fn hold_in_static() {
    *HELD.lock().unwrap() = Some(lone_block(&DEVICE));
}

extern "C" fn report_use() {
    eprintln!("in use: {:?}", DEVICE.used_bytes());
}

extern "C" fn free_and_report() {
    let freed = HELD.lock().unwrap().take().map(Block::free);
    eprintln!("freed: {freed:?}, in use: {:?}", DEVICE.used_bytes());
}

#[test]
fn a_block_may_stay_in_a_static() {
    assert_exits_saying(hold_in_static, report_use, "in use: Ok(2097152)");
}

#[test]
fn an_exit_handler_frees_a_block() {
    assert_exits_saying(hold_in_static, free_and_report, "freed: Some(Ok(())), in use: Ok(0)");
}

#[test]
fn an_exit_handler_frees_after_the_driver_has_gone() {
    let body = || {
        hold_in_static();
        DEVICE.shut_down().unwrap();
    };
    assert_exits_saying(body, free_and_report, "freed: Some(Ok(())), in use: Err(ShutDown)");
}

#[test]
fn a_thread_local_frees_its_block_as_the_thread_ends() {
    let body = || {
        let hold = || {
            // Touched before the driver's own thread-local, so destroyed after it would be.
            HELD_BY_THREAD.with_borrow_mut(|held| *held = Some(lone_block(&DEVICE)));
            DEVICE.used_bytes()
        };
        assert_eq!(thread::spawn(hold).join().unwrap(), Ok(2 << 20));
    };
    assert_exits_saying(body, report_use, "in use: Ok(0)");
}

#[test]
fn the_child_of_a_fork_makes_no_driver_call() {
    assert_exits_saying(fork_with_blocks, report_use, "in use: Ok(0)");
}

fn fork_with_blocks() {
    let allocator = Allocator::new(DEVICE.clone(), Settings::default()).unwrap();
    let (block, dropped) = (allocator.allocate(100, STREAM).unwrap(), lone_block(&DEVICE));
    DEVICE.write(block.address(), b"parent").unwrap();
    let calls = DEVICE.call_count();

    // SAFETY: the only other thread is the test runner's, which is waiting for this one.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcomes = [
            block.free(),
            allocator.allocate(100, STREAM).map(drop),
            allocator.allocate(12 << 20, STREAM).map(drop),
            allocator.empty_cache(),
        ];
        drop((dropped, allocator));
        let is_refused = outcomes.iter().all(|outcome| *outcome == Err(Error::Forked));
        let code = i32::from(!is_refused) + 2 * i32::from(DEVICE.call_count() != calls);
        // SAFETY: it ends the child at once, without the parent's exit handlers.
        unsafe { libc::_exit(code) };
    }
    let mut status = 0;
    // SAFETY: `status` is a live integer.
    assert!(child > 0 && unsafe { libc::waitpid(child, &raw mut status, 0) } == child);
    assert!(libc::WIFEXITED(status), "the child was killed: {status:#x}");
    assert_eq!(libc::WEXITSTATUS(status), 0, "1: a call was not refused; 2: the driver was called");
    assert_eq!(DEVICE.read(block.address(), 6).unwrap(), b"parent");
    assert!(allocator.allocate(100, STREAM).is_ok());
}
