use vramsim_portable::{Device, Failure, Result, check};

fn copy_on_the_side(gpu: &impl Device) -> Result<Vec<u32>> {
    let (main, side) = (gpu.new_stream()?, gpu.new_stream()?);
    let input = main.clone_htod(&[1, 2, 3])?;
    side.wait_stream(&main)?;
    let output = side.clone_dtod(&input)?;
    input.record_stream(&side)?;
    drop(input);
    let _next = main.alloc_zeros::<u32>(3)?;
    side.clone_dtoh(&output)
}

#[test]
fn the_copy_has_no_race() -> Result<(), Failure> {
    check(copy_on_the_side)
}
