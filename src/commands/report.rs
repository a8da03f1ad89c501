//! `vramsim report`.

use std::fmt;
use std::path::PathBuf;

use crate::Printable;
use crate::report::Page;
use anyhow::{Result, ensure};
use serde::Serialize;

use super::evidence::Evidence;
use super::whole_file::WholeFile;
use super::{Console, Verdict, explain};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// The page to write.
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
    #[command(flatten)]
    explain: explain::Arguments,
}

#[derive(Serialize)]
struct Written<'a> {
    output: String,
    verdict: &'a str,
}

impl fmt::Display for Written<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n\nWrote {}", Printable(self.verdict), Printable(&self.output))
    }
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Verdict> {
    let (path, inputs) = (&arguments.output, &arguments.explain.files);
    let mut file = None;
    for input in inputs {
        file = Some(WholeFile::create_beside(path, input)?);
    }
    let (job, logs) = Evidence::read(inputs, console)?;
    ensure!(
        !job.ranks().is_empty(),
        "a report needs a snapshot; for a log alone, use vramsim explain"
    );
    let names = inputs.iter().filter(|input| input.exists()).filter_map(|input| input.file_name());
    let title = names.map(|name| name.to_string_lossy()).next().unwrap_or_default();
    let page = Page::new(&title, &job, &logs, &arguments.explain.question())?;
    file.map_or(Ok(()), |file| file.write(|output| page.write_html(output)))?;
    console.print(&Written { output: path.display().to_string(), verdict: page.verdict() })?;
    Ok(Verdict::Yes)
}
