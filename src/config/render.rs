//! The text form of a verdict on a settings string.

use std::fmt::{self, Display, Formatter};

use super::{RELEASES, Report, Setting};
use crate::text::{Printable, paragraphs};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_verdict(f)?;
        let since = self.accepted_since.as_ref();
        if let Some(since) = since.filter(|&since| *since != format!("2.{}", RELEASES.start())) {
            writeln!(f, "It needs PyTorch {since} or later.")?;
        }
        f.write_str(if self.settings.is_empty() { "" } else { "\n" })?;
        for Setting { key, value, effect } in &self.settings {
            writeln!(f, "  {key}:{}\n      {}", Printable(value), Printable(effect))?;
        }
        paragraphs(f, "\n", ["Warning: ", "  "], &self.warnings)
    }
}

impl Report {
    fn write_verdict(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let version = &self.torch_version;
        let Some(problem) = &self.problem else {
            let rest = match (self.settings.is_empty(), self.warnings.is_empty()) {
                _ if self.is_message => return writeln!(f, "That is only a warning of PyTorch's."),
                (true, _) => ", and it changes nothing",
                (_, false) => ", but see below: it may not do what you expect",
                _ => "",
            };
            return writeln!(f, "PyTorch {version} accepts this{rest}.");
        };
        let opening = match (self.is_message, self.aborts_at_import) {
            (true, _) => "That is PyTorch's message about its allocator's settings".to_owned(),
            (_, true) => format!("PyTorch {version} aborts at `import torch` on this"),
            _ => format!("PyTorch {version} cannot use this"),
        };
        writeln!(f, "{opening}: {}.", Printable(problem))?;
        let Some(command) = &self.command else { return Ok(()) };
        match self.port {
            Some(port) => writeln!(f, "For {port}, the line is:\n\n  {command}"),
            None => writeln!(f, "Use this instead:\n\n  {}", Printable(command)),
        }
    }
}
