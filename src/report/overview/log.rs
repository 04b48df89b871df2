//! A whole log in brief.

use serde::Serialize;

use super::list_settings;
use crate::log::{Header, Number, Reader, Step};
use crate::report::wording;

const MOST_CHECK_STEPS: usize = 12;

/// A whole log in brief.
#[derive(Serialize)]
pub struct LogOverview {
    header: Header,
    first_step: Option<u64>,
    last_step: Option<u64>,
    first_loss: Option<Number>,
    last_loss: Option<Number>,
    first_non_finite_step: Option<u64>,
    /// Only the first few are listed.
    check_steps: Vec<u64>,
    check_step_count: u64,
    tensors_per_step: usize,
    notes: Vec<String>,
    /// Why the log ends early, if it does.
    pub error: Option<String>,
}

impl LogOverview {
    /// Reads as far as the log is good.
    pub fn read(mut reader: Reader) -> Self {
        let mut overview = Self {
            header: reader.header().clone(),
            first_step: None,
            last_step: None,
            first_loss: None,
            last_loss: None,
            first_non_finite_step: None,
            check_steps: Vec::new(),
            check_step_count: 0,
            tensors_per_step: 0,
            notes: Vec::new(),
            error: None,
        };
        while let Some(step) = reader.next_step().transpose() {
            match step {
                Ok(step) => overview.add(&step),
                Err(error) => overview.error = Some(format!("{error:#}")),
            }
        }
        Self { notes: reader.unseen().iter().map(wording::unseen).collect(), ..overview }
    }

    fn add(&mut self, step: &Step) {
        self.first_step.get_or_insert(step.number);
        self.last_step = Some(step.number);
        self.first_loss = self.first_loss.or(step.loss);
        self.last_loss = step.loss.or(self.last_loss);
        self.first_non_finite_step =
            self.first_non_finite_step.or(step.has_non_finite().then_some(step.number));
        self.tensors_per_step = step.tags.len();
        if step.detail.is_some() {
            self.check_step_count += 1;
            self.check_steps.extend((self.check_steps.len() < MOST_CHECK_STEPS).then_some(step.number));
        }
    }

    /// As text.
    pub fn lines(&self) -> Vec<String> {
        let header = &self.header;
        let host = header.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let mut lines =
            vec![format!("A log of samerun {}, written by {}{host}", header.source, header.producer)];
        lines.push(match self.first_step.zip(self.last_step) {
            Some((first, last)) => {
                format!("  Steps {first}-{last}, {} tensors in the last", self.tensors_per_step)
            }
            None => "  No steps".into(),
        });
        lines.extend(
            self.first_loss.zip(self.last_loss).map(|(first, last)| format!("  Loss {first:.6} → {last:.6}")),
        );
        let listed: Vec<_> = self.check_steps.iter().map(u64::to_string).collect();
        let unlisted = self.check_step_count - listed.len() as u64;
        lines.push(format!(
            "  Check steps: {}{}",
            listed.join(", "),
            if unlisted > 0 { format!(" and {unlisted} more") } else { String::new() }
        ));
        lines
            .extend(self.first_non_finite_step.map(|step| format!("  First NaN or infinity at step {step}")));
        lines.extend(header.injected.iter().map(|fault| format!("  Injected on purpose: {fault}")));
        lines.extend(self.notes.iter().map(|note| format!("  Not recorded: {note}")));
        for (title, settings) in [("Configuration", &header.config), ("Environment", &header.environment)] {
            lines.push(format!("{title}:"));
            list_settings(settings, "  ", &mut lines);
        }
        lines.extend(self.error.iter().map(|error| format!("INCOMPLETE: {error}")));
        lines
    }
}
