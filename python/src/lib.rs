//! `vramsim._native`: the Rust half of the pip package. `vramsim/_native.pyi` has its types.

mod answers;
mod commands;

#[pyo3::pymodule]
mod _native {
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;
    use vramsim_core::TorchVersion;
    // Linking the plug-in also exports its C calls, which the shim needs.
    use vramsim_plugin::Conf;

    #[pymodule_export]
    use crate::answers::ask;
    #[pymodule_export]
    use crate::commands::{main, refuse};

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    /// Returns the allocator's settings with their back end spelled out.
    #[pyfunction]
    fn check_allocator_conf(conf: &str) -> PyResult<String> {
        let conf = Conf::parse(conf, TorchVersion::DEFAULT);
        Ok(conf.map_err(|error| PyValueError::new_err(error.to_string()))?.text().to_owned())
    }
}
