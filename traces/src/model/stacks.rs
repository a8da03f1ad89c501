//! Call stacks, each stored once.

use vramsim_core::Tag;

use crate::interner::{Interner, Set, Texts};

/// One call in a stack, in Python or C++.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame<'a> {
    /// The source file, or `??` for C++ without symbols.
    pub filename: &'a str,
    /// The line, or 0 if it is unknown.
    pub line: u64,
    /// The function.
    pub name: &'a str,
}

impl<'a> Frame<'a> {
    /// A call at `filename:line` in the function `name`.
    pub const fn new(filename: &'a str, line: u64, name: &'a str) -> Self {
        Self { filename, line, name }
    }
}

/// A frame whose strings are ids in [`Stacks::texts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StoredFrame {
    pub filename: u32,
    pub name: u32,
    pub line: u64,
}

/// The distinct stacks of a snapshot, tagged from 1. Equal stacks have equal tags, and the empty
/// stack is [`Tag::NONE`].
#[derive(Clone, Debug, Default)]
pub struct Stacks {
    pub(crate) texts: Texts,
    pub(crate) frames: Set<StoredFrame>,
    pub(crate) stacks: Interner<u32>,
}

impl Stacks {
    /// A stack's frames, innermost first. A tag that is not in the table has none.
    pub fn frames(
        &self,
        tag: Tag,
    ) -> impl DoubleEndedIterator<Item = Frame<'_>> + ExactSizeIterator + Clone {
        self.frame_ids(tag).iter().map(|&id| self.frame(id))
    }

    /// The tag of this stack, given innermost first, which is added if it is new.
    pub fn intern<'a>(&mut self, frames: impl IntoIterator<Item = Frame<'a>>) -> Tag {
        let mut ids = Vec::new();
        for Frame { filename, line, name } in frames {
            let (filename, name) = (self.texts.intern(filename), self.texts.intern(name));
            ids.push(self.frames.insert_full(StoredFrame { filename, name, line }).0 as u32);
        }
        self.intern_frame_ids(&ids)
    }

    /// Every tag in the table, in order, without [`Tag::NONE`].
    pub fn tags(&self) -> impl ExactSizeIterator<Item = Tag> + use<> {
        (1..self.stacks.len() as u32 + 1).map(Tag)
    }

    pub(crate) fn intern_frame_ids(&mut self, ids: &[u32]) -> Tag {
        if ids.is_empty() { Tag::NONE } else { Tag(self.stacks.intern(ids) + 1) }
    }

    pub(crate) fn frame_ids(&self, tag: Tag) -> &[u32] {
        tag.0.checked_sub(1).map_or(&[], |index| self.stacks.get(index))
    }

    pub(crate) fn frame(&self, id: u32) -> Frame<'_> {
        self.frames.get_index(id as usize).map_or(Frame::new("", 0, ""), |frame| {
            Frame::new(self.texts.get(frame.filename), frame.line, self.texts.get(frame.name))
        })
    }
}
