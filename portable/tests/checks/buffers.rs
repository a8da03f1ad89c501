//! One function gives the same values on both devices.

use vramsim_portable::{Cuda, Device, Error, Result, check};

fn copies(gpu: &impl Device) -> Result {
    let (main, side) = (gpu.new_stream()?, gpu.new_stream()?);
    let mut sums = main.clone_htod(&[1.0f32, 2.0, 3.0, 4.0])?;
    main.memcpy_dtod(&main.alloc_zeros(2)?, &mut sums)?;
    main.memcpy_htod(&[9.0], &mut sums)?;
    side.wait_stream(&main)?;
    let copy = side.clone_dtod(&sums)?;
    sums.record_stream(&side)?;
    let too_long = main.memcpy_htod(&[0.0; 5], &mut sums);
    assert_eq!(too_long, Err(Error::OutOfRange { range: 0..5, len: 4 }));
    drop(sums);
    assert_eq!(main.clone_dtoh(&main.alloc_zeros::<u32>(4)?)?, [0; 4]);
    assert_eq!(side.clone_dtoh(&copy)?, [9.0, 0.0, 3.0, 4.0]);
    assert!(main.clone_dtoh(&main.clone_dtod(&main.clone_htod::<u8>(&[])?)?)?.is_empty());
    assert_eq!(copy.read().slice(1..3)?.slice(1..2)?.address(), copy.read().address() + 8);
    drop(copy);
    gpu.empty_cache()?;
    assert_eq!(gpu.stats()?.active_bytes.all.current, 0);
    gpu.set_limit(Some(1 << 20))?;
    assert!(main.alloc_zeros::<u8>(1 << 30).is_err());
    Ok(())
}

#[test]
fn on_the_simulator() {
    check(copies).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() -> Result {
    for conf in ["", "expandable_segments:True", "backend:compact", "backend:cudaMallocAsync"] {
        copies(&Cuda::new(0, conf)?)?;
    }
    Ok(())
}
