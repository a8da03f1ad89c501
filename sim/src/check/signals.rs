//! Work that waits for work that may not be queued yet, and the deadlocks that it makes possible.
//!
//! A *signal* counts sends. A receive or a host callback waits for one of them, and each rank of a
//! collective sends one and waits for all. Only what cannot yet finish is listed here.

use std::ops::Range;

use rustc_hash::FxHashMap;
use vramsim_core::DeviceStream;

use super::order::{QueueId, Stamp, Stamps};
use super::{Checker, Path, Rule, Violation};

struct Receive {
    name: String,
    stamp: Stamp,
    signal: u16,
    sends: Range<u32>,
}

struct Send {
    signal: u16,
    index: u32,
    queue: QueueId,
    after: Stamps,
}

/// A wait that the allocator added between streams, with the receives that it put in front of one.
struct AddedWait {
    stamp: Stamp,
    receives: Vec<Stamp>,
    violation: Violation,
}

#[derive(Default)]
pub(super) struct Signals {
    sent: FxHashMap<u16, u32>,
    receives: Vec<Receive>,
    sends: Vec<Send>,
    /// Not yet reported, since each may still turn out to be a deadlock.
    added_waits: Vec<AddedWait>,
}

impl Receive {
    fn needs(&self, send: &Send) -> bool {
        self.signal == send.signal && self.sends.contains(&send.index)
    }
}

/// A receive in a chain of waits, with the send before it. The first has none.
type Link<'a> = (Option<&'a Send>, &'a Receive);

impl Signals {
    pub fn has_blocked_work(&self) -> bool {
        !self.receives.is_empty()
    }

    fn lacks_a_send(&self, receive: &Receive) -> bool {
        self.sent.get(&receive.signal).is_none_or(|&sent| sent < receive.sends.end)
    }

    /// The shortest chain of waits from a point in the work to a receive that `is_last` accepts.
    fn chain(&self, from: &Stamps, is_last: impl Fn(&Receive) -> bool) -> Option<Vec<Link<'_>>> {
        let mut left: Vec<_> = self.receives.iter().collect();
        let first = left.extract_if(.., |receive| from.covers(receive.stamp));
        let mut chains: std::collections::VecDeque<_> = first.map(|it| vec![(None, it)]).collect();
        while let Some(chain) = chains.pop_front() {
            let &(_, last) = chain.last()?;
            if is_last(last) {
                return Some(chain);
            }
            for send in self.sends.iter().filter(|send| last.needs(send)) {
                let next = left.extract_if(.., |receive| send.after.covers(receive.stamp));
                chains.extend(next.map(|it| [&chain[..], &[(Some(send), it)]].concat()));
            }
        }
        None
    }
}

impl Checker {
    pub(crate) fn sent_count(&self, signal: u16) -> u32 {
        self.signals.sent.get(&signal).copied().unwrap_or(0)
    }

    /// How many receives and sends cannot finish until more is queued.
    pub(crate) fn blocked_count(&self) -> usize {
        self.signals.receives.len() + self.signals.sends.len()
    }

    pub(crate) fn is_blocked(&mut self, stream: DeviceStream) -> bool {
        let queue = self.order.queue(stream);
        self.signals.receives.iter().any(|it| self.order.queues[queue].queued.covers(it.stamp))
    }

    pub(crate) fn note_receive(
        &mut self,
        name: String,
        on: DeviceStream,
        signal: u16,
        sends: Range<u32>,
    ) {
        let queue = self.order.queue(on);
        let stamp = self.order.submit(queue);
        self.signals.receives.push(Receive { name, stamp, signal, sends });
        self.drop_unblocked();
    }

