//! Where the steps of console output come from.

/// What the user says about how to read another tool's log.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    pub step_from: Option<StepFrom>,
    /// Whether to keep every timing of a long log, since one may be compared.
    pub wants_costs: bool,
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

/// How the lines of console output have got their steps.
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
