//! Which streams a use of a buffer must wait for.
//!
//! No event is recorded at each use. Instead, a stream that takes a buffer over waits for all that
//! the earlier users have queued by then. That is enough because a write borrows the buffer
//! exclusively, so every conflicting use is queued either before the borrow or after it.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Debug)]
pub(super) struct Order<S> {
    writer: Option<S>,
    /// The other streams that have waited for the write, and may have read since.
    readers: Vec<S>,
}

impl<S: Clone + PartialEq> Order<S> {
    pub fn written_by(writer: Option<S>) -> Self {
        Self { writer, readers: Vec::new() }
    }

    /// The streams that `user` must wait for. `None` stands for a stream that is not known.
    pub fn blockers(&self, user: Option<&S>, access: Access) -> impl Iterator<Item = &S> {
        let (writer, readers) = match access {
            Access::Write => (self.writer.as_ref(), self.readers.as_slice()),
            Access::Read if user.is_some_and(|user| self.readers.contains(user)) => (None, &[][..]),
            Access::Read => (self.writer.as_ref(), &[][..]),
        };
        writer.into_iter().chain(readers).filter(move |&other| Some(other) != user)
    }

    /// Notes a use by a stream that has waited for its blockers.
    pub fn note(&mut self, user: &S, access: Access) {
        if access == Access::Write {
            self.writer = Some(user.clone());
            self.readers.clear();
        } else if self.writer.as_ref() != Some(user) && !self.readers.contains(user) {
            self.readers.push(user.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    const STREAMS: usize = 3;
    const USES: u32 = 6;

    /// Stream 0 starts as the writer, since the memory's last owner may still have work there.
    #[test]
    fn every_conflict_is_ordered_in_all_short_programs() {
        let choices = 2 * STREAMS;
        for program in 0..choices.pow(USES) {
            let mut order = Order::written_by(Some(0));
            let mut accesses = vec![Write];
            // For each stream, a bit for each use that its next work would follow.
            let mut follows: [u32; STREAMS] = [1, 0, 0];
            for choice in (0..USES).map(|step| program / choices.pow(step) % choices) {
                let (user, access) = (choice / 2, [Read, Write][choice % 2]);
                for &other in order.blockers(Some(&user), access) {
                    follows[user] |= follows[other];
                }
                order.note(&user, access);
                for (index, &earlier) in accesses.iter().enumerate() {
                    let is_ordered = follows[user] & (1 << index) != 0;
                    assert!(is_ordered || earlier.max(access) == Read, "program {program}");
                }
                follows[user] |= 1 << accesses.len();
                accesses.push(access);
            }
        }
    }

    #[test]
    fn a_reader_waits_once_and_never_for_another_reader() {
        let mut order = Order::written_by(Some(0));
        order.note(&1, Read);
        assert_eq!(order.blockers(Some(&0), Read).count(), 0);
        assert_eq!(order.blockers(Some(&1), Read).count(), 0);
        assert!(order.blockers(Some(&2), Read).eq(&[0]));
    }

    #[test]
    fn a_stream_that_cannot_be_remembered_always_waits() {
        let mut order = Order::written_by(Some(0));
        order.note(&1, Read);
        assert!(order.blockers(None, Read).eq(&[0]));
        assert!(order.blockers(None, Write).eq(&[0, 1]));
    }
}
