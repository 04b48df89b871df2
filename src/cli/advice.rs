//! Chooses the command that the user should run next.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::compare::{CauseKind, Findings, Verdict};
use crate::report::{NextCommand, Report};

/// What is needed to spell out a command.
pub struct Advisor<'a> {
    /// What the user typed, without the program's name.
    pub typed: &'a [OsString],
    /// The command that makes such runs: `train` or `record`.
    pub source: &'a str,
}

impl Advisor<'_> {
    pub fn advise(&self, report: &mut Report, reference: Option<&Path>) {
        let new_log = report.run.as_ref().and_then(|run| run.log.as_deref()).filter(|log| log.is_file());
        report.next = match (&report.findings, reference, new_log) {
            (Some(findings), Some(reference), _) => self.after_comparison(findings, reference),
            (None, _, Some(log)) => {
                Some(NextCommand { purpose: "check a run against it", command: self.rerun(log) })
            }
            _ => None,
        };
    }

    fn after_comparison(&self, findings: &Findings, reference: &Path) -> Option<NextCommand> {
        let first = findings.first.as_ref().filter(|_| !findings.passed)?;
        let (purpose, command) = match (findings.verdict, findings.cause.as_ref()?.kind) {
            (Verdict::Faulty, _) => return None,
            (Verdict::Incomplete | Verdict::Rounding, _) if findings.error.is_some() => return None,
            (Verdict::Rounding, CauseKind::Rounding) => {
                ("if the change is intended, accept rounding", self.allowing_rounding())
            }
            _ if first.tensor.is_none() => {
                let flags = format!(" --check-step {} --generate-log detailed.jsonl", first.step);
                (
                    "make a reference that can name the tensor, and check against that",
                    self.rerun_with(reference, &flags),
                )
            }
            _ if findings.differences.iter().any(|difference| !difference.is_inert())
                && self.source == "train" =>
            {
                ("see whether the difference stays under the reference's own settings", self.rerun(reference))
            }
            (_, CauseKind::Corruption | CauseKind::Unknown) => {
                ("see whether it repeats", self.rerun(reference))
            }
            _ => (
                "look at that step of the reference",
                format!("samerun show {} --step {}", quoted(reference), first.step),
            ),
        };
        Some(NextCommand { purpose, command })
    }

    fn rerun(&self, reference: &Path) -> String {
        self.rerun_with(reference, "")
    }

    fn rerun_with(&self, reference: &Path, flags: &str) -> String {
        let resume = self.typed.windows(2).find(|pair| pair[0] == "--resume");
        let resume = resume.map(|pair| format!(" --resume {}", quoted(&pair[1]))).unwrap_or_default();
        let script = match self.typed.iter().position(|word| word == "--") {
            _ if self.source == "train" => String::new(),
            Some(start) if self.typed.iter().any(|word| word == "record") => {
                format!(" {}", without_secrets(&self.typed[start..]).join(" "))
            }
            _ => " -- COMMAND".into(),
        };
        format!("samerun {} --compare-log {}{flags}{resume}{script}", self.source, quoted(reference))
    }

    fn allowing_rounding(&self) -> String {
        let mut words = without_secrets(self.typed);
        let end_of_flags = words.iter().position(|word| word == "--").unwrap_or(words.len());
        // The new log exists by now.
        let has = |flag: &str| words[..end_of_flags].iter().any(|word| word.contains(flag));
        let force = if has("--generate-log") && !has("--force") { " --force" } else { "" };
        words.insert(end_of_flags, format!("--allow rounding{force}"));
        format!("samerun {}", words.join(" "))
    }
}

/// Quoted for the shell. Reports get published, so `--api-key abc` becomes `--api-key "$API_KEY"`.
fn without_secrets(words: &[OsString]) -> Vec<String> {
    let variable = |name: &str| {
        let name = name.trim_start_matches('-').to_uppercase().replace(['-', '.'], "_");
        let is_name = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        let is_secret =
            ["TOKEN", "SECRET", "PASSWORD", "API_KEY", "APIKEY"].iter().any(|end| name.ends_with(end));
        (is_name && is_secret).then(|| format!("\"${name}\""))
    };
    let mut due = None;
    let shown = |word: &OsString| {
        let text = word.to_string_lossy();
        let after_flag = std::mem::replace(&mut due, variable(&text).filter(|_| text.starts_with('-')));
        let assigned =
            || text.split_once('=').and_then(|(name, _)| Some(format!("{name}={}", variable(name)?)));
        after_flag.filter(|_| !text.starts_with("--")).or_else(assigned).unwrap_or_else(|| quoted(word))
    };
    words.iter().map(shown).collect()
}

pub fn quoted(word: impl AsRef<OsStr>) -> String {
    let text = word.as_ref().to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_gives_way_to_a_variable() {
        let typed = "env HF_TOKEN=a run --api-key b --db.password=c --use-token --tokens 4 token d";
        let words: Vec<_> = typed.split(' ').map(Into::into).collect();
        assert_eq!(
            super::without_secrets(&words).join(" "),
            r#"env HF_TOKEN="$HF_TOKEN" run --api-key "$API_KEY" --db.password="$DB_PASSWORD" --use-token --tokens 4 token d"#
        );
    }
}
