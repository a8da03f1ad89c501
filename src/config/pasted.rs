//! Finds the value in a line that sets the variable, in any shell, Python, YAML or a Dockerfile,
//! or in a call that changes the settings.

use super::keys;
use crate::Shell;

pub(super) const VARIABLE: &str = "PYTORCH_CUDA_ALLOC_CONF";
pub(super) const NEW_VARIABLE: &str = "PYTORCH_ALLOC_CONF";
const VARIABLES: [&str; 3] = [VARIABLE, NEW_VARIABLE, "PYTORCH_HIP_ALLOC_CONF"];
/// The variables of other makers' ports, and whose they are.
const PORTS: [(&str, &str); 3] = [
    ("PYTORCH_MLU_ALLOC_CONF", "torch_mlu (Cambricon)"),
    ("PYTORCH_NPU_ALLOC_CONF", "torch_npu (Ascend)"),
    ("PYTORCH_MUSA_ALLOC_CONF", "torch_musa (Moore Threads)"),
];
const QUOTES: [char; 2] = ['"', '\''];

/// What a line gives to PyTorch.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Pasted<'a> {
    /// The variable's name as typed, if there is one.
    pub variable: Option<&'a str>,
    /// The function's name as typed, if the value is its argument.
    pub call: Option<&'a str>,
    /// The port that reads the variable in place of PyTorch.
    pub port: Option<&'static str>,
    pub value: &'a str,
    /// Why the value would never reach PyTorch.
    pub problem: Option<String>,
}

impl Pasted<'_> {
    /// The line that sets `conf` in the same way.
    pub fn command(&self, conf: &str, shell: Shell) -> String {
        match (self.call, self.port.and(self.variable)) {
            (Some(call), _) => format!("{call}({conf:?})"),
            (_, Some(variable)) => shell.command(conf).replace(VARIABLE, variable),
            _ => shell.command(conf),
        }
    }
}

pub(super) fn unwrap(text: &str) -> Pasted<'_> {
    let text = text.trim();
    if let Some((call, value)) = argument_of_call(text) {
        let problem = value.is_none().then(|| "the call has no string to judge; paste that".into());
        let (call, value) = (Some(call), value.unwrap_or_default());
        return Pasted { call, value, problem, ..Pasted::default() };
    }
    let is_variable = |word: &&str| {
        keys::nearest(word, VARIABLES.into_iter()).is_some()
            || word.starts_with("PYTORCH_") && word.ends_with("_ALLOC_CONF")
    };
    let mut words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let found = words.find(is_variable).and_then(|name| Some((name, text.split_once(name)?)));
    let Some((name, (before, after))) = found else {
        return Pasted { value: text, ..Pasted::default() };
    };
    let command = before.trim_start_matches(['$', '!', '>', ' ']).trim().to_lowercase();
    let is_shell = matches!(command.as_str(), "" | "export" | "env");
    let assigned = after.trim_start_matches(QUOTES).trim_start_matches([']', '}']).trim_start();
    let rest = assigned.strip_prefix(['=', ':', ',']).unwrap_or(assigned).trim_start();
    let opening =
        before.chars().next_back().filter(|it| QUOTES.contains(it) && !after.starts_with(*it));
    let (value, is_quoted) = match (rest.chars().next().filter(|it| QUOTES.contains(it)), opening) {
        // cmd keeps quotes that stand around the value alone.
        (Some(_), _) if command == "set" && after.starts_with('=') => (rest, true),
        (Some(quote), None) => rest[1..].split_once(quote).map_or((rest, true), |it| (it.0, true)),
        (_, Some(quote)) => (rest.split(quote).next().unwrap_or(rest), true),
        (None, None) => (without_command(rest), false),
    };
    let is_bare = is_shell && !is_quoted && after.starts_with('=');
    let port = PORTS.iter().find(|&&(variable, _)| variable == name).map(|&(_, port)| port);
    let problem = if let Some(port) = port {
        Some(format!("{name} is the variable of {port}, and PyTorch for CUDA does not read it"))
    } else if !VARIABLES.contains(&name) {
        Some(format!("PyTorch never reads {name}; the variable is {VARIABLE}"))
    } else if is_bare && value.contains([' ', '>', ';']) {
        Some("a shell ends the value at a space, > or ; unless it is quoted".to_owned())
    } else if command == "export" && (after.starts_with(' ') || after.starts_with("= ")) {
        Some("a shell allows no space around =".to_owned())
    } else {
        None
    };
    Pasted { variable: Some(name), call: None, port, value, problem }
}

/// The name and the string of a call such as `torch.cuda.memory._set_allocator_settings("…")`.
fn argument_of_call(text: &str) -> Option<(&str, Option<&str>)> {
    text.match_indices('(').find_map(|(at, _)| {
        let is_in_name = |it: char| it.is_ascii_alphanumeric() || "_.:".contains(it);
        let name = text[..at].rsplit(|it| !is_in_name(it)).next()?;
        keys::letters(name).ends_with("setallocatorsettings").then_some(())?;
        let string = text[at..].find(QUOTES).map(|start| &text[at + start..]);
        Some((name, string.and_then(|string| string[1..].split(&string[..1]).next())))
    })
}

/// Leaves out what follows the value, as in `…=expandable_segments:True python train.py`.
fn without_command(rest: &str) -> &str {
    let goes_on = |at: usize| {
        let next = rest[at..].trim_start();
        let word = next.split([':', '=', ' ']).next().unwrap_or_default();
        rest[..at].trim_end().ends_with([',', ':'])
            || next.starts_with([',', ':'])
            || keys::meant(word).is_some()
    };
    let end = rest.match_indices(char::is_whitespace).map(|(at, _)| at).find(|&at| !goes_on(at));
    rest[..end.unwrap_or(rest.len())].trim_end_matches(';')
}
