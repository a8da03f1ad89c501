//! Sizes as people type them.

/// No device or limit is this small, so a bare number below it is a forgotten unit.
const LEAST_BARE_BYTES: u64 = 1 << 20;

/// Why a size could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseSizeError {
    /// The text is not a number with an optional unit.
    #[error("{0:?} is not a size; write it as 24GiB, 1.5 GB or 15109MiB")]
    Malformed(String),
    /// A comma could be a decimal point or a thousands separator.
    #[error("the comma in {0:?} is ambiguous; write a decimal point, and no thousands separator")]
    AmbiguousComma(String),
    /// The number has no unit and is too small to be meant as bytes.
    #[error("a bare number is bytes, and {0} bytes is too few; did you mean {0}GiB or {0}MiB?")]
    MissingUnit(String),
    /// The size does not fit in 64 bits.
    #[error("{0:?} is larger than any device")]
    TooLarge(String),
}

/// Reads a size in bytes. Every unit is binary: `GB` means GiB, as card makers mean it.
///
/// ```
/// assert_eq!(vramsim::parse_size("1.5 GB"), Ok(3 << 29));
/// ```
pub fn parse_size(text: &str) -> Result<u64, ParseSizeError> {
    let typed = || text.trim().to_owned();
    let compact: String = text.split_whitespace().collect::<String>().to_ascii_lowercase();
    let number = compact.trim_end_matches(char::is_alphabetic);
    let unit = compact[number.len()..].replace("bytes", "b").replace("byte", "b");
    let number = without_commas(number).ok_or_else(|| ParseSizeError::AmbiguousComma(typed()))?;
    let is_fraction = matches!(number.as_bytes(), [b'.', b'0'..=b'9', ..]);
    let zero = if is_fraction { "0" } else { "" };
    let bytes = parse_size::Config::new().with_binary().parse_size([zero, &number, &unit].concat());
    let bytes = bytes.map_err(|error| match error {
        parse_size::Error::PosOverflow => ParseSizeError::TooLarge(typed()),
        _ => ParseSizeError::Malformed(typed()),
    })?;
    if unit.is_empty() && bytes < LEAST_BARE_BYTES {
        return Err(ParseSizeError::MissingUnit(typed()));
    }
    Ok(bytes)
}

/// Groups of three after commas are thousands, as in `15,109MiB`, which our own output prints.
/// Any other comma is refused rather than guessed at.
fn without_commas(number: &str) -> Option<String> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let is_grouped =
        !whole.starts_with('0') && whole.split(',').skip(1).all(|group| group.len() == 3);
    (!number.contains(',') || is_grouped && !fraction.contains(','))
        .then(|| number.replace(',', ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_unit_is_binary() {
        for text in
            ["24GiB", "24G", "24gb", " 24 GB ", "24Gi", "24576MiB", "24,576 MiB", "25_769_803_776"]
        {
            assert_eq!(parse_size(text), Ok(24 << 30), "{text}");
        }
        assert_eq!(parse_size("0.5T"), Ok(1 << 39));
        assert_eq!(parse_size(".5T"), Ok(1 << 39));
        assert_eq!(parse_size("1.5e9"), Ok(1_500_000_000));
        assert_eq!(parse_size("3k"), Ok(3072));
        assert_eq!(parse_size("512 bytes"), Ok(512));
    }

    #[test]
    fn a_small_bare_number_gets_a_hint() {
        let error = parse_size("24").unwrap_err();
        assert!(error.to_string().contains("did you mean 24GiB"), "{error}");
        assert_eq!(parse_size("1048576"), Ok(1 << 20));
    }

    #[test]
    fn a_decimal_comma_is_not_guessed_at() {
        for text in ["1,5GB", "0,500GB", "1.000,5 MiB"] {
            assert_eq!(parse_size(text), Err(ParseSizeError::AmbiguousComma(text.into())));
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in
            ["", "GiB", "._e", "-1GiB", "24 gallons", "1.2.3G", "inf", "NaN GiB", "24é", "50%"]
        {
            assert!(matches!(parse_size(text), Err(ParseSizeError::Malformed(_))), "{text}");
        }
        assert!(matches!(parse_size("99999999999TiB"), Err(ParseSizeError::TooLarge(_))));
    }
}
