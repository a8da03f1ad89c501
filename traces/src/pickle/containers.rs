//! Lists and dicts while the pickle is still filling them.
//!
//! A pickle creates a container empty and adds to it in batches, and no opcode says that it is
//! complete. So it stays a *draft* until it is put into another, referred to, or followed by a
//! sibling, and is then *sealed* into a value. Only a container that holds itself is added to after
//! that, and such a pickle is refused.

use super::Machine;
use super::known_stacks::{leading_references, reference};
use crate::tree::Value;
use crate::{FileKind, Result, limits};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Shape {
    #[default]
    List,
    Dict,
}

#[derive(Default)]
pub(super) struct Draft {
    shape: Shape,
    items: Vec<Value>,
    /// A list's items, if they are exactly this stack. `items` is then empty.
    stack: Option<Value>,
    /// The memo entry that is to get the sealed value.
    memo_index: Option<usize>,
    sealed: Option<Value>,
}

impl Machine<'_, '_> {
    #[inline]
    pub(super) fn open(&mut self, shape: Shape) -> Result<Value> {
        // A new container is never a dict's key, so a dict right below it is its sibling.
        if self.marks.last().is_some_and(|&mark| mark < self.stack.len())
            && let Some(&Value::Draft(below)) = self.stack.last()
            && self.drafts[below as usize].shape == Shape::Dict
        {
            self.close_from(self.stack.len() - 1)?;
        }
        self.new_draft(shape)
    }

    #[inline]
    fn new_draft(&mut self, shape: Shape) -> Result<Value> {
        let index = self.spare_drafts.pop().unwrap_or(self.drafts.len());
        if index == self.drafts.len() {
            limits::OPEN_CONTAINERS.check(index + 1)?;
            self.drafts.push(Draft::default());
        }
        self.drafts[index].shape = shape;
        Ok(Value::Draft(index as u64))
    }

    /// What memo entry `index` should hold for a draft, which can keep track of only one entry.
    #[inline]
    pub(super) fn memoize_draft(&mut self, draft: usize, index: usize) -> Result<Value> {
        let state = &mut self.drafts[draft];
        if state.memo_index.is_some() || state.sealed.is_some() {
            return self.seal(draft);
        }
        state.memo_index = Some(index);
        Ok(Value::Draft(draft as u64))
    }

    /// The finished form of a value that stays where it is on the stack.
    pub(super) fn resolve(&mut self, value: Value) -> Result<Value> {
        match value {
            Value::Draft(draft) => self.seal(draft as usize),
            _ => Ok(value),
        }
    }

    #[inline]
    fn seal(&mut self, index: usize) -> Result<Value> {
        let draft = &mut self.drafts[index];
        if let Some(sealed) = draft.sealed {
            return Ok(sealed);
        }
        let sealed = match (draft.stack.take(), draft.shape) {
            (Some(stack), _) => stack,
            (None, Shape::List) => self.builder.seal_list(&mut draft.items)?,
            (None, Shape::Dict) => self.builder.seal_dict(&mut draft.items)?,
        };
        draft.sealed = Some(sealed);
        if let Some(memo_index) = draft.memo_index.take() {
            self.memo.settle(memo_index, Value::Draft(index as u64), sealed);
        }
        Ok(sealed)
    }

    /// Replaces the drafts on the stack, from `start` up, with finished values.
    #[inline]
    pub(super) fn close_from(&mut self, start: usize) -> Result<()> {
        for position in start..self.stack.len() {
            if let Value::Draft(draft) = self.stack[position] {
                let draft = draft as usize;
                self.stack[position] = self.seal(draft)?;
                self.drafts[draft].sealed = None;
                self.spare_drafts.push(draft);
            }
        }
        Ok(())
    }

    /// Finishes the values from `start` up, and finds the draft below that they go into.
    #[inline]
    fn target(&mut self, start: usize, shape: Shape) -> Result<usize> {
        self.close_from(start)?;
        let floor = self.marks.last().copied().unwrap_or(0);
        match self.stack.get(floor..start).and_then(<[Value]>::last) {
            Some(&Value::Draft(draft)) if self.drafts[draft as usize].shape == shape => {
                match self.drafts[draft as usize].sealed {
                    None => Ok(draft as usize),
                    Some(_) => {
                        Err(FileKind::OtherPickle("data that contains itself".into()).into())
                    }
                }
            }
            _ => Err(self.damaged("items with no list or dict to go into")),
        }
    }

    #[inline]
    pub(super) fn set_items(&mut self, start: usize) -> Result<()> {
        let draft = self.target(start, Shape::Dict)?;
        if !(self.stack.len() - start).is_multiple_of(2) {
            return Err(self.damaged("a key with no value"));
        }
        self.builder.insert(&mut self.drafts[draft].items, &self.stack[start..])?;
        self.stack.truncate(start);
        Ok(())
    }

    pub(super) fn append_items(&mut self, start: usize) -> Result<()> {
        let draft = self.target(start, Shape::List)?;
        let Draft { items, stack, .. } = &mut self.drafts[draft];
        if let Some(stack) = stack.take() {
            self.builder.append_stack(items, stack)?;
        }
        self.stack.drain(start..).try_for_each(|item| self.builder.append(items, item))
    }

    /// Replaces the values from `start` up with a container of them.
    pub(super) fn collect(&mut self, start: usize, shape: Shape) -> Result<()> {
        let draft = self.new_draft(shape)?;
        self.stack.insert(start, draft);
        match shape {
            Shape::List => self.append_items(start + 1),
            Shape::Dict => self.set_items(start + 1),
        }
    }

    /// After a `MARK`: if references to frames and nothing else fill an empty list, takes them
    /// and their `APPENDS` in one go.
    #[inline]
    pub(super) fn take_known_stack(&mut self) -> Result<bool> {
        let Some(&Value::Draft(index)) = self.stack.last() else { return Ok(false) };
        let draft = &self.drafts[index as usize];
        let is_empty_list = draft.shape == Shape::List
            && draft.items.is_empty()
            && draft.stack.is_none()
            && draft.sealed.is_none();
        if !is_empty_list || self.marks.last() == Some(&self.stack.len()) {
            return Ok(false);
        }
        let found = match self.known_stacks.guess(self.input.ahead()) {
            None => self.learn_stack()?,
            guessed => guessed,
        };
        let Some((stack, length)) = found else { return Ok(false) };
        self.drafts[index as usize].stack = Some(stack);
        self.input.skip(length + 1);
        Ok(true)
    }

    fn learn_stack(&mut self) -> Result<Option<(Value, usize)>> {
        let Some(references) = leading_references(self.input.ahead()) else { return Ok(None) };
        if let Some(stack) = self.known_stacks.get(references) {
            return Ok(Some((stack, references.len())));
        }
        let mut frames = Vec::new();
        let mut rest = references;
        while let Some((index, after)) = reference(rest) {
            let Some(frame @ Value::Frame(_)) = self.memo.get(index) else { return Ok(None) };
            frames.push(frame);
            rest = after;
        }
        let stack = self.builder.stack(&frames)?;
        self.known_stacks.add(references, stack);
        Ok(Some((stack, references.len())))
    }
}
