//! What is recorded on a GPU replays on the simulator.

use vramsim_core::{Action, DeviceId};
use vramsim_gpu::Result;
use vramsim_replay::{Options, replay};

use crate::rig::{Rig, full_of, with_gpu};

fn replays_exactly(rig: Rig) -> Result<()> {
    rig.allocator.record_history(10_000)?;
    let (mut sums, mut kept) = (full_of(&rig.side, 0)?, Vec::new());
    for step in 1..40 {
        let terms = rig.main.alloc_zeros::<u32>(step * step * 4001)?;
        rig.add(&rig.side, &mut sums, &terms)?;
        kept.extend((step % 7 == 0).then_some(terms));
    }
    rig.allocator.empty_cache()?;
    let pool = rig.allocator.graph_pool()?;
    let _captured = rig.main.capture(&pool, || rig.main.alloc_zeros::<u8>(3 << 20))?;

    let file = tempfile::NamedTempFile::new().unwrap();
    rig.allocator.dump_snapshot(file.path()).unwrap();
    let snapshot = vramsim_traces::read_path(file.path(), |_| {}).unwrap();
    let replayed = replay(&snapshot, DeviceId(0), &Options::default()).unwrap().unwrap();
    assert!(replayed.first_divergence.is_none(), "{:?}", replayed.first_divergence);
    assert_eq!(replayed.stats.reserved_bytes, rig.allocator.stats(0)?.reserved_bytes);
    let last = snapshot.history(DeviceId(0)).iter().rfind(|event| event.action == Action::Alloc);
    assert_eq!(snapshot.stacks.frames(last.unwrap().stack).next().unwrap().filename, file!());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_history_replays_exactly() -> Result<()> {
    with_gpu("max_split_size_mb:20", replays_exactly)
}

#[test]
#[ignore = "needs a GPU"]
fn a_history_with_expandable_segments_replays_exactly() -> Result<()> {
    with_gpu("expandable_segments:True", replays_exactly)
}
