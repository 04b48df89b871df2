//! Where the steps of another tool's log come from.

use super::names;

/// What the user says about how to read another tool's log.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    pub step_from: Option<StepFrom>,
    /// Whether to keep every timing of a long log, since one may be compared.
    pub wants_costs: bool,
}

impl Hints {
    /// How good a name this is for the step. The one that the user has given is 0, and higher is worse.
    pub(super) fn step_rank(&self, name: &str) -> Option<usize> {
        let wanted = self.step_from.as_ref().and_then(StepFrom::field);
        let is_wanted = wanted.is_some_and(|wanted| names::normal(wanted) == names::normal(name));
        if is_wanted { Some(0) } else { names::step_rank(name).map(|rank| rank + 1) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum StepFrom {
    Order,
    Field(String),
}

impl From<String> for StepFrom {
    fn from(name: String) -> Self {
        if name == "order" { Self::Order } else { Self::Field(name) }
    }
}

impl StepFrom {
    pub(super) fn field(&self) -> Option<&str> {
        if let Self::Field(name) = self { Some(name) } else { None }
    }
}

/// How lines or rows have got their steps.
#[derive(Clone, Debug, PartialEq)]
pub struct Numbering {
    pub source: StepSource,
    /// The counter starts again in each epoch, and the steps count on.
    pub through_epochs: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StepSource {
    /// It has a usual name for a step, or the user has named it.
    Field(String),
    /// Such as `12/100`.
    Fraction,
    /// A number that counts up, and its name if it has one.
    Counter(Option<String>),
    Order,
}

impl Numbering {
    /// Whether the steps are not simply those that the log names.
    pub fn is_inferred(&self) -> bool {
        self.through_epochs || matches!(self.source, StepSource::Counter(_) | StepSource::Order)
    }
}
