//! An error that is part of a result.

use std::fmt;
use std::sync::Arc;

/// What cut a run or a reading short. Unlike the error inside, it can be cloned into each rank's result.
#[derive(Clone, Debug)]
pub struct Failure(Arc<anyhow::Error>);

impl Failure {
    /// The typed error inside, if it is of this type.
    pub fn downcast_ref<E: std::error::Error + Send + Sync + 'static>(&self) -> Option<&E> {
        self.0.downcast_ref()
    }

    /// The same failure, with what it happened to in front.
    pub fn context(&self, context: impl fmt::Display) -> Self {
        anyhow::anyhow!("{context}, {self}").into()
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Arc::new(error.into()))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:#}", self.0)
    }
}
