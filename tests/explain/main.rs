//! `vramsim explain` and `vramsim report`, as a user runs them.
#![allow(clippy::unwrap_used, reason = "test support")]

mod compact;
mod messages;
mod noted;
mod recordings;
mod report;
mod support;
