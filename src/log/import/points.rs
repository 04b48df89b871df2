//! The numbers of one metric. Those of a long run wait in a temporary file, so that memory stays flat.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

const BLOCK: usize = 2048;

/// All series share one file, since a log may have more of them than a process may open. It goes with the last one.
static FILE: Mutex<Weak<File>> = Mutex::new(Weak::new());

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub step: u64,
    pub value: f64,
    /// What an integer that is too large for a float has over `value`.
    pub excess: Option<i32>,
}

impl std::fmt::Display for Point {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.excess {
            Some(excess) => (self.value as i128 + i128::from(excess)).fmt(formatter),
            None => crate::log::Number(self.value).fmt(formatter),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Points {
    blocks: Vec<Block>,
    /// Those after the last block.
    recent: Vec<Point>,
}

impl Points {
    pub fn push(&mut self, point: Point) {
        // Without room for a temporary file, the points stay in memory.
        if self.recent.len() == BLOCK
            && let Ok(block) = Block::write(&self.recent)
        {
            self.blocks.push(block);
            self.recent.clear();
        }
        self.recent.push(point);
    }

    pub fn iter(&self) -> impl Iterator<Item = Point> + Clone {
        self.blocks.iter().flat_map(Block::read).chain(self.recent.iter().copied())
    }

    pub fn len(&self) -> usize {
        self.blocks.len() * BLOCK + self.recent.len()
    }

    pub fn is_empty(&self) -> bool {
        self.recent.is_empty()
    }

    pub fn first(&self) -> Option<Point> {
        self.iter().next()
    }

    pub fn last(&self) -> Option<Point> {
        self.recent.last().copied()
    }

    pub fn retain(&mut self, keeps: impl FnMut(&Point) -> bool) {
        *self = self.iter().filter(keeps).collect();
    }

    pub fn renumber(&mut self, mut step_of: impl FnMut(u64) -> u64) {
        *self = self.iter().map(|point| Point { step: step_of(point.step), ..point }).collect();
    }

    /// Keeps the order within a step. Only a series that a restart has set back is held in memory for this.
    pub fn sort_by_step(&mut self) {
        if !self.iter().is_sorted_by_key(|point| point.step) {
            let mut points: Vec<_> = self.iter().collect();
            points.sort_by_key(|point| point.step);
            *self = points.into_iter().collect();
        }
    }
}

impl FromIterator<Point> for Points {
    fn from_iter<I: IntoIterator<Item = Point>>(all: I) -> Self {
        let mut points = Self::default();
        all.into_iter().for_each(|point| points.push(point));
        points
    }
}

#[derive(Clone, Debug)]
struct Block {
    file: Arc<File>,
    offset: u64,
}

impl Block {
    fn write(points: &[Point]) -> io::Result<Self> {
        let mut shared = FILE.lock().unwrap_or_else(PoisonError::into_inner);
        let mut file = shared.upgrade().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok)?;
        *shared = Arc::downgrade(&file);
        let words = |point: &Point| {
            [point.step, point.value.to_bits(), point.excess.map_or(i64::MIN, i64::from) as u64]
        };
        let offset = file.seek(SeekFrom::End(0))?;
        file.write_all(bytemuck::cast_slice(&points.iter().map(words).collect::<Vec<_>>()))?;
        Ok(Self { file, offset })
    }

    fn read(&self) -> impl Iterator<Item = Point> + Clone {
        let mut words = vec![[0u64; 3]; BLOCK];
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(&mut words), self.offset)
            .expect("a file without a name keeps what was written to it");
        words.into_iter().map(|[step, value, excess]| Point {
            step,
            value: f64::from_bits(value),
            excess: i32::try_from(excess as i64).ok(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_series_come_back_whole_and_keep_one_block_in_memory() {
        let point = |step: u64| Point {
            step,
            value: 1.0 / (step + 1) as f64,
            excess: [None, Some(-7), Some(i32::MAX)][step as usize % 3],
        };
        for count in [0, BLOCK, BLOCK + 1, 3 * BLOCK, 5 * BLOCK + 17].map(|count| count as u64) {
            let (mut rising, mut falling) = (Points::default(), Points::default());
            for step in 0..count {
                rising.push(point(step));
                falling.push(point(count - 1 - step));
            }
            falling.sort_by_step();
            for points in [rising, falling] {
                assert!(points.iter().eq((0..count).map(point)) && points.recent.len() <= BLOCK);
                assert_eq!((points.len() as u64, points.last()), (count, count.checked_sub(1).map(point)));
            }
        }
    }
}
