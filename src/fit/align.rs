//! Pairs the requests of two recordings of one program, which differ by a few temporaries.
//!
//! It is a Needleman-Wunsch alignment, computed in a band around the best path so far. Either
//! recording may end early.

use super::requests::Request;
use super::size_model::{Point, SizeModel, Support};

/// The band is as wide as this many cells allow.
const CELL_BUDGET: usize = 16_000_000;
const GAP: i32 = -2;
const UNREACHED: i32 = i32::MIN / 2;

/// One recording's requests, and its batch.
#[derive(Clone, Copy)]
pub(super) struct Side<'a> {
    pub batch: u64,
    pub requests: &'a [Request],
}

#[derive(Clone, Copy)]
enum Move {
    Pair,
    SkipOwn,
    SkipOther,
}

pub(super) struct Alignment {
    /// For each of our requests, the other recording's.
    pub partners: Vec<Option<usize>>,
    /// How many of our requests come before the other recording ends.
    pub covered: usize,
    /// The share of requests, where both recordings run, with a partner in the same surroundings.
    pub alike: f64,
    /// The share whose sizes are the same, or in proportion to the batch or its square.
    pub exact: f64,
}

fn support(batches: [u64; 2], own: &Request, other: &Request) -> Support {
    let (a, b) = (Point::new(batches[0], own.size_bytes), Point::new(batches[1], other.size_bytes));
    if a.batch < b.batch { SizeModel::through_two(a, b).1 } else { SizeModel::through_two(b, a).1 }
}

fn is_elsewhere(own: &Request, other: &Request) -> bool {
    own.site != other.site && own.site != 0 && other.site != 0
}

fn score(batches: [u64; 2], own: &Request, other: &Request) -> i32 {
    let by_size = match support(batches, own, other) {
        Support::Exact => 4,
        Support::Plausible => 0,
        Support::Erratic => -1,
    };
    by_size + 2 * i32::from(own.frees_before == other.frees_before)
        - 4 * i32::from(is_elsewhere(own, other))
}

/// The best move into each cell. A cell stands for a number of requests taken from each side.
struct Table {
    width: usize,
    /// The first column of each row.
    starts: Vec<usize>,
    moves: Vec<Move>,
    /// The best cell in which one side has ended.
    end: (usize, usize),
}

impl Table {
    fn fill(own: Side<'_>, other: Side<'_>) -> Self {
        let (rows, columns) = (own.requests.len(), other.requests.len());
        let width = (CELL_BUDGET / rows.max(1)).clamp(64, 4096).min(columns + 1);
        let (mut starts, mut moves) = (vec![0], vec![Move::SkipOther; width]);
        let mut above: Vec<_> = (0..width as i32).map(|column| column * GAP).collect();
        let (mut scores, mut lead, mut end) = (above.clone(), 0usize, (UNREACHED, 0, 0));
        for (row, request) in (1..).zip(own.requests) {
            let above_start = starts[row - 1];
            let start =
                (lead + 1).saturating_sub(width / 2).clamp(above_start, columns + 1 - width);
            let at =
                |column: usize| *above.get(column.wrapping_sub(above_start)).unwrap_or(&UNREACHED);
            let (mut left, mut most) = (UNREACHED, UNREACHED);
            for (column, cell) in (start..).zip(&mut scores) {
                let paired = column.checked_sub(1).map_or(UNREACHED, |last| {
                    at(last) + score([own.batch, other.batch], request, &other.requests[last])
                });
                let mut best = (paired, Move::Pair);
                for rival in [(at(column) + GAP, Move::SkipOwn), (left + GAP, Move::SkipOther)] {
                    best = if rival.0 > best.0 { rival } else { best };
                }
                (*cell, left) = (best.0, best.0);
                moves.push(best.1);
                (most, lead) = if left > most { (left, column) } else { (most, lead) };
                if (row == rows || column == columns) && left > end.0 {
                    end = (left, row, column);
                }
            }
            starts.push(start);
            std::mem::swap(&mut above, &mut scores);
        }
        Self { width, starts, moves, end: (end.1, end.2) }
    }
}

pub(super) fn align(own: Side<'_>, other: Side<'_>) -> Alignment {
    let table = Table::fill(own, other);
    let mut partners = vec![None; own.requests.len()];
    let ((mut row, mut column), mut alike, mut exact) = (table.end, 0u32, 0u32);
    while row > 0 && column > 0 {
        let offset = column.saturating_sub(table.starts[row]).min(table.width - 1);
        match table.moves[row * table.width + offset] {
            Move::SkipOwn => row -= 1,
            Move::SkipOther => column -= 1,
            Move::Pair => {
                (row, column) = (row - 1, column - 1);
                let (a, b) = (&own.requests[row], &other.requests[column]);
                partners[row] = Some(column);
                alike += u32::from(a.frees_before == b.frees_before && !is_elsewhere(a, b));
                exact += u32::from(support([own.batch, other.batch], a, b) == Support::Exact);
            }
        }
    }
    let share = |count| f64::from(count) / table.end.0.max(table.end.1).max(1) as f64;
    Alignment { partners, covered: table.end.0, alike: share(alike), exact: share(exact) }
}
