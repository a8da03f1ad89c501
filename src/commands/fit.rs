//! `vramsim fit`.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::fit::{Question, Report};
use crate::job::JobError;
use anyhow::{Context, Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap_lex::OsStrExt;

use super::flags::{RunFlags, SizeFlags};
use super::input::{check_conf, name_of, read_job};
use super::{Console, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// A batch size and its recording, as in 2=two.pickle. Give two or more; one gives an estimate.
    #[arg(long, value_name = "N=TRACE", required = true, num_args = 1..)]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_recording))]
    batch: Vec<(u64, PathBuf)>,
    /// A PYTORCH_CUDA_ALLOC_CONF string to use in place of the recorded one.
    #[arg(long, value_name = "SETTINGS")]
    conf: Option<String>,
    #[command(flatten)]
    size: SizeFlags,
    /// Also show what these batches would do.
    #[arg(long, value_name = "N", value_delimiter = ',')]
    at: Vec<u64>,
    #[command(flatten)]
    runs: RunFlags,
}

fn parse_recording(text: OsString) -> Result<(u64, PathBuf), &'static str> {
    const FORM: &str = "write the batch size, =, and its recording, as in 2=two.pickle";
    let (batch, path) = text.split_once("=").filter(|(_, path)| !path.is_empty()).ok_or(FORM)?;
    let batch =
        batch.to_string_lossy().trim().parse().ok().filter(|&batch| batch > 0).ok_or(FORM)?;
    // A shell expands ~ only at the start of a word.
    let at_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    Ok((batch, at_home.unwrap_or_else(|| path.into())))
}

pub fn run(arguments: &Arguments, console: &Console) -> Result<Verdict> {
    let question = Question {
        conf: check_conf(arguments.conf.as_deref(), arguments.runs.torch)?,
        size: arguments.size.size(),
        also_at: arguments.at.clone(),
    };

    let jobs = arguments.batch.iter().map(|(_, path)| read_job(path, console));
    let jobs = jobs.collect::<Result<Vec<_>>>()?;
    let recordings = arguments.batch.iter().zip(&jobs).map(|((batch, path), job)| {
        let runs = arguments.runs.runs(job).with_context(|| name_of(path))?;
        ensure!(!runs.is_empty(), "{}: {}", name_of(path), JobError::NoHistory);
        Ok((*batch, runs))
    });
    let report = Report::new(&recordings.collect::<Result<Vec<_>>>()?, &question)?;
    console.print(&report)?;
    Ok((report.max_batch > 0).into())
}
