//! The command that takes the user further.

use super::Report;

pub struct NextCommand {
    pub purpose: Purpose,
    /// The command, quoted for a shell.
    pub command: String,
    /// The word that the user has to replace by their own command. Without one, it runs as it is pasted.
    pub placeholder: Option<&'static str>,
}

/// What a next command is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    CheckAgainstNewLog,
    AcceptRounding,
    Seed,
    FixDropout,
    Widen,
    RecordAnew,
    NameTheTensor,
    RecordInFull,
    CompareInFull,
    UseReferenceSettings,
    Repeat,
    ShowReferenceStep,
    ShowStep,
    ShowLog,
    Bisect,
}

impl Report {
    pub fn with_next(mut self, commands: impl IntoIterator<Item = NextCommand>) -> Self {
        commands.into_iter().for_each(|command| self.add_next(command));
        self
    }

    fn add_next(&mut self, NextCommand { purpose, command, placeholder }: NextCommand) {
        let purpose = match purpose {
            Purpose::CheckAgainstNewLog => "check a run against it",
            Purpose::AcceptRounding => "if the change is intended, accept rounding",
            Purpose::Seed => "if the script sets no seed, make a reference with one",
            Purpose::FixDropout => {
                "if only dropout's masks differ, make a reference without them, and check against that"
            }
            Purpose::Widen => "make a reference in float64, and check against that",
            Purpose::RecordAnew => "record the reference anew, with the code that it was made of",
            Purpose::NameTheTensor => "make a reference that can name the tensor, and check against that",
            Purpose::RecordInFull => {
                "record the suspect steps in full where the reference was made, and check against that"
            }
            Purpose::CompareInFull => "check the suspect steps in full",
            Purpose::UseReferenceSettings => {
                "see whether the difference stays under the reference's own settings"
            }
            Purpose::Repeat => "see whether it repeats",
            Purpose::ShowReferenceStep => "look at that step of the reference",
            Purpose::ShowLog => "look at it",
            Purpose::Bisect => "find the line",
            Purpose::ShowStep => "look at that step",
        };
        let hint =
            placeholder.map(|word| format!(", with your own command in place of {word}")).unwrap_or_default();
        self.body.extend([format!("Next, {purpose}{hint}:"), format!("  {command}")]);
        if placeholder.is_none() {
            self.view.next = Some(command);
        }
    }
}
