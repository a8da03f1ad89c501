//! Cards by name.

use std::str::FromStr;

use serde::Serialize;

/// What a CUDA context takes with cuBLAS and cuDNN loaded. Without them it takes 520 MiB of an H100.
const ALLOWANCE_MIB: u64 = 768;

/// Each card's memory in MiB as CUDA reports it, which is less than advertised. Apart from the
/// H100's these are typical figures, rounded down: drivers and ECC move them by a percent or two.
const CARDS: [(&str, u64); 28] = [
    ("T4", 14_910),
    ("P100", 16_270),
    ("V100-16GB", 16_140),
    ("V100-32GB", 32_490),
    ("L4", 22_470),
    ("A10", 22_500),
    ("A10G", 22_500),
    ("A40", 45_400),
    ("L40", 45_400),
    ("L40S", 45_400),
    ("A100-40GB", 40_330),
    ("A100-80GB", 81_030),
    ("H100", 81_079),
    ("H200", 143_150),
    ("RTX-A5000", 24_100),
    ("RTX-A6000", 48_500),
    ("RTX-2080-Ti", 10_820),
    ("RTX-3060", 11_900),
    ("RTX-3070", 7_840),
    ("RTX-3080", 9_870),
    ("RTX-3090", 24_120),
    ("RTX-4060", 7_800),
    ("RTX-4060-Ti-16GB", 15_940),
    ("RTX-4070", 11_870),
    ("RTX-4080", 15_940),
    ("RTX-4090", 24_080),
    ("RTX-5080", 15_820),
    ("RTX-5090", 32_080),
];

/// A GPU model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Card {
    /// Its name.
    pub name: &'static str,
    /// Its memory, in bytes.
    pub total: u64,
    /// The bytes set aside for the context and libraries.
    pub allowance: u64,
}

/// The name matches no card, or several.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("name one of {}, or give --capacity", .0.join(", "))]
pub struct UnknownCard(Vec<&'static str>);

/// A name's words, less those that do not tell cards apart: "NVIDIA A100-SXM4-80GB" is a100, 80gb.
fn words_of(name: &str) -> Vec<String> {
    const NOISE: [&str; 5] = ["nvidia", "tesla", "geforce", "rtx", "pcie"];
    let name = name.to_lowercase().replace(" gb", "gb").replace("ti", " ti ").replace("rtx", " ");
    let words = name.split(|character: char| !character.is_alphanumeric());
    let is_noise =
        |word: &str| NOISE.contains(&word) || word.starts_with("sxm") || word.starts_with("hbm");
    let is_short_size =
        |word: &str| word.strip_suffix('g').is_some_and(|n| n.parse::<u8>().is_ok());
    let sized = |word: &str| word.to_owned() + if is_short_size(word) { "b" } else { "" };
    words.filter(|word| !word.is_empty() && !is_noise(word)).map(sized).collect()
}

impl FromStr for Card {
    type Err = UnknownCard;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (sizes, model): (Vec<_>, Vec<_>) =
            words_of(text).into_iter().partition(|word| word.ends_with("gb"));
        let is_it = |&&(name, mib): &&(&str, u64)| {
            let mut own = words_of(name);
            own.retain(|word| !word.ends_with("gb"));
            // The advertised size is up to a tenth more than CUDA reports.
            let is_near = |size: &String| {
                let box_mib =
                    size.trim_end_matches("gb").parse().map_or(0, |gb: u16| u64::from(gb) << 10);
                (mib..mib + mib / 10).contains(&box_mib)
            };
            own == model && sizes.iter().all(is_near)
        };
        match CARDS.iter().filter(is_it).collect::<Vec<_>>()[..] {
            [&(name, mib)] => Ok(Self { name, total: mib << 20, allowance: ALLOWANCE_MIB << 20 }),
            [] => Err(UnknownCard(CARDS.iter().map(|&(name, _)| name).collect())),
            ref several => Err(UnknownCard(several.iter().map(|&&(name, _)| name).collect())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_and_nvidia_smi_write_them() {
        for (typed, name) in [
            ("t4", "T4"),
            ("Tesla T4", "T4"),
            ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
            ("a100 40G", "A100-40GB"),
            ("NVIDIA H100 80GB HBM3", "H100"),
            ("NVIDIA GeForce RTX 4090", "RTX-4090"),
            ("rtx2080ti", "RTX-2080-Ti"),
            ("A10G", "A10G"),
            ("L4 24 GB", "L4"),
        ] {
            assert_eq!(typed.parse::<Card>().map(|card| card.name), Ok(name), "{typed}");
        }
    }

    #[test]
    fn a_name_that_could_be_two_cards_or_a_larger_one_is_refused() {
        assert_eq!("A100".parse::<Card>(), Err(UnknownCard(vec!["A100-40GB", "A100-80GB"])));
        assert!(
            ["RTX 3060 8GB", "RTX 3080 Ti", "H100 NVL", ""]
                .iter()
                .all(|name| name.parse::<Card>().is_err())
        );
    }
}
