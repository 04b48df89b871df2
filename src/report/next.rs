//! The command that takes the user further.

use super::Report;

pub struct NextCommand {
    pub purpose: Purpose,
    /// The command, quoted for a shell.
    pub command: String,
}

/// What a next command is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    CheckAgainstNewLog,
    AcceptRounding,
    Seed,
    NameTheTensor,
    RecordInFull,
    CompareInFull,
    UseReferenceSettings,
    Repeat,
    ShowReferenceStep,
    ShowStep,
}

impl Report {
    pub fn with_next(mut self, next: Option<NextCommand>) -> Self {
        let Some(NextCommand { purpose, command }) = next else { return self };
        let purpose = match purpose {
            Purpose::CheckAgainstNewLog => "check a run against it",
            Purpose::AcceptRounding => "if the change is intended, accept rounding",
            Purpose::Seed => "if the script sets no seed, make a reference with one",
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
            Purpose::ShowStep => "look at that step",
        };
        self.body.extend([format!("Next, {purpose}:"), format!("  {command}")]);
        self.view.next = Some(command);
        self
    }
}
