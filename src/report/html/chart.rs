//! Curves over the steps. The second is dashed, so that no colour is needed to tell them apart.

use maud::{Markup, html};

use super::axes::{Steps, TOP, Values, WIDTH};
use super::labels;
use crate::trace::{Bin, Chart, Curve};

const BOTTOM: f64 = 150.0;

pub fn draw(chart: &Chart, steps: &Steps) -> Markup {
    let bins = chart.curves.iter().flat_map(|(_, curve)| &curve.bins).chain(&chart.noise.bins);
    let finite: Vec<_> = bins.clone().flat_map(|bin| bin.values).filter(|value| value.is_finite()).collect();
    let values = Values::new(&finite, labels::is_logarithmic(&chart.subject), BOTTOM);
    let crosses: String = bins
        .clone()
        .filter(|bin| bin.has_non_finite)
        .map(|bin| cross(steps.x(bin.steps[0], 0.5), TOP + 4.0))
        .collect();
    html! {
        h2 { (labels::title(&chart.subject)) @if chart.raised_the_alarm { span.alarm { " ▲ raised the alarm" } } }
        p.legend {
            @for (index, (name, _)) in chart.curves.iter().enumerate().filter(|_| chart.curves.len() > 1) {
                span { svg { path class={ "curve" (index % 2) } d="M1 6H25" {} } (labels::curve(name)) }
            }
            @if !chart.noise.bins.is_empty() { span { svg { path.noise d="M1 1H25V11H1Z" {} } "what noise allows the gradients" } }
            @if !crosses.is_empty() { span { svg { path.cross d=(cross(18.0, 6.0)) {} } "NaN or infinity" } }
            @if bins.clone().any(|bin| bin.steps[0] != bin.steps[1]) { span { "Each point spans the least to the largest of several steps." } }
        }
        figure {
            svg viewBox={ "0 0 " (WIDTH) " " (BOTTOM + 22.0) } role="img" aria-label=(labels::title(&chart.subject)) {
                (values.draw())
                (steps.draw(BOTTOM))
                @if !chart.noise.bins.is_empty() { path.noise d=(area_below(&chart.noise, steps, &values)) {} }
                @for (index, (_, curve)) in chart.curves.iter().enumerate() {
                    @let [line, band] = paths(curve, steps, &values);
                    path class={ "band" (index % 2) } d=(band) {}
                    path class={ "curve" (index % 2) } d=(line) {}
                }
                path.cross d=(crosses) {}
            }
        }
    }
}

/// The line through each bin's largest value, and the band down to its least.
fn paths(curve: &Curve, steps: &Steps, values: &Values) -> [String; 2] {
    let point =
        |bin: &Bin, end: usize| format!("{} {} ", steps.x(bin.steps[0], 0.5), values.y(bin.values[end]));
    let (mut line, mut band) = (String::new(), String::new());
    for stretch in curve.bins.split(|bin| bin.values[0].is_nan()).filter(|stretch| !stretch.is_empty()) {
        let upper: String = stretch.iter().map(|bin| point(bin, 1)).collect();
        let lower: String = stretch.iter().rev().map(|bin| point(bin, 0)).collect();
        line += &format!("M{upper}{}", if stretch.len() == 1 { "m-2 0h4" } else { "" });
        band += &format!("M{upper}{lower}Z");
    }
    [line, band]
}

fn area_below(curve: &Curve, steps: &Steps, values: &Values) -> String {
    let x = |bin: &Bin| steps.x(bin.steps[0], 0.5);
    let upper: String =
        curve.bins.iter().map(|bin| format!("{} {} ", x(bin), values.y(bin.values[1]))).collect();
    format!("M{} {BOTTOM} {upper}V{BOTTOM}Z", curve.bins.first().map_or(0.0, x))
}

fn cross(x: f64, y: f64) -> String {
    format!("M{x} {y}m-4 -4l8 8m0 -8l-8 8")
}
