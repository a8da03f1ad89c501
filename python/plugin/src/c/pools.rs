//! Pools, scopes and checkpoints.

use std::sync::Arc;

use vramsim_core::{DeviceId, SegmentSource};

use super::callbacks::{Filter, Source, Visitor};
use super::{Outcome, Pool, with_plugin};
use crate::Checkpoint;

#[unsafe(no_mangle)]
extern "C" fn vramsim_hold_pool(device: u32, pool: Pool, source: Source) -> Outcome {
    with_plugin(|plugin| {
        let source = source.is_given().then(|| Arc::new(source) as Arc<dyn SegmentSource>);
        plugin.hold_pool(DeviceId(device), pool.into(), source)
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_release_pool(device: u32, pool: Pool) -> Outcome {
    with_plugin(|plugin| plugin.release_pool(DeviceId(device), pool.into()))
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_count_pool_users(device: u32, pool: Pool, count: &mut u64) -> Outcome {
    with_plugin(|plugin| {
        *count = plugin.pool_use_count(DeviceId(device), pool.into()) as u64;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_set_use_on_oom(pool: Pool, lends: bool) -> Outcome {
    with_plugin(|plugin| plugin.configure_pool(pool.into(), |options| options.use_on_oom(lends)))
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_set_no_split(pool: Pool) -> Outcome {
    with_plugin(|plugin| plugin.configure_pool(pool.into(), |options| options.no_split(true)))
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_begin_scope(
    device: u32,
    pool: Pool,
    filter: Filter,
    for_capture: bool,
) -> Outcome {
    with_plugin(|plugin| {
        let filter = Box::new(move |stream| filter.accepts(stream));
        plugin.begin_scope(DeviceId(device), pool.into(), filter, for_capture)
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_end_scope(device: u32, pool: Pool) -> Outcome {
    with_plugin(|plugin| plugin.end_scope(DeviceId(device), pool.into()))
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_list_live_blocks(
    device: u32,
    pool: Pool,
    addresses: Visitor<u64>,
) -> Outcome {
    with_plugin(|plugin| {
        let live = plugin.live_blocks(DeviceId(device), pool.into())?;
        live.iter().for_each(|address| addresses.visit(address));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_checkpoint(
    device: u32,
    pool: Pool,
    saved: &mut Option<Box<Checkpoint>>,
) -> Outcome {
    with_plugin(|plugin| {
        *saved = Some(Box::new(plugin.checkpoint(DeviceId(device), pool.into())?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vramsim_drop_checkpoint(_saved: Option<Box<Checkpoint>>) {}

#[unsafe(no_mangle)]
extern "C" fn vramsim_restore(
    device: u32,
    saved: &Checkpoint,
    freed: Visitor<u64>,
    allocated: Visitor<u64>,
) -> Outcome {
    with_plugin(|plugin| {
        let restored = plugin.restore(DeviceId(device), saved)?;
        restored.freed.iter().for_each(|address| freed.visit(address));
        restored.allocated.iter().for_each(|address| allocated.visit(address));
        Ok(())
    })
}
