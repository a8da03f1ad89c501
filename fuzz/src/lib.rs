//! What the targets share. Each file or folder in `src/bin` is one target.

mod operations;

use std::error::Error;

pub use operations::{Mix, check};

/// A refusal says something, and passes no escape sequence from the input on to a terminal.
pub fn assert_printable(error: &dyn Error) {
    let message = error.to_string();
    assert!(!message.is_empty(), "{error:?} has no message");
    assert!(!message.contains(['\x1b', '\u{9b}', '\0']), "{message:?} holds a control character");
}
