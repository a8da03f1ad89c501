//! What `vramsim.install()` needs of the allocator. Linking the plug-in also exports its C calls.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use vramsim_core::TorchVersion;
use vramsim_plugin::Conf;

/// Returns the settings with their back end spelled out.
#[pyfunction]
fn check_allocator_conf(conf: &str) -> PyResult<String> {
    let conf = Conf::parse(conf, TorchVersion::DEFAULT);
    conf.map(|conf| conf.text().to_owned())
        .map_err(|error| PyValueError::new_err(error.to_string()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(check_allocator_conf, module)?)
}
