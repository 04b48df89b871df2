//! The words on the page's charts and tables.

use crate::log::Number;
use crate::report::escape::plain;
use crate::report::wording;
use crate::trace::{Content, Label, Subject, TensorState};

pub fn title(subject: &Subject) -> String {
    match subject {
        Subject::Loss => "Loss",
        Subject::Distance => "Distance between the runs (relative L2)",
        Subject::ChangeOfGradientNorms => "Where they differ: the change of each group's gradient norm",
        Subject::Metric(name) => return plain(name),
        Subject::DifferenceOfMetric(name) => return plain(&format!("Relative difference of {name}")),
        Subject::DifferenceOfMetrics => "Where they differ: the relative difference of each metric",
        Subject::LargestGradient => "Largest gradient",
        Subject::UpdateSize => "Size of the update",
        Subject::LargestParameter => "Largest parameter",
        Subject::NonFiniteValues => "NaN and infinite values",
        Subject::GradientLeaps => "Leaps: how far each group's largest gradient is above its recent peak",
    }
    .into()
}

pub fn is_logarithmic(subject: &Subject) -> bool {
    matches!(subject, Subject::Distance | Subject::DifferenceOfMetric(_) | Subject::LargestGradient)
}

pub fn curve(label: &Label) -> String {
    match label {
        Label::Side(side) => wording::side(*side).into(),
        Label::Role(role) => plain(&wording::role(role)),
        Label::Name(name) => plain(name),
    }
}

/// The titles of the [`cells`] of such a row.
pub fn columns(content: &Content) -> &'static [&'static str] {
    match content {
        Content::Tensor { .. } => &["Group", "Against the reference"],
        Content::Metric(_) => &["Reference", "Run"],
        Content::Statistics { .. } => &["Min", "Mean", "Max", "Not finite"],
    }
}

pub fn cells(content: &Content) -> Vec<String> {
    match content {
        Content::Tensor { group, state } => vec![group.clone(), tensor_state(state)],
        Content::Metric(values) => values.map(|value| Number(value).to_string()).into(),
        Content::Statistics { finite, non_finite } => {
            let shown = finite.map_or(["-"; 3].map(String::from), |values| {
                values.map(|value| format!("{:.4}", Number(value)))
            });
            shown.into_iter().chain([non_finite.to_string()]).collect()
        }
    }
}

fn tensor_state(state: &TensorState) -> String {
    match state {
        TensorState::Same => "same".into(),
        TensorState::SameNorm => "the same norm".into(),
        TensorState::OnlyIn(side) => format!("only in the {}", wording::side(*side)),
        TensorState::DiffersInNorm(change) => format!("differs, in its norm by {:.2}", Number(*change)),
        TensorState::OtherForm(forms) => wording::change_of_form(forms),
        TensorState::Differs(None) => "differs".into(),
        TensorState::Differs(Some(distance)) => format!("differs by {:.2}", Number(*distance)),
        TensorState::DiffersInFiniteness => "differs in NaN or infinity".into(),
    }
}
