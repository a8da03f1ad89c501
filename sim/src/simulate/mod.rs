//! Looking for the allocator's bugs, and cutting each down to a short scenario.
//!
//! ```
//! use vramsim_sim::simulate::{Plan, simulate};
//! use vramsim_sim::subject::shipped;
//!
//! let summary = simulate(&Plan::new(1, 10), &shipped, &|_| true);
//! assert_eq!((summary.runs, summary.bugs.len()), (10, 0));
//! ```

mod enumerate;
mod generate;
mod seeds;
mod shrink;
mod sweep;

pub use enumerate::MOST_STEPS;
pub use generate::run_seed;
pub use seeds::{Bug, ParseShardError, Plan, Shard, Summary, simulate};
pub use shrink::{Finding, shrink, shrink_while};
pub use sweep::{Sweep, fail_each_call};
