//! Who has each piece of memory, or had it last.

use std::collections::BTreeMap;

use smallvec::{SmallVec, smallvec};

use super::memory::Piece;
use super::order::Stamps;

#[derive(Clone)]
pub(super) enum Owner {
    /// The live block at this address.
    Block(u64),
    /// A freed block, whose work may touch the memory up to these points.
    Freed(Stamps),
}

/// Disjoint pieces, by place. Memory that is not listed has never been used, or is known idle.
#[derive(Default)]
pub(super) struct Owners(BTreeMap<u64, (Piece, Owner)>);

pub(super) type OwnedPieces = SmallVec<[(Piece, Owner); 2]>;

impl Owners {
    /// Lists a piece, which must have no owner.
    pub fn insert(&mut self, piece: Piece, owner: Owner) {
        self.0.insert(piece.place, (piece, owner));
    }

    /// Gives a piece a new owner, and returns the old ones.
    pub fn replace(&mut self, piece: Piece, owner: Owner) -> OwnedPieces {
        // Most often the piece is listed as it is, and the map need not change shape.
        if let Some(entry) =
            self.0.get_mut(&piece.place).filter(|it| it.0.places() == piece.places())
        {
            return smallvec![std::mem::replace(entry, (piece, owner))];
        }
        let owners = self.remove(piece);
        self.insert(piece, owner);
        owners
    }

    /// Takes out the owners of a piece's memory, cut to fit it.
    pub fn remove(&mut self, piece: Piece) -> OwnedPieces {
        let (mut owners, wanted) = (OwnedPieces::new(), piece.places());
        while let Some((_, &(held, _))) = self.0.range(..wanted.end).next_back()
            && held.shares_memory_with(piece)
            && let Some((_, owner)) = self.0.remove(&held.place)
        {
            let part = |start: u64, end: u64| Piece {
                address: held.address + (start - held.place),
                place: start,
                size_bytes: end - start,
            };
            let (start, end) = (held.place.max(wanted.start), held.places().end.min(wanted.end));
            for rest in [part(held.place, start), part(end, held.places().end)] {
                if rest.size_bytes > 0 {
                    self.insert(rest, owner.clone());
                }
            }
            owners.push((part(start, end), owner));
            if start == wanted.start {
                break;
            }
        }
        owners
    }
}
