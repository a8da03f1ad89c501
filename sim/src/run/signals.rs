//! The operations that queue work which waits for later work.

use std::ops::Range;

use vramsim_core::DeviceStream;

use super::{Runner, Stop};
use crate::scenario::{Kind, Op, SignalName, StreamRef};

/// The search for a cycle of waits grows with the cube of this.
const MOST_BLOCKED: usize = 256;
const TOO_MANY: Stop = Stop::Impossible("256 receives and sends are blocked already");

impl Runner<'_> {
    /// `None` if the operation is of another kind.
    pub(super) fn signal_op(&mut self, op: &Op) -> Option<Result<(), Stop>> {
        Some(match *op {
            Op::Receive { signal, stream } | Op::Callback { signal, stream } => {
                self.receive(op, signal, stream, None)
            }
            Op::Send { signal, stream } => self.send(signal, Some(stream)),
            Op::Resume { signal } => self.send(signal, None),
            Op::Collective { ranks: 0, .. } => Err(Stop::Impossible("a collective needs a rank")),
            Op::Collective { signal, ranks, stream } => {
                let first = self.device.checker().sent_count(signal.0) / ranks * ranks;
                let sends = first..first.saturating_add(ranks);
                self.send(signal, Some(stream))
                    .and_then(|()| self.receive(op, signal, stream, Some(sends)))
            }
            _ => return None,
        })
    }

    fn signalling_stream(&self, on: StreamRef) -> Result<DeviceStream, Stop> {
        let (stream, checker) = (self.names.stream(on)?, self.device.checker());
        if checker.capture_of(stream).is_some() {
            return Err(Stop::Impossible("the stream is being captured"));
        }
        Ok(stream)
    }

    fn send(&mut self, SignalName(signal): SignalName, on: Option<StreamRef>) -> Result<(), Stop> {
        let on = on.map(|on| self.signalling_stream(on)).transpose()?;
        let is_full = self.device.checker().blocked_count() >= MOST_BLOCKED;
        match on {
            Some(on) if is_full && self.device.checker().is_blocked(on) => return Err(TOO_MANY),
            Some(on) => self.on_stream(on, |_| self.controls.send(signal, Some(on.stream)))?,
            None => self.controls.send(signal, None)?,
        }
        self.device.checker().note_send(on, signal);
        Ok(())
    }

    /// Queues work that waits for these sends, or else for the first that nothing waits for yet.
    fn receive(
        &mut self,
        op: &Op,
        name: SignalName,
        on: StreamRef,
        sends: Option<Range<u32>>,
    ) -> Result<(), Stop> {
        let on = self.signalling_stream(on)?;
        if self.device.checker().blocked_count() >= MOST_BLOCKED {
            return Err(TOO_MANY);
        }
        let next = self.names.received.find(name).copied().unwrap_or(0);
        let sends = sends.unwrap_or(next..next.saturating_add(1));
        self.on_stream(on, |_| self.controls.receive(name.0, sends.clone(), on.stream))?;
        self.names.received.set(name, Some(sends.end));
        let what = format!("the {} {}", op.verb(), self.scenario.names.spell(Kind::Signal, name.0));
        self.device.checker().note_receive(what, on, name.0, sends);
        Ok(())
    }
}
