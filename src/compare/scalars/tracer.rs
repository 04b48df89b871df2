//! Follows a comparison of scalars for the HTML page.

use crate::log::import::{Series, UNDATED};
use crate::trace::{Chart, Content, Label, Layer, Subject, Trace, relative_difference};
use crate::verdict::Side;

/// One metric on both sides. Each step has both values, and whether they agree.
pub struct Course<'a> {
    pub sides: [&'a Series; 2],
    pub steps: Vec<(u64, [f64; 2], bool)>,
}

/// The first course is the loss, if there is one.
pub fn trace(courses: &[Course], onset: Option<u64>) -> Trace {
    let (mut heat, mut layers) = (Chart::new(Subject::DifferenceOfMetrics), Vec::new());
    for Course { sides: [series, _], steps } in courses {
        for &(step, [old, new], agree) in steps {
            if step != UNDATED {
                let difference = if agree { 0.0 } else { relative_difference(old, new) };
                heat.push(Label::Name(series.name.clone()), step, difference);
            }
            if Some(step) == onset {
                layers.push(Layer {
                    phase: series.phase,
                    microbatch: None,
                    name: series.name.clone(),
                    content: Content::Metric([old, new]),
                    stands_out: !agree,
                });
            }
        }
    }
    let mut charts = Vec::new();
    if let Some(Course { sides, .. }) = courses.first() {
        let name = &sides[0].name;
        let mut values = Chart::new(Subject::Metric(name.clone()));
        for (side, series) in Side::BOTH.into_iter().zip(sides) {
            for point in series.latest().filter(|point| point.step != UNDATED) {
                values.push(Label::Side(side), point.step, point.value);
            }
        }
        let mut difference = Chart::new(Subject::DifferenceOfMetric(name.clone()));
        let label = Label::Name(name.clone());
        difference.curves.extend(heat.curves.iter().find(|(known, _)| *known == label).cloned());
        charts = vec![values, difference];
    }
    Trace { charts, heat: Some(heat), layers }
}
