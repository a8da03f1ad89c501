//! Replay against real recordings, as they are and after being cut, altered or stripped.
#![cfg(test)]

mod altered;
mod compact;
mod corpus;
mod inference;
mod mid_run;
mod recorder;
mod support;
