//! The locks, under many orders of the threads. `shuttle` chooses each order from a seed, and fails
//! one in which the threads never finish.

use std::collections::BTreeSet;
use std::sync::Arc;

use shuttle::scheduler::RandomScheduler;
use shuttle::sync::Mutex;
use shuttle::{Config, Runner, thread};

use crate::device::*;
use crate::{Allocator, DeviceApi, DeviceId, PoolOptions, SegmentSource, Settings, Stream};

const SEGMENT_BYTES: u64 = 20 << 20;
const DEVICES: [DeviceId; 2] = [DeviceId(0), DeviceId(1)];

/// A driver with segments and no work. Its lock lets another thread run in the middle of a request.
#[derive(Clone, Debug, Default)]
struct Segments(Arc<Mutex<BTreeSet<u64>>>);

#[rustfmt::skip]
impl DeviceApi for Segments {
    fn allocate(&self, _: u64) -> DeviceResult<u64> {
        let mut held = self.0.lock().unwrap();
        Ok((1..).map(|index| index << 32).find(|&address| held.insert(address)).unwrap())
    }
    fn free(&self, address: u64) -> DeviceResult {
        assert!(self.0.lock().unwrap().remove(&address), "a segment was freed twice");
        Ok(())
    }
    fn device_count(&self) -> DeviceResult<u32> { Ok(2) }
    fn current_device(&self) -> DeviceResult<CurrentDevice> { Ok(CurrentDevice::None) }
    fn set_current_device(&self, _: CurrentDevice) -> DeviceResult { Ok(()) }
    fn memory_info(&self) -> DeviceResult<MemoryInfo> { Err(DeviceError::Unsupported) }
    fn synchronize_device(&self) -> DeviceResult { Ok(()) }
    fn capture_status(&self, _: Stream) -> DeviceResult<Option<CaptureId>> { Ok(None) }
    fn create_event(&self) -> DeviceResult<EventHandle> { unreachable!() }
    fn record_event(&self, _: EventHandle, _: Stream) -> DeviceResult { unreachable!() }
    fn record_device_event(&self, _: EventHandle) -> DeviceResult { unreachable!() }
    fn query_event(&self, _: EventHandle) -> DeviceResult<bool> { unreachable!() }
    fn synchronize_event(&self, _: EventHandle) -> DeviceResult { unreachable!() }
    fn destroy_event(&self, _: EventHandle) -> DeviceResult { unreachable!() }
    fn stream_wait_event(&self, _: Stream, _: EventHandle) -> DeviceResult { unreachable!() }
    fn query_stream(&self, _: Stream) -> DeviceResult<bool> { unreachable!() }
    fn synchronize_stream(&self, _: Stream) -> DeviceResult { unreachable!() }
    fn capture_frontier(&self, _: Stream) -> DeviceResult<Vec<CaptureNode>> { unreachable!() }
    fn capture_follows(&self, _: Stream, _: &[CaptureNode]) -> DeviceResult<bool> { unreachable!() }
    fn resolve_stream(&self, stream: Stream) -> Stream { stream }
    fn may_have_vanished(&self, _: Stream) -> bool { false }
    fn has_undeclared_uses(&self) -> bool { false }
    fn thread_id(&self) -> ThreadId { ThreadId(usize::from(thread::current().id()) as u64) }
    fn process_id(&self) -> u64 { 0 }
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> { None }
    fn stream_ordered_pools(&self) -> Option<&dyn StreamOrderedPools> { None }
}

/// A source that is written in Python, and so needs the GIL.
#[derive(Debug, Default)]
struct PythonSource {
    gil: Mutex<()>,
    driver: Segments,
}

impl SegmentSource for PythonSource {
    fn allocate(&self, _: DeviceId, size_bytes: u64) -> DeviceResult<u64> {
        let _gil = self.gil.lock().unwrap();
        self.driver.allocate(size_bytes)
    }

    fn free(&self, _: DeviceId, address: u64, _: u64) -> DeviceResult {
        let _gil = self.gil.lock().unwrap();
        self.driver.free(address)
    }
}

type Task = fn(&Allocator<Segments>, &Arc<PythonSource>, DeviceId);

/// Runs each task on a thread for each device. Nothing may be left afterwards.
fn interleave(tasks: &'static [Task]) {
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    Runner::new(RandomScheduler::new_from_seed(1, 1000), config).run(move || {
        let source = Arc::new(PythonSource::default());
        let allocator = Allocator::new(source.driver.clone(), Settings::default()).unwrap();
        let start = |(&task, device): (&Task, _)| {
            let (allocator, source) = (allocator.clone(), source.clone());
            thread::spawn(move || task(&allocator, &source, device))
        };
        let pairs = tasks.iter().flat_map(|task| DEVICES.map(|device| (task, device)));
        let threads: Vec<_> = pairs.map(start).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        allocator.empty_cache().unwrap();
        assert_eq!(*source.driver.0.lock().unwrap(), BTreeSet::new());
    });
}

fn use_a_pool(allocator: &Allocator<Segments>, options: PoolOptions, device: DeviceId) {
    let pool = allocator.create_pool(options).unwrap();
    let _scope = pool.enter(device).unwrap();
    allocator.allocate(SEGMENT_BYTES, device.default_stream()).unwrap().free().unwrap();
}

#[test]
fn pools_settings_and_flushes_take_their_locks_in_one_order() {
    interleave(&[
        |allocator, _, device| use_a_pool(allocator, PoolOptions::default(), device),
        |allocator, _, _| allocator.merge_settings("max_split_size_mb:64").unwrap(),
        |allocator, _, _| allocator.empty_cache().unwrap(),
    ]);
}

#[test]
fn a_source_may_wait_for_a_thread_that_is_inside_the_allocator() {
    interleave(&[
        |allocator, source, device| {
            use_a_pool(allocator, PoolOptions::default().source(source.clone()), device);
        },
        |allocator, source, device| {
            let _gil = source.gil.lock().unwrap();
            take_every_lock(allocator, device);
        },
        |allocator, _, _| allocator.empty_cache().unwrap(),
    ]);
}

/// Unlike a flush, this never calls a source itself.
fn take_every_lock(allocator: &Allocator<Segments>, device: DeviceId) {
    allocator.allocate(SEGMENT_BYTES, device.default_stream()).unwrap().free().unwrap();
    allocator.merge_settings("max_split_size_mb:64").unwrap();
}
