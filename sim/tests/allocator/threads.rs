//! One allocator under real threads, with blocks freed on other threads than made them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use oorandom::Rand32;
use vramsim_core::device::{CurrentDevice, DeviceApi, Workbench};
use vramsim_core::{Allocator, DeviceId, Error, PoolOptions, Settings};
use vramsim_sim::SimDevice;
use vramsim_sim::{Progress, Resources};

use crate::rig::{Block, MIB, Pool};

const THREADS: u32 = 8;
const STEPS: usize = 4000;

/// The live blocks of all threads, by address.
type Live = Mutex<BTreeMap<u64, Block>>;

fn publish(live: &Live, block: Block) {
    let mut live = live.lock().unwrap();
    let below_end = live.range(..block.address() + block.size_bytes()).next_back();
    let below_end = below_end.map_or(0, |(address, below)| address + below.size_bytes());
    assert!(below_end <= block.address(), "two live blocks overlap");
    live.insert(block.address(), block);
}

fn take(live: &Live, random: &mut Rand32) -> Option<Block> {
    let mut live = live.lock().unwrap();
    let index = random.rand_range(0..live.len().max(1) as u32);
    let address = *live.keys().nth(index as usize)?;
    live.remove(&address)
}

fn work(allocator: &Allocator<SimDevice>, shared_pool: &Pool, live: &Live, seed: u32) {
    let (mut random, home, sim) =
        (Rand32::new(seed.into()), DeviceId(seed % 2), allocator.driver());
    sim.set_current_device(CurrentDevice::Device(home)).unwrap();
    let own_stream = home.stream(sim.create_stream().unwrap());
    let mut scope = None;
    for _ in 0..STEPS {
        let device = DeviceId(random.rand_range(0..2));
        match random.rand_range(0..100) {
            0 => allocator.empty_cache().unwrap(),
            1 => scope = allocator.create_pool(PoolOptions::default()).unwrap().enter(device).ok(),
            2 => scope = shared_pool.clone().enter(device).ok(),
            3..20 => drop(scope.take()),
            20..58 => {
                match allocator.allocate(1 << random.rand_range(8..26), device.default_stream()) {
                    Ok(block) => publish(live, block),
                    Err(error) => assert!(matches!(error, Error::OutOfMemory(_)), "{error}"),
                }
            }
            roll => {
                let Some(block) = take(live, &mut random) else { continue };
                if roll > 85 {
                    sim.launch(own_stream.stream, &[]).unwrap();
                    block.record_stream(own_stream).unwrap();
                }
                block.free().unwrap();
            }
        }
        assert_eq!(sim.current_device(), Ok(CurrentDevice::Device(home)));
    }
    sim.destroy_stream(own_stream.stream).unwrap();
}

#[test]
fn many_threads_share_one_allocator() {
    for conf in ["", "expandable_segments:True", "backend:compact"] {
        let builder = SimDevice::builder().devices([300 * MIB, 200 * MIB]).os_threads(true);
        let sim = builder.progress(Progress::Seeded { steps_per_100_calls: 20 }).build();
        let allocator = Allocator::new(sim.clone(), Settings::parse(conf).unwrap()).unwrap();
        let (pool, live) =
            (allocator.create_pool(PoolOptions::default()).unwrap(), Live::default());
        thread::scope(|threads| {
            for seed in 0..THREADS {
                let (allocator, pool, live) = (&allocator, &pool, &live);
                threads.spawn(move || work(allocator, pool, live, seed));
            }
        });

        assert_eq!(allocator.raw().pool_use_count(pool.id()), Ok(1));
        let stats = || allocator.devices().map(|device| allocator.stats(device).unwrap());
        let held_bytes: u64 = live.lock().unwrap().values().map(Block::size_bytes).sum();
        assert_eq!(stats().map(|stats| stats.allocated_bytes.all.current).sum::<u64>(), held_bytes);
        assert!(stats().all(|stats| stats.allocation.all.allocated > 1000));
        drop((pool, live));
        allocator.empty_cache().unwrap();
        assert_eq!(sim.resources(), Resources::default());
    }
}
