//! What a run of the suite found, as data, text and JUnit XML.

use std::fmt::{self, Write};

use serde::Serialize;

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// The device did what a CUDA driver does.
    Passed,
    /// It did not.
    Failed,
    /// The device lacks something optional that the case needs.
    Skipped,
}

/// One case's result.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Case {
    /// Its name, such as `contract/memory/freeing_twice`.
    pub name: String,
    /// How it ended.
    pub status: Status,
    /// Why it failed or was skipped.
    pub message: Option<String>,
    /// What the device answered, for a case of the driver contract.
    pub answer: Option<String>,
    /// How long it took.
    pub seconds: f64,
}

impl Case {
    pub(crate) fn new(status: Status, message: Option<String>) -> Self {
        Self { name: String::new(), status, message, answer: None, seconds: 0.0 }
    }
}

/// The results of one run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// What the suite ran on.
    pub device: String,
    /// How many cases passed.
    pub passed: usize,
    /// How many failed.
    pub failed: usize,
    /// How many were skipped.
    pub skipped: usize,
    /// Every case, in the order run.
    pub cases: Vec<Case>,
}

impl Report {
    pub(crate) fn new(device: String, cases: Vec<Case>) -> Self {
        let count = |status| cases.iter().filter(|case| case.status == status).count();
        let [passed, failed, skipped] =
            [Status::Passed, Status::Failed, Status::Skipped].map(count);
        Self { device, passed, failed, skipped, cases }
    }

    /// Whether nothing failed and something passed. A run that only skipped proves nothing.
    pub fn is_conforming(&self) -> bool {
        self.failed == 0 && self.passed > 0
    }

    /// The answers to the driver contract, in the form of the committed ones.
    pub fn answers(&self) -> String {
        let line = |case: &Case| Some(format!("{} = {}\n", case.name, case.answer.as_ref()?));
        format!("# {}\n{}", self.device, self.cases.iter().filter_map(line).collect::<String>())
    }

    /// The report as JUnit XML.
    pub fn junit(&self) -> String {
        let mut xml = format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
             <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" skipped=\"{}\">\n",
            Escaped(&self.device),
            self.cases.len(),
            self.failed,
            self.skipped,
        );
        for case in &self.cases {
            let message = Escaped(case.message.as_deref().unwrap_or_default());
            let body = match case.status {
                Status::Passed => String::new(),
                Status::Failed => format!("<failure message=\"{message}\"/>"),
                Status::Skipped => format!("<skipped message=\"{message}\"/>"),
            };
            let (name, seconds) = (Escaped(&case.name), case.seconds);
            xml +=
                &format!("  <testcase name=\"{name}\" time=\"{seconds:.3}\">{body}</testcase>\n");
        }
        xml + "</testsuite>\n"
    }
}

/// Text inside an XML attribute.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\n' => write!(f, "&#{};", character as u32),
            // XML cannot hold these in any form.
            _ if character.is_control() => f.write_char(char::REPLACEMENT_CHARACTER),
            _ => f.write_char(character),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "On {}:", self.device)?;
        for (status, label) in [(Status::Skipped, "skipped"), (Status::Failed, "FAILED")] {
            for case in self.cases.iter().filter(|case| case.status == status) {
                let message = case.message.as_deref().unwrap_or_default();
                writeln!(f, "{label} {}: {message}", case.name)?;
            }
        }
        writeln!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}
