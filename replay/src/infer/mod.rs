//! Works out what a snapshot leaves unsaid, assuming as little as explains it.
//!
//! ```text
//! segments, blocks ─▶ start ─▶ walk(guess) ─▶ pressure ─▶ program
//!                        ▲          │ at each ambiguous span: which calls, which limits?
//!                        └──────────┘ amend the guess where the walk fails
//! ```
//!
//! A *span* is the events of one call. A *guess* gives each segment a pool, and each block from
//! before the history a length. A *walk* runs the allocator over the spans under one guess.
//!
//! Nothing here models the allocator. Wherever its choices matter, the allocator itself is run.

mod ambiguous;
mod amend;
mod budget;
mod builder;
mod evidence;
mod execution;
mod groups;
mod guess;
mod inference;
mod pressure;
mod repair;
mod search;
mod simplify;
mod spans;
mod start;
mod walk;

pub(crate) use inference::Inference;
pub(crate) use repair::infer;
