//! A user's functions under `check`, and on a GPU.
#![cfg(test)]

mod buffers;
mod example;
mod kernel;
mod page;
mod races;
mod seeds;
