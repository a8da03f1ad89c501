//! Whom a command answers: someone at a terminal, or a program that called it as a function.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;

use crate::Printable;

/// A file's contents, and the name that stands for it on the command line.
pub type InMemory = (PathBuf, Box<dyn AsRef<[u8]> + Send>);

/// What a command would have printed.
#[derive(Debug, Default)]
pub struct Reply {
    /// The answer.
    pub json: String,
    /// Remarks on the input, such as a file that was left out.
    pub notes: Vec<String>,
}

pub enum Console {
    Terminal { is_json: bool },
    Caller { inputs: Vec<InMemory>, reply: RefCell<Reply> },
}

impl Console {
    pub fn print(&self, answer: &(impl Serialize + Display)) -> Result<()> {
        let text = match self {
            Self::Terminal { is_json: true } => serde_json::to_string_pretty(answer)? + "\n",
            Self::Terminal { is_json: false } => answer.to_string(),
            Self::Caller { reply, .. } => {
                reply.borrow_mut().json = serde_json::to_string(answer)?;
                return Ok(());
            }
        };
        let mut output = io::stdout().lock();
        match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
            // A reader such as `head` has seen all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot write the answer"),
        }
    }

    pub fn note(&self, text: String) {
        let text = Printable(&text).to_string();
        match self {
            Self::Terminal { .. } => drop(writeln!(io::stderr(), "note: {text}")),
            Self::Caller { reply, .. } => reply.borrow_mut().notes.push(text),
        }
    }

    /// A bar that is drawn only for someone at a terminal.
    pub fn progress(&self, length: Option<u64>, style: ProgressStyle) -> ProgressBar {
        let target = match self {
            Self::Terminal { .. } => ProgressDrawTarget::stderr(),
            Self::Caller { .. } => ProgressDrawTarget::hidden(),
        };
        ProgressBar::with_draw_target(length, target).with_style(style)
    }

    /// The contents that the caller gave under this name.
    pub fn in_memory(&self, name: &Path) -> Option<&[u8]> {
        let Self::Caller { inputs, .. } = self else { return None };
        inputs.iter().find(|(given, _)| given == name).map(|(_, bytes)| (**bytes).as_ref())
    }

    pub fn into_reply(self) -> Reply {
        match self {
            Self::Terminal { .. } => Reply::default(),
            Self::Caller { reply, .. } => reply.into_inner(),
        }
    }
}
