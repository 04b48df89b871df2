//! Tensors that hold the same values under other names, or cut or turned otherwise.

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Paired {
    pub reference: Vec<String>,
    pub run: Vec<String>,
    /// Whether both sides are keyed by the same indices. If not, only their norms can be compared.
    pub has_indices: bool,
}

impl Paired {
    /// Whether names alone would have made this pair.
    pub fn is_plain(&self) -> bool {
        self.reference == self.run && self.has_indices
    }

    /// The name under which it is compared. A reference's shards go by the name of their whole.
    pub fn name(&self) -> String {
        match &self.run[..] {
            [whole] if self.reference.len() > 1 && self.reference[0].contains('@') => whole.clone(),
            _ => self.reference.join("+"),
        }
    }
}
