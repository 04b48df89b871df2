//! The tokens of calls and of steps, as Python classes.

use pyo3::prelude::*;
use samerun::compare::{Options, hold_sampler, share_sampled};
use samerun::log::tokens::{self, Output, Sketch};
use samerun::record::tokens::{Batch, Call, Column};

use crate::tensor::from_name;
use crate::to_python;

/// A `tokens.batches.Batch`.
#[derive(FromPyObject)]
struct GivenBatch {
    ids: Vec<u32>,
    length: usize,
    mask: Option<Vec<bool>>,
    positions: Option<Vec<i64>>,
    padding: Option<u32>,
}

/// An output's name, width and dtype, whether it is routed, and some places with their sketches.
type GivenColumn = (String, u64, String, bool, Vec<usize>, Vec<Sketch>);

#[pyclass(frozen)]
pub struct TokenCall(Call);

#[pymethods]
impl TokenCall {
    #[new]
    fn new(batch: GivenBatch, outputs: usize, is_wide: bool, room: usize) -> PyResult<Self> {
        let GivenBatch { ids, length, mask, positions, padding } = batch;
        Call::new(&Batch { ids, length, mask, positions, padding }, outputs, is_wide, room)
            .map(Self)
            .map_err(to_python)
    }

    fn chosen(&self) -> Vec<usize> {
        self.0.chosen.clone()
    }

    fn has_decoded(&self) -> bool {
        self.0.has_decoded()
    }

    fn sequence_count(&self) -> usize {
        self.0.sequence_count()
    }

    fn finish(
        &self,
        tables: [Vec<GivenColumn>; 3],
        next: Vec<Vec<(u32, f32)>>,
        without_rows: Vec<String>,
    ) -> PyResult<Tokens> {
        let column = |(name, width, dtype, is_routed, places, sketches): GivenColumn| {
            Ok(Column {
                output: Output { name, width, dtype: from_name(&dtype)?, is_routed },
                places,
                sketches,
            })
        };
        let [modules, ends, pooled] = tables.map(|table| {
            table.into_iter().map(column).collect::<anyhow::Result<Vec<_>>>().map_err(to_python)
        });
        let mut tokens = self.0.finish([&modules?, &ends?, &pooled?], &next);
        tokens.without_rows.extend(without_rows);
        Ok(Tokens(tokens))
    }
}

#[pyclass]
pub struct Tokens(tokens::Tokens);

#[pymethods]
impl Tokens {
    #[new]
    #[pyo3(signature = (json=None))]
    fn new(json: Option<&str>) -> PyResult<Self> {
        let tokens = json.map(serde_json::from_str).transpose().map_err(|error| to_python(error.into()))?;
        Ok(Self(tokens.unwrap_or_default()))
    }

    #[pyo3(signature = (other, steps=1))]
    fn add(&mut self, other: PyRef<Self>, steps: usize) {
        self.0.add(&other.0, steps);
    }

    fn to_json(&self) -> PyResult<String> {
        serde_json::to_string(&self.0).map_err(|error| to_python(error.into()))
    }

    fn share_in(&self, sampler: PyRef<Self>) -> f64 {
        share_sampled(&self.0, &sampler.0)
    }

    /// Returns what the rows have shown, as JSON.
    fn hold_to(&self, sampler: PyRef<Self>, of_products: f64, ignore: Vec<String>) -> PyResult<String> {
        let hold = || {
            let ignore = ignore.iter().map(|pattern| pattern.parse()).collect::<anyhow::Result<_>>()?;
            let options = Options { ignore, ..Options::default() };
            Ok(serde_json::to_string(&hold_sampler([&self.0, &sampler.0], of_products, &options))?)
        };
        hold().map_err(to_python)
    }
}
