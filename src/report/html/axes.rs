//! Where a step or a value lands in a drawing, and the ticks that say so.

use maud::{Markup, html};

use crate::log::Number;
use crate::trace::Trace;

pub const WIDTH: f64 = 960.0;
pub const LEFT: f64 = 132.0;
pub const RIGHT: f64 = WIDTH - 24.0;
pub const TOP: f64 = 20.0;

/// The horizontal axis, which all drawings share.
pub struct Steps {
    span: [u64; 2],
    onset: Option<u64>,
}

impl Steps {
    pub fn new(trace: &Trace, onset: Option<u64>) -> Option<Self> {
        let curves = trace.charts.iter().chain(&trace.heat).flat_map(|chart| &chart.curves);
        let steps = curves.flat_map(|(_, curve)| &curve.bins).flat_map(|bin| bin.steps);
        let span = [steps.clone().min()?, steps.max()?];
        let span = onset.map_or(span, |onset| [span[0].min(onset), span[1].max(onset)]);
        Some(Self { span, onset })
    }

    /// Each step has a width, and `within` goes from 0 to 1 across it.
    pub fn x(&self, step: u64, within: f64) -> f64 {
        let [first, last] = self.span;
        rounded(LEFT + (RIGHT - LEFT) * ((step - first) as f64 + within) / ((last - first) as f64 + 1.0))
    }

    /// The ticks under a drawing that ends at `bottom`, and the onset across it.
    pub fn draw(&self, bottom: f64) -> Markup {
        let steps =
            ticks(self.span.map(|step| step as f64), 8.0).into_iter().filter(|tick| tick.fract() == 0.0);
        html! {
            text.end x=(LEFT - 24.0) y=(bottom + 16.0) { "step" }
            @for step in steps.map(|tick| (tick as u64).clamp(self.span[0], self.span[1])) {
                text.middle x=(self.x(step, 0.5)) y=(bottom + 16.0) { (step) }
            }
            @if let Some(onset) = self.onset {
                @let x = self.x(onset, 0.0);
                @for class in ["halo", "onset"] {
                    line class=(class) x1=(x - 3.0) x2=(x - 3.0) y1=(TOP - 4.0) y2=(bottom) {}
                }
                text.label.middle x=(x.clamp(LEFT + 40.0, RIGHT - 40.0)) y=(TOP - 8.0) { "onset: step " (onset) }
            }
        }
    }
}

/// The vertical axis of one chart.
pub struct Values {
    /// In decades, if logarithmic.
    span: [f64; 2],
    is_logarithmic: bool,
    /// A logarithmic axis has no zero, so it gets a line of its own below the rest.
    has_zero: bool,
    bottom: f64,
}

impl Values {
    pub fn new(values: &[f64], is_logarithmic: bool, bottom: f64) -> Self {
        let span = |values: &mut dyn Iterator<Item = f64>| {
            values.fold([f64::INFINITY, f64::NEG_INFINITY], |[least, largest], value| {
                [least.min(value), largest.max(value)]
            })
        };
        let [least, largest] = span(&mut values.iter().map(|value| value.clamp(-1e300, 1e300)));
        // One exploded value would flatten all the others.
        let is_logarithmic = is_logarithmic || (least > 0.0 && largest > 100.0 * least);
        let has_zero = is_logarithmic && least <= 0.0;
        let span = match span(&mut values.iter().filter(|&&value| value > 0.0).map(|value| value.log10())) {
            [low, high] if is_logarithmic && low <= high => {
                let [low, high] = [low.floor(), high.ceil().max(low.floor() + 1.0)];
                [low - if has_zero { 0.15 * (high - low) } else { 0.0 }, high]
            }
            _ if is_logarithmic || least > largest => [-0.15, 1.0],
            _ => {
                let margin = (0.04 * (largest - least)).max(1e-6 * largest.abs()).max(1e-300);
                [least - margin, largest + margin]
            }
        };
        Self { span, is_logarithmic, has_zero, bottom }
    }

    pub fn y(&self, value: f64) -> f64 {
        let [low, high] = self.span;
        let position = if self.is_logarithmic { value.max(0.0).log10() } else { value };
        rounded(self.bottom - (self.bottom - TOP) * ((position - low) / (high - low)).clamp(0.0, 1.0))
    }

    pub fn draw(&self) -> Markup {
        let mut values = ticks(self.span, 5.0);
        if self.is_logarithmic {
            values = values
                .into_iter()
                .filter(|tick| tick.fract() == 0.0)
                .map(|decade| 10f64.powf(decade))
                .collect();
            values.retain(|&value| !self.has_zero || self.y(value) < self.bottom - 13.0);
            values.extend(self.has_zero.then_some(0.0));
        }
        html! {
            @for value in values {
                line.grid x1=(LEFT) x2=(RIGHT) y1=(self.y(value)) y2=(self.y(value)) {}
                text.end x=(LEFT - 8.0) y=(self.y(value) + 4.0) { (format!("{:.7}", Number(value))) }
            }
        }
    }
}

/// At most about `most` multiples of 1, 2 or 5 times a power of ten.
fn ticks([low, high]: [f64; 2], most: f64) -> Vec<f64> {
    let least = (high - low) / most;
    let power = 10f64.powf(least.log10().floor());
    let Some(gap) =
        [1.0, 2.0, 5.0, 10.0].map(|factor| factor * power).into_iter().find(|&gap| gap >= least && gap > 0.0)
    else {
        return vec![low];
    };
    let ticks = (0..=most as u32).map(|index| ((low / gap).ceil() + f64::from(index)) * gap + 0.0);
    ticks.take_while(|&tick| tick <= high).collect()
}

fn rounded(coordinate: f64) -> f64 {
    (coordinate * 10.0).round() / 10.0
}
