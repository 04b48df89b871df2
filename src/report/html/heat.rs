//! The map of steps by groups. Its levels differ in lightness, which needs no colour vision.

use maud::{Markup, html};

use super::axes::{LEFT, RIGHT, Steps, TOP, WIDTH};
use super::labels;
use crate::trace::{Bin, Chart};

const ROW: f64 = 18.0;
const LONGEST_LABEL: usize = 17;
/// The largest value of each level, and its name.
const LEVELS: [(f64, &str); 6] = [
    (0.0, "none"),
    (1e-5, "up to 1e-5"),
    (1e-3, "1e-3"),
    (1e-1, "0.1"),
    (10.0, "10"),
    (f64::INFINITY, "more, or not finite"),
];

pub fn draw(chart: &Chart, steps: &Steps) -> Markup {
    let bottom = TOP + ROW * chart.curves.len() as f64;
    html! {
        h2 { (labels::title(&chart.subject)) }
        p.legend {
            @for (level, (_, name)) in LEVELS.iter().enumerate() {
                span { svg { rect class={ "heat" (level) } width="26" height="12" {} } (name) }
            }
        }
        figure {
            svg #heat viewBox={ "0 0 " (WIDTH) " " (bottom + 22.0) } role="img" aria-label=(labels::title(&chart.subject)) {
                @for (row, (name, curve)) in chart.curves.iter().enumerate() {
                    @let y = TOP + ROW * row as f64;
                    text.end.name x=(LEFT - 8.0) y=(y + 12.0) { title { (labels::curve(name)) } (shortened(&labels::curve(name))) }
                    g.heat {
                        @for (level, from, to) in stretches(&curve.bins, steps) {
                            rect class={ "heat" (level) } x=(from) y=(y) width=(format!("{:.1}", to - from)) height=(ROW - 2.0) {}
                        }
                    }
                }
                (steps.draw(bottom))
            }
        }
    }
}

fn level(bin: &Bin) -> usize {
    let found = LEVELS.iter().position(|&(most, _)| bin.values[1] <= most && !bin.has_non_finite);
    found.unwrap_or(LEVELS.len() - 1)
}

/// Each run of one level, from its first step to the next run. The strongest come last, and so lie on top.
fn stretches(bins: &[Bin], steps: &Steps) -> Vec<(usize, f64, f64)> {
    let runs: Vec<_> = bins.chunk_by(|a, b| level(a) == level(b)).collect();
    let stretch = |(index, run): (usize, &&[Bin])| {
        let from = steps.x(run[0].steps[0], 0.0).min(RIGHT - 3.0);
        let to = runs
            .get(index + 1)
            .map_or(steps.x(run[run.len() - 1].steps[1], 1.0), |next| steps.x(next[0].steps[0], 0.0));
        (level(&run[0]), from, to.max(from + 3.0))
    };
    let mut stretches: Vec<_> = runs.iter().enumerate().map(stretch).collect();
    stretches.sort_by_key(|&(level, ..)| level);
    stretches
}

/// The end of a long name tells it from its neighbours.
fn shortened(name: &str) -> String {
    let name: Vec<_> = name.chars().collect();
    let cut = name.len().saturating_sub(LONGEST_LABEL);
    (cut > 0).then_some(&'…').into_iter().chain(&name[cut..]).collect()
}
