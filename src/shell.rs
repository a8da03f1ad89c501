//! The line that sets an allocator's settings, in each shell.

use std::str::FromStr;

use crate::job::AllocatorKind;

/// A way to set an environment variable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shell {
    /// sh, bash, zsh and the like.
    #[default]
    Posix,
    /// fish.
    Fish,
    /// csh and tcsh.
    Csh,
    /// PowerShell.
    PowerShell,
    /// Windows' cmd.
    Cmd,
    /// Python, before `import torch`, as in a notebook.
    Python,
}

/// The name is no shell's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("name one of bash, zsh, sh, fish, csh, tcsh, powershell, cmd or python")]
pub struct UnknownShell;

impl FromStr for Shell {
    type Err = UnknownShell;

    /// Reads a name or a path, such as `$SHELL`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.rsplit(['/', '\\']).next().unwrap_or(text).to_lowercase();
        Ok(match name.trim_end_matches(".exe") {
            "sh" | "bash" | "zsh" | "dash" | "ksh" => Self::Posix,
            "fish" => Self::Fish,
            "csh" | "tcsh" => Self::Csh,
            "powershell" | "pwsh" => Self::PowerShell,
            "cmd" => Self::Cmd,
            "python" => Self::Python,
            _ => return Err(UnknownShell),
        })
    }
}

impl Shell {
    /// The one that `$SHELL` names, or else the platform's usual one.
    pub fn of_user() -> Self {
        let usual = if cfg!(windows) { Self::PowerShell } else { Self::Posix };
        std::env::var("SHELL").ok().and_then(|path| path.parse().ok()).unwrap_or(usual)
    }

    /// The line that makes `conf` the settings.
    pub fn command(self, conf: &str) -> String {
        self.command_for(AllocatorKind::Pytorch, conf)
    }

    pub(crate) fn command_for(self, allocator: AllocatorKind, conf: &str) -> String {
        let variable = allocator.variable();
        // A recorded string can hold anything, since PyTorch ignores whatever follows a number.
        let is_safe = |character: &char| {
            character.is_ascii_alphanumeric() || "_:,.[]>+-".contains(*character)
        };
        let conf: String = conf.chars().filter(is_safe).collect();
        let needs_quotes = conf.is_empty() || conf.contains(['[', ']', '>']);
        let word = if needs_quotes { format!("'{conf}'") } else { conf.clone() };
        match self {
            Self::Posix => format!("export {variable}={word}"),
            Self::Fish => format!("set -gx {variable} {word}"),
            Self::Csh => format!("setenv {variable} {word}"),
            Self::PowerShell => format!("$env:{variable} = '{conf}'"),
            Self::Cmd => format!("set \"{variable}={conf}\""),
            Self::Python => {
                format!("os.environ[\"{variable}\"] = \"{conf}\"  # before import torch")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_quoted_and_nothing_else_can_reach_the_shell() {
        let shell: Shell = "/usr/bin/zsh".parse().unwrap();
        assert_eq!(shell.command("a:[1:2,>:4]"), "export PYTORCH_CUDA_ALLOC_CONF='a:[1:2,>:4]'");
        assert_eq!(shell.command("a:4';$(x)`y`"), "export PYTORCH_CUDA_ALLOC_CONF=a:4xy");
    }
}
