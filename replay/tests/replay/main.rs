//! Replay against real recordings, as they are and after being cut, altered or stripped.

mod altered;
mod compact;
mod corpus;
mod cut;
mod inference;
mod support;
