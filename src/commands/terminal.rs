//! Prints answers, notes and progress.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::Printable;
use crate::load::{Observer, Progress, Task};

/// Quicker work would only make a bar flicker.
const QUIET_TIME: Duration = Duration::from_millis(200);

pub struct Terminal {
    pub is_json: bool,
}

impl Terminal {
    /// Prints an answer, and gives it back.
    pub fn print<T: Serialize + Display>(&self, answer: T) -> Result<T> {
        let text = match self.is_json {
            true => serde_json::to_string_pretty(&answer)? + "\n",
            false => answer.to_string(),
        };
        let mut output = io::stdout().lock();
        match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
            // A reader such as `head` has seen all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(answer),
            written => written.map(|()| answer).context("cannot write the answer"),
        }
    }
}

impl Observer for Terminal {
    fn note(&self, text: &str) {
        let _ = writeln!(io::stderr(), "note: {}", Printable(text));
    }

    fn start(&self, task: Task) -> Progress {
        let bar = ProgressBar::no_length();
        Box::new(move |done, total| {
            let template = match (task, total) {
                _ if bar.elapsed() < QUIET_TIME => return,
                (Task::Reading, Some(_)) => "reading {wide_bar} {bytes}/{total_bytes}",
                (Task::Reading, None) => "reading {bytes}",
                (Task::Searching, _) => "trying settings {wide_bar} {pos}/{len}",
            };
            if let (0, Ok(style)) = (bar.position(), ProgressStyle::with_template(template)) {
                bar.set_style(style);
                bar.set_length(total.unwrap_or(u64::MAX));
            }
            bar.set_position(done);
        })
    }
}
