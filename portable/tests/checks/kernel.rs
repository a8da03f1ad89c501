//! A kernel that is launched through cudarc.
#![allow(unsafe_code, reason = "cudarc's launches are unsafe")]

use vramsim_portable::cudarc::driver::{LaunchConfig, PushKernelArg};
use vramsim_portable::cudarc::nvrtc::Ptx;
use vramsim_portable::{Check, Cuda, Device, Result};

const PTX: &str = include_str!("../../../gpu/examples/kernels.ptx");

fn accumulate(gpu: &impl Device) -> Result<Vec<u32>> {
    let stream = gpu.new_stream()?;
    let mut sums = stream.clone_htod(&[1u32, 2, 3])?;
    let terms = stream.clone_htod(&[10u32, 20, 30, 40])?;
    let uses = [sums.write(), terms.read().slice(1..4)?];
    stream.launch(&uses, |cuda| {
        let kernel = cuda.context().load_module(Ptx::from_src(PTX))?.load_function("accumulate")?;
        let [sums, terms] = uses.map(|it| it.address());
        let mut launch = cuda.launch_builder(&kernel);
        launch.arg(&sums).arg(&terms).arg(&3u32);
        // SAFETY: the arguments are the kernel's, and both ranges have three elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(3)) }.map(drop)
    })?;
    stream.clone_dtoh(&sums)
}

#[test]
fn the_simulator_does_not_run_it() {
    let keeps_values = |gpu: &_| accumulate(gpu).map(|sums| assert_eq!(sums, [1, 2, 3]));
    Check::default().seeds(4).run(keeps_values).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_does() {
    assert_eq!(accumulate(&Cuda::new(0, "").unwrap()).unwrap(), [21, 32, 43]);
}
