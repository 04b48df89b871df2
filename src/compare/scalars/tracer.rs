//! Follows a comparison of scalars for the HTML page.

use super::agreement::{Agreement, Resolution};
use super::pairing::Pair;
use super::steps::StepPairing;
use crate::log::import::UNDATED;
use crate::trace::{Chart, Content, Label, Layer, Subject, Trace};
use crate::verdict::{Side, StepRange};

/// The first pair is the loss, if there is one. `heat` has the differences of all.
pub fn trace(pairs: &[Pair], heat: Chart, onset: Option<u64>) -> Trace {
    let mut layers = Vec::new();
    for pair in pairs.iter().filter(|_| onset.is_some()) {
        let (series, resolution) = (pair.sides[0], Resolution::new(pair.sides, None));
        StepPairing::new(StepRange::default(), true).pair(pair, |points| {
            layers.extend((Some(points[0].step) == onset).then(|| Layer {
                phase: series.phase,
                microbatch: None,
                name: series.name.clone(),
                content: Content::Metric(points.map(|point| point.value)),
                stands_out: resolution.judge(points) != Agreement::Equal,
            }));
        });
    }
    let mut charts = Vec::new();
    if let Some(&Pair { sides, .. }) = pairs.first() {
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
