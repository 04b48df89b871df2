//! Follows a comparison of scalars for the HTML page.

use crate::log::Number;
use crate::log::import::{Series, UNDATED};
use crate::trace::{Chart, Layer, Layers, Trace, relative_difference};

/// One metric on both sides. Each step has both values, and whether they agree.
pub struct Course<'a> {
    pub sides: [&'a Series; 2],
    pub steps: Vec<(u64, [f64; 2], bool)>,
}

/// The first course is the loss, if there is one.
pub fn trace(courses: &[Course], onset: Option<u64>) -> Trace {
    let mut heat = Chart::new("Where they differ: the relative difference of each metric", true);
    let mut layers = Layers { columns: vec!["Reference", "Run"], rows: Vec::new() };
    for Course { sides: [series, _], steps } in courses {
        for &(step, [old, new], agree) in steps {
            if step != UNDATED {
                heat.push(&series.name, step, if agree { 0.0 } else { relative_difference(old, new) });
            }
            if Some(step) == onset {
                let cells = [old, new].map(|value| Number(value).to_string()).into();
                let name = series.name.clone();
                layers.rows.push(Layer {
                    phase: series.phase,
                    microbatch: None,
                    name,
                    cells,
                    stands_out: !agree,
                });
            }
        }
    }
    let charts = courses.iter().take(1).flat_map(|Course { sides, .. }| {
        let name = &sides[0].name;
        let (mut values, mut distance) =
            (Chart::new(name, false), Chart::new(format!("Relative difference of {name}"), true));
        for (side, series) in ["reference", "run"].into_iter().zip(sides) {
            series
                .latest()
                .filter(|point| point.step != UNDATED)
                .for_each(|point| values.push(side, point.step, point.value));
        }
        distance.curves.extend(heat.curves.iter().find(|(known, _)| known == name).cloned());
        [values, distance]
    });
    Trace { charts: charts.collect(), heat, layers }
}
