//! Tables that store each distinct value once, and number them from 0 as they first appear.

use std::hash::Hash;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

pub(crate) type Set<T> = IndexSet<T, FxBuildHasher>;

/// A table of slices.
#[derive(Clone, Debug)]
pub(crate) struct Interner<T> {
    slices: Set<Box<[T]>>,
    /// The length of all slices together.
    pub total_items: usize,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { slices: Set::default(), total_items: 0 }
    }
}

impl<T: Copy + Eq + Hash> Interner<T> {
    pub fn intern(&mut self, wanted: &[T]) -> u32 {
        self.slices.get_index_of(wanted).unwrap_or_else(|| {
            self.total_items += wanted.len();
            self.slices.insert_full(wanted.into()).0
        }) as u32
    }

    /// The slice numbered `id`, or an empty one if there is none.
    pub fn get(&self, id: u32) -> &[T] {
        self.slices.get_index(id as usize).map_or(&[], |slice| slice)
    }

    pub fn len(&self) -> usize {
        self.slices.len()
    }
}

/// A table of strings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Texts {
    texts: Set<Arc<str>>,
    /// About how much memory they take.
    pub size_bytes: usize,
}

impl Texts {
    /// What each string costs beyond its own bytes.
    const OVERHEAD_BYTES: usize = 48;

    pub fn intern(&mut self, text: &str) -> u32 {
        self.texts.get_index_of(text).unwrap_or_else(|| {
            self.size_bytes += text.len() + Self::OVERHEAD_BYTES;
            self.texts.insert_full(text.into()).0
        }) as u32
    }

    pub fn get(&self, id: u32) -> &str {
        self.texts.get_index(id as usize).map_or("", |text| text)
    }

    /// The string without a copy, however often a file refers to it.
    pub fn share(&self, id: u32) -> Arc<str> {
        self.texts.get_index(id as usize).cloned().unwrap_or_default()
    }
}