    /// Notes a send on a stream, or by the host.
    pub(crate) fn note_send(&mut self, on: Option<DeviceStream>, signal: u16) {
        let index = self.sent_count(signal);
        self.signals.sent.insert(signal, index + 1);
        if let Some(queue) = on.map(|on| self.order.queue(on)) {
            let after = self.order.queues[queue].queued.clone();
            self.signals.sends.push(Send { signal, index, queue, after: after.clone() });
            let is_last = |it: &Receive| it.signal == signal && it.sends.contains(&index);
            let (first, last) = (format!("the send on {}", self.order.name(queue)), "that send");
            self.check_progress(&after, is_last, [&first, last], false);
        }
        self.drop_unblocked();
    }

    pub(super) fn check_host_progress(&mut self, awaited: &Stamps, call: &str, is_added: bool) {
        let lacking = self.signals.receives.iter().filter(|it| self.signals.lacks_a_send(it));
        let lacking: Vec<_> = lacking.map(|receive| receive.stamp).collect();
        let (first, last) = (format!("the host, in {call},"), "a later step of the host");
        self.check_progress(awaited, |it| lacking.contains(&it.stamp), [&first, last], is_added);
        self.drop_unblocked();
    }

    /// Reports each cycle of waits, and lets its last receive time out so that the run can go on.
    fn check_progress(
        &mut self,
        from: &Stamps,
        is_last: impl Fn(&Receive) -> bool,
        [first, last]: [&str; 2],
        is_added: bool,
    ) {
        while let Some(chain) = self.signals.chain(from, &is_last) {
            let (mut message, mut is_allocators) = (first.to_owned(), is_added);
            for &(send, receive) in &chain {
                if let Some(send) = send {
                    message +=
                        &format!(" waits for the send on {}, which", self.order.name(send.queue));
                }
                let waiter = send.map_or(from, |send| &send.after);
                let is_between = |wait: &AddedWait| {
                    waiter.covers(wait.stamp) && wait.receives.contains(&receive.stamp)
                };
                if self.signals.added_waits.iter().any(is_between) {
                    message += ", behind the allocator's stream_wait_event,";
                    is_allocators = true;
                }
                let stream = self.order.name(receive.stamp.queue());
                message += &format!(" waits for {} on {stream}, which", receive.name);
            }
            let timed_out = chain.last().map(|(_, receive)| receive.stamp);
            self.signals.receives.retain(|receive| Some(receive.stamp) != timed_out);
            self.paths.reach_if(!is_allocators, Path::ProgramHung);
            let rule = if is_allocators { Rule::Deadlock } else { Rule::Hang };
            self.report(rule, format!("{message} waits for {last}"));
        }
    }

    /// Reports a wait that the allocator added to a queue: now, or once it is known whether it hangs.
    pub(super) fn report_stream_wait(
        &mut self,
        queue: QueueId,
        before: &Stamps,
        violation: Violation,
    ) {
        let (stamp, after) = (self.order.queue_end(queue), &self.order.queues[queue].queued);
        let receives = self.signals.receives.iter().map(|receive| receive.stamp);
        let receives = receives.filter(|&it| after.covers(it) && !before.covers(it)).collect();
        self.signals.added_waits.push(AddedWait { stamp, receives, violation });
        self.drop_unblocked();
    }

    /// Lets every receive time out, as the program is over.
    pub(crate) fn give_up_receives(&mut self) {
        self.signals.receives.clear();
        self.drop_unblocked();
    }

    fn drop_unblocked(&mut self) {
        let Signals { sent, receives, sends, added_waits } = &mut self.signals;
        loop {
            sends.retain(|send| receives.iter().any(|receive| send.after.covers(receive.stamp)));
            let count = receives.len();
            receives.retain(|it| {
                let lacks_a_send = sent.get(&it.signal).is_none_or(|&sent| sent < it.sends.end);
                !self.order.is_finished(it.stamp)
                    && (lacks_a_send || sends.iter().any(|send| it.needs(send)))
            });
            if receives.len() == count {
                break;
            }
        }
        let is_over =
            |wait: &mut AddedWait| !receives.iter().any(|it| wait.receives.contains(&it.stamp));
        self.violations.extend(added_waits.extract_if(.., is_over).map(|wait| wait.violation));
    }
}
