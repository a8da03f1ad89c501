//! Pickles a snapshot's values. Each string, frame and stack is written once.

use std::io::{self, Write};
use std::ops::{Deref, DerefMut};

use rustc_hash::FxHashMap;
use vramsim_core::{PoolId, Tag};

use super::PickleWriter;
use crate::{Frame, Stacks};

/// Something that is written once and then referred to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Shared<'a> {
    Text(&'a str),
    Frame(u32),
    Stack(Tag),
}

pub(super) struct Pickler<'a, W> {
    writer: PickleWriter<W>,
    stacks: &'a Stacks,
    memo: FxHashMap<Shared<'a>, u32>,
}

impl<W> Deref for Pickler<'_, W> {
    type Target = PickleWriter<W>;

    fn deref(&self) -> &Self::Target {
        &self.writer
    }
}

impl<W> DerefMut for Pickler<'_, W> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.writer
    }
}

impl<'a, W: Write> Pickler<'a, W> {
    pub fn begin(output: W, stacks: &'a Stacks) -> io::Result<Self> {
        Ok(Self { writer: PickleWriter::begin(output)?, stacks, memo: FxHashMap::default() })
    }

    /// Writes a dict whose keys and values `fill` writes.
    pub fn dict(&mut self, fill: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        self.begin_dict()?;
        fill(self)?;
        self.end_dict()
    }

    /// Writes a dict's key, so that its value can follow.
    pub fn key(&mut self, key: &'a str) -> io::Result<&mut Self> {
        self.text(key)?;
        Ok(self)
    }

    pub fn list<T>(
        &mut self,
        items: &'a [T],
        mut write: impl FnMut(&mut Self, &'a T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.empty_list()?;
        for batch in items.chunks(PickleWriter::<W>::BATCH_ITEMS) {
            self.mark()?;
            batch.iter().try_for_each(|item| write(self, item))?;
            self.append_to_list()?;
        }
        Ok(())
    }

    pub fn pool(&mut self, pool: PoolId) -> io::Result<()> {
        self.integer(pool.0)?;
        self.integer(pool.1)?;
        self.make_pair()
    }

    pub fn text(&mut self, text: &'a str) -> io::Result<()> {
        self.shared(Shared::Text(text), |pickler| pickler.string(text))
    }

    pub fn stack(&mut self, tag: Tag) -> io::Result<()> {
        let stacks = self.stacks;
        self.shared(Shared::Stack(tag), |pickler| {
            pickler.list(stacks.frame_ids(tag), |pickler, &id| {
                pickler.shared(Shared::Frame(id), |pickler| pickler.frame(stacks.frame(id)))
            })
        })
    }

    fn frame(&mut self, frame: Frame<'a>) -> io::Result<()> {
        self.dict(|pickler| {
            pickler.key("filename")?.text(frame.filename)?;
            pickler.key("line")?.integer(frame.line)?;
            pickler.key("name")?.text(frame.name)
        })
    }

    fn shared(
        &mut self,
        what: Shared<'a>,
        write: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some(&index) = self.memo.get(&what) {
            return self.recall(index);
        }
        write(self)?;
        self.memo.insert(what, self.writer.memoize()?);
        Ok(())
    }
}
