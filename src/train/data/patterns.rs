//! Built-in data for the classifiers: each class is a fixed pattern under fresh noise.

use anyhow::Result;
use tch::Tensor;

use super::Batch;
use crate::train::random::Stream;

/// Few enough to learn in a short run, however many the model could tell apart.
const MOST_CLASSES: i64 = 10;
/// An image's pattern is a grid of this many cells a side, coarse enough to survive pooling.
const GRID: i64 = 4;

pub struct Patterns {
    stream: Stream,
    name: &'static str,
    shape: Vec<i64>,
    classes: u64,
    /// For each value of a sample, the cell of the pattern that it shows.
    cells: Vec<u64>,
}

impl Patterns {
    pub fn sequences(stream: Stream, shape @ [length, features]: [i64; 2], classes: i64) -> Self {
        Self::new(stream, "sequences", &shape, classes, (0..length * features).map(|index| index % features))
    }

    pub fn images(stream: Stream, shape @ [channels, size, _]: [i64; 3], classes: i64) -> Self {
        let cell = |index: i64| {
            (index / (size * size) * GRID + index / size % size * GRID / size) * GRID
                + index % size * GRID / size
        };
        Self::new(stream, "images", &shape, classes, (0..channels * size * size).map(cell))
    }

    fn new(
        stream: Stream,
        name: &'static str,
        shape: &[i64],
        classes: i64,
        cells: impl Iterator<Item = i64>,
    ) -> Self {
        let (classes, cells) = (classes.min(MOST_CLASSES) as u64, cells.map(i64::unsigned_abs).collect());
        Self { stream, name, shape: shape.into(), classes, cells }
    }

    pub fn batch(&self, indices: &[u64], relabel: impl Fn(u64, i64, u64) -> i64) -> Result<Batch> {
        let (mut values, mut labels) = (Vec::new(), Vec::new());
        for &index in indices {
            let noise = self.stream.named("samples").at(index);
            let class = noise.below(self.classes);
            let pattern = self.stream.named("patterns").at(class);
            values.extend(
                (0..)
                    .zip(&self.cells)
                    .map(|(place, &cell)| 0.5 * pattern.at(cell).normal() + noise.at(place).normal()),
            );
            labels.push(relabel(labels.len() as u64, class as i64, self.classes));
        }
        Ok(Batch {
            input_name: self.name,
            inputs: Tensor::f_from_slice(&values)?
                .f_view(&[&[indices.len() as i64], &self.shape[..]].concat()[..])?,
            labels: Tensor::f_from_slice(&labels)?,
            tokens: vec![1; indices.len()],
            loss_tokens: vec![1; indices.len()],
        })
    }
}
