//! Finds the uses of memory that nothing orders.
//!
//! The simulator knows what waits for what, so no order is modelled here. A copy of it runs one
//! stream to its end, and any use that is still unfinished then could overlap that stream's next.

use std::collections::BTreeSet;

use vramsim_core::device::{DeviceResult, EventHandle, Workbench};
use vramsim_core::{DeviceApi, DeviceStream};
use vramsim_sim::SimDevice;

use crate::device::Caller;
use crate::{Cause, Operation, Use};

#[derive(Clone, Copy, Debug)]
struct Queued {
    range: Use,
    stream: DeviceStream,
    operation: Operation,
    /// Recorded right after it.
    event: EventHandle,
}

#[derive(Debug, Default)]
pub(super) struct Races {
    pub first: Option<Cause>,
    /// In the order of creation.
    pub streams: Vec<DeviceStream>,
    /// The latest read and write of each range of a live buffer, on each stream.
    queued: Vec<Queued>,
    /// The serials of the buffers that were dropped.
    freed: BTreeSet<u64>,
    /// The range that `first` is about, until a use of a later buffer there completes the report.
    contested: Option<Use>,
}

fn overlap(a: Use, b: Use) -> bool {
    let (a, b) = (a.addresses(), b.addresses());
    a.start.max(b.start) < a.end.min(b.end)
}

impl Races {
    /// Checks the uses of one piece of work, and queues it.
    pub fn launch(
        &mut self,
        sim: &SimDevice,
        stream: DeviceStream,
        uses: &[Use],
        location: Caller,
    ) -> DeviceResult {
        let number = self.streams.iter().take_while(|&&other| other != stream).count() + 1;
        let operation = |Use { allocated_at, is_write, .. }| Operation {
            location,
            allocated_at,
            stream: number,
            is_write,
        };
        for &range in uses {
            self.check(sim, stream, range, operation(range))?;
        }
        sim.launch(stream.stream, &[])?;
        for &range in uses {
            // Whatever fails to wait for the older use fails to wait for this one too.
            self.forget(sim, |old| {
                (old.stream, old.range.is_write) == (stream, range.is_write)
                    && (old.range.serial, old.range.bytes()) == (range.serial, range.bytes())
            })?;
            let event = sim.create_event()?;
            sim.record_event(event, stream.stream)?;
            self.queued.push(Queued { range, stream, operation: operation(range), event });
        }
        Ok(())
    }

    /// The allocator gives the memory to the buffer's own stream next, and waits only for those
    /// that were recorded.
    pub fn free(
        &mut self,
        sim: &SimDevice,
        whole: Use,
        own: DeviceStream,
        recorded: &[DeviceStream],
    ) -> DeviceResult {
        let is_of_buffer = |old: &Queued| old.range.serial == whole.serial;
        let is_unrecorded = |old: &Queued| is_of_buffer(old) && !recorded.contains(&old.stream);
        let awaited = [&[own], recorded].concat();
        if self.first.is_none()
            && let Some(old) = self.unordered(sim, &awaited, is_unrecorded)?
        {
            self.first = Some(Cause::MissingRecordStream(old.operation, None));
            self.contested = Some(old.range);
        }
        self.freed.insert(whole.serial);
        self.forget(sim, is_of_buffer)
    }

    fn check(
        &mut self,
        sim: &SimDevice,
        stream: DeviceStream,
        range: Use,
        operation: Operation,
    ) -> DeviceResult {
        if let Some(cause) = &mut self.first {
            let is_reused = |old: &mut Use| old.serial < range.serial && overlap(*old, range);
            if let Cause::MissingRecordStream(_, second) | Cause::UseAfterFree(_, second) = cause
                && self.contested.take_if(is_reused).is_some()
            {
                *second = Some(operation);
            }
        } else if self.freed.contains(&range.serial) {
            let other = self.queued.iter().rfind(|other| overlap(other.range, range));
            self.first = Some(Cause::UseAfterFree(operation, other.map(|it| it.operation)));
            self.contested = other.is_none().then_some(range);
        } else {
            let conflicts =
                |old: &Queued| (old.range.is_write || range.is_write) && overlap(old.range, range);
            let old = self.unordered(sim, &[stream], conflicts)?;
            self.first = old.map(|old| Cause::MissingWait(old.operation, operation));
        }
        Ok(())
    }

    /// The latest of the chosen uses that could still be running once `streams` are idle.
    fn unordered(
        &self,
        sim: &SimDevice,
        streams: &[DeviceStream],
        is_chosen: impl Fn(&Queued) -> bool,
    ) -> DeviceResult<Option<Queued>> {
        let is_foreign = |old: &&Queued| !streams.contains(&old.stream) && is_chosen(old);
        let mut chosen = self.queued.iter().rev().filter(is_foreign).peekable();
        if chosen.peek().is_some() {
            let future = sim.duplicate();
            streams.iter().try_for_each(|&stream| future.finish_stream(stream))?;
            for old in chosen {
                if !future.query_event(old.event)? {
                    return Ok(Some(*old));
                }
            }
        }
        Ok(None)
    }

    fn forget(&mut self, sim: &SimDevice, is_chosen: impl Fn(&Queued) -> bool) -> DeviceResult {
        let mut forgotten = self.queued.extract_if(.., |old| is_chosen(old));
        forgotten.try_for_each(|old| sim.destroy_event(old.event))
    }
}
