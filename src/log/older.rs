//! Brings a log of an earlier format to today's records, and says what it lacks. Nothing else knows a version.

use super::{Header, Unseen, UnseenKind};

/// What a log does not tell, since it is of an earlier format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lacks {
    /// Format 1 knew no layouts, master weights, wrapped optimizers or restarts from the beginning. So its recorder
    /// saw a script that has them otherwise than today's does.
    pub todays_recorder: bool,
    /// Between check steps, format 1 has no single tensor's norm.
    pub norms: bool,
}

impl Header {
    pub(super) fn bring_up_from(&mut self, format: u64) {
        self.lacks = Lacks { todays_recorder: format == 1 && self.source == "record", norms: format == 1 };
        // A command was kept as it was typed, and a report must not repeat a secret in it.
        if let Some(serde_json::Value::String(command)) =
            self.config.get_mut("command").filter(|_| format == 1)
        {
            *command = crate::secret::mask_command(&command.split(' ').collect::<Vec<_>>());
        }
    }
}

impl Unseen {
    /// Format 1 had a sentence where later formats have a code.
    pub(super) fn from_format_1(note: &str) -> Self {
        use UnseenKind::*;
        let about = |code, subject: &str| Self { code, subject: Some(subject.into()) };
        Self::from(match note {
            "activations inside torch.compile, and their gradients" => CompiledActivations,
            "tensors whose storage was freed" => FreedStorage,
            "forward passes and their gradients, in steps without a call of backward()" => {
                StepWithoutBackward
            }
            "inputs and activations, in steps that call no nn.Module outside torch.compile" => {
                StepWithoutModule
            }
            "backward passes after the last optimizer step" => BackwardAfterLastStep,
            "the step that this run resumed from: its optimizer keeps no count, so pass --first-step" => {
                UnknownResumeStep
            }
            "the steps inside a samerun.record() block" => NestedRecording,
            "steps that a resumed process repeated with other bits: the log holds the first take" => {
                RepeatedWithOtherBits
            }
            _ => {
                return match note.strip_prefix("tensors of the type ") {
                    Some(subclass) => about(TensorSubclass, subclass),
                    None => about(Note, note),
                };
            }
        })
    }
}
