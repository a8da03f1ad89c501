//! The allocated blocks by address: a hash table that is chained through the blocks themselves.
//!
//! An allocated block has no use for its links in the free index. Reusing one makes an insertion
//! two stores. With a general hash table, a call that hits the cache takes a tenth longer.

use super::blocks::{BlockId, Blocks};

/// With this many, most chains have one block.
const BUCKETS_PER_BLOCK: usize = 8;

#[derive(Clone, Debug)]
pub struct AllocatedBlocks {
    /// A power of two of them.
    buckets: Vec<Option<BlockId>>,
    /// A hash, shifted right by this, is a bucket's index.
    shift: u32,
    /// How many more blocks fit before the table grows.
    room: usize,
}

impl AllocatedBlocks {
    pub fn new() -> Self {
        Self::with_buckets(16 * BUCKETS_PER_BLOCK)
    }

    fn with_buckets(count: usize) -> Self {
        let (shift, room) = (u64::BITS - count.ilog2(), count / BUCKETS_PER_BLOCK);
        Self { buckets: vec![None; count], shift, room }
    }

    #[inline]
    fn bucket_of(&self, address: u64) -> usize {
        // One multiplication alone would cluster addresses that are a fixed stride apart.
        let mixed = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93) >> self.shift) as usize
    }

    #[inline]
    pub fn insert(&mut self, blocks: &mut Blocks, id: BlockId) {
        if self.room == 0 {
            self.grow(blocks);
        }
        self.room -= 1;
        let block = &mut blocks[id];
        let bucket = self.bucket_of(block.address);
        block.tree.parent = self.buckets[bucket].replace(id);
    }

    #[inline]
    pub fn find(&self, blocks: &Blocks, address: u64) -> Option<BlockId> {
        let first = self.buckets[self.bucket_of(address)];
        let mut chain = std::iter::successors(first, |&id| blocks[id].tree.parent);
        chain.find(|&id| blocks[id].address == address)
    }

    #[inline]
    pub fn remove(&mut self, blocks: &mut Blocks, id: BlockId) {
        let (bucket, next) = (self.bucket_of(blocks[id].address), blocks[id].tree.parent);
        let mut link = &mut self.buckets[bucket];
        while let Some(other) = link.filter(|&other| other != id) {
            link = &mut blocks[other].tree.parent;
        }
        *link = next;
        self.room += 1;
    }

    #[cold]
    fn grow(&mut self, blocks: &mut Blocks) {
        let old = std::mem::replace(self, Self::with_buckets(2 * self.buckets.len()));
        for mut cursor in old.buckets {
            while let Some(id) = cursor {
                cursor = blocks[id].tree.parent;
                self.insert(blocks, id);
            }
        }
    }
}
