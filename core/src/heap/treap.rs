//! A treap of free blocks, by size and then by address, linked through the blocks themselves.

use super::blocks::{BlockId, Blocks, TreeLinks};

const LEFT: usize = 0;
const RIGHT: usize = 1;

/// A block's size must not change while it is in the tree.
#[derive(Clone, Copy, Debug, Default)]
pub struct Treap {
    root: Option<BlockId>,
}

/// A parent's priority is at least its children's. Hashing the id keeps runs reproducible.
#[inline]
fn priority(id: BlockId) -> u32 {
    let mixed = id.get().wrapping_mul(0x9e37_79b9);
    (mixed ^ (mixed >> 15)).wrapping_mul(0x85eb_ca6b)
}

#[inline]
fn order(blocks: &Blocks, id: BlockId) -> (u64, u32, u64) {
    let block = &blocks[id];
    (block.size_bytes, block.tie_rank, block.address)
}

#[inline]
fn leftmost(blocks: &Blocks, mut id: BlockId) -> BlockId {
    while let Some(left) = blocks[id].tree.children[LEFT] {
        id = left;
    }
    id
}

#[inline]
fn side_of(blocks: &Blocks, parent: BlockId, child: BlockId) -> usize {
    usize::from(blocks[parent].tree.children[RIGHT] == Some(child))
}

/// The block that follows this one in its tree.
pub fn next(blocks: &Blocks, id: BlockId) -> Option<BlockId> {
    if let Some(right) = blocks[id].tree.children[RIGHT] {
        return Some(leftmost(blocks, right));
    }
    let mut child = id;
    while let Some(parent) = blocks[child].tree.parent {
        if side_of(blocks, parent, child) == LEFT {
            return Some(parent);
        }
        child = parent;
    }
    None
}

impl Treap {
    /// Returns how many blocks the search for its place passed, which is 0 in an empty tree.
    #[inline(always)]
    pub fn insert(&mut self, blocks: &mut Blocks, id: BlockId) -> usize {
        blocks[id].tree = TreeLinks::default();
        if let Some(root) = self.root {
            return self.insert_under(blocks, id, root);
        }
        self.root = Some(id);
        0
    }

    #[inline(never)]
    fn insert_under(&mut self, blocks: &mut Blocks, id: BlockId, mut parent: BlockId) -> usize {
        let (key, mut depth) = (order(blocks, id), 1);
        loop {
            let side = usize::from(order(blocks, parent) < key);
            match blocks[parent].tree.children[side] {
                Some(child) => (parent, depth) = (child, depth + 1),
                None => break blocks[parent].tree.children[side] = Some(id),
            }
        }
        blocks[id].tree.parent = Some(parent);
        while let Some(parent) = blocks[id].tree.parent.filter(|&up| priority(up) < priority(id)) {
            self.rotate_up(blocks, id, parent);
        }
        depth
    }

    /// Says whether that was the last block.
    #[inline(always)]
    pub fn remove(&mut self, blocks: &mut Blocks, id: BlockId) -> bool {
        let TreeLinks { parent, children: [left, right] } = blocks[id].tree;
        let links = [parent, left, right].map(|link| link.map_or(0, BlockId::get));
        let is_last = links[0] | links[1] | links[2] == 0;
        if is_last {
            self.root = None;
        } else {
            self.remove_linked(blocks, id);
        }
        is_last
    }

    #[inline(never)]
    fn remove_linked(&mut self, blocks: &mut Blocks, id: BlockId) {
        while let [Some(left), Some(right)] = blocks[id].tree.children {
            let child = std::cmp::max_by_key(left, right, |&child| priority(child));
            self.rotate_up(blocks, child, id);
        }
        let [left, right] = blocks[id].tree.children;
        self.replace(blocks, id, left.or(right));
    }

    #[inline(always)]
    pub fn first(self, blocks: &Blocks) -> Option<BlockId> {
        self.root.map(|root| leftmost(blocks, root))
    }

    /// The first block of at least this size.
    #[inline(never)]
    pub fn first_fit(self, blocks: &Blocks, size_bytes: u64) -> Option<BlockId> {
        let (mut cursor, mut best) = (self.root, None);
        while let Some(id) = cursor {
            let fits = blocks[id].size_bytes >= size_bytes;
            best = if fits { cursor } else { best };
            cursor = blocks[id].tree.children[usize::from(!fits)];
        }
        best
    }

    /// Puts `new` in `old`'s place.
    #[inline]
    fn replace(&mut self, blocks: &mut Blocks, old: BlockId, new: Option<BlockId>) {
        let parent = blocks[old].tree.parent;
        if let Some(new) = new {
            blocks[new].tree.parent = parent;
        }
        match parent {
            Some(parent) => {
                let side = side_of(blocks, parent, old);
                blocks[parent].tree.children[side] = new;
            }
            None => self.root = new,
        }
    }

    fn rotate_up(&mut self, blocks: &mut Blocks, child: BlockId, parent: BlockId) {
        let side = side_of(blocks, parent, child);
        self.replace(blocks, parent, Some(child));
        let inner = blocks[child].tree.children[1 - side].replace(parent);
        blocks[parent].tree.children[side] = inner;
        blocks[parent].tree.parent = Some(child);
        if let Some(inner) = inner {
            blocks[inner].tree.parent = Some(parent);
        }
    }
}
