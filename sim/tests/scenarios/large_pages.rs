//! Random programs of many GiB. The seeds' programs are too small for `compact` to mix page sizes.

use oorandom::Rand32;
use vramsim_sim::run::{Verdict, run};

use crate::scenario;

/// Grows between frees until a request of 2 MiB gets a page of 16.
const START: &str = "devices 34G; generated; stream side
    repeat 25; alloc kept 256M; alloc brief 512; free brief; done
    alloc probe 2M; expect stat reserved_bytes = 6420M";

fn any_step(random: &mut Rand32) -> String {
    let (block, stream) =
        (random.rand_range(0..48), ["default", "side"][random.rand_range(0..2) as usize]);
    let size_kib = random.rand_range(512..1024) << random.rand_range(0..11);
    match random.rand_range(0..100) {
        0..60 => format!(
            "free b{block}; alloc b{block} {size_kib}K on {stream}; write b{block} on {stream}"
        ),
        60..75 => format!("read b{block} on {stream}"),
        75..90 => format!("free b{block}"),
        90..94 => format!("finish {stream}"),
        94..96 => format!("share b{block}"),
        96..99 => {
            format!("limit {}", ["none", "none", "33G", "11G"][random.rand_range(0..4) as usize])
        }
        _ => "empty-cache".to_owned(),
    }
}

#[test]
fn pages_of_two_sizes_break_no_rule() {
    for seed in 0..12 {
        let mut random = Rand32::new(seed);
        let header = ["", "undeclared-uses;"][seed as usize % 2];
        let steps = [(); 300].map(|()| any_step(&mut random)).join(";");
        let report = run(&scenario(&format!("{header}{START};{steps}")), "compact");
        assert_eq!(report.verdict, Verdict::Passed, "seed {seed}");
    }
}
