//! The typed interface on a GPU, under each back end.
//!
//! A test that needs a GPU is ignored unless asked for, and then fails if there is none:
//! `cargo test -p vramsim-gpu --test buffers -- --ignored`.
#![cfg(test)]
#![allow(unsafe_code, reason = "launches are unsafe")]

/// Makes a test of each function for each back end, so that one run shows every failure.
macro_rules! on_each_back_end {
    ($($test:ident),* $(,)?) => {
        on_each_back_end!(@native, "", $($test),*);
        on_each_back_end!(@expandable, "expandable_segments:True", $($test),*);
        on_each_back_end!(@compact, "backend:compact", $($test),*);
        on_each_back_end!(@driver_pool, "backend:cudaMallocAsync", $($test),*);
    };
    (@$name:ident, $conf:literal, $($test:ident),*) => {
        mod $name {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() -> vramsim_gpu::Result<()> {
                crate::rig::with_gpu($conf, super::$test)
            })*
        }
    };
}

mod basics;
mod driver;
mod graphs;
mod history;
mod peers;
mod rig;
mod streams;
