//! `vramsim._native`: the Rust half of the pip package. `vramsim/_native.pyi` has its types.

mod allocator;
mod answers;
mod commands;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    answers::register(module)?;
    commands::register(module)?;
    allocator::register(module)
}
