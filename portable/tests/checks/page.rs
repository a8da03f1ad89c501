//! The manual shows only code that these tests run.

#[test]
fn each_example_on_the_page_is_tested() {
    let words = |code: &str| code.split_whitespace().collect::<String>();
    let tested = words(concat!(include_str!("example.rs"), include_str!("kernel.rs")));
    let examples = include_str!("../../../docs/checking.md").split("```rust").skip(1);
    let is_tested = |text: &str| tested.contains(&words(text.split_once("```").unwrap().0));
    assert_eq!(examples.map(is_tested).collect::<Vec<_>>(), [true, true]);
}
