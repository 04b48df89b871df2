//! Each run's error against float64 along the model, with the place at which precision is lost.

use maud::{Markup, html};

use super::axes::{LEFT, RIGHT, TOP, Values, WIDTH};
use crate::report::escape::plain;

const BOTTOM: f64 = 190.0;
const TITLE: &str = "The error against float64, along the model";

/// `errors` holds the old run's outputs and the new one's. The new one's set the order.
pub fn draw([old, new]: &[Vec<(String, f64)>; 2], marked: Option<&str>) -> Markup {
    let finite: Vec<_> =
        old.iter().chain(new).map(|(_, error)| *error).filter(|error| error.is_finite()).collect();
    let values = Values::new(&finite, true, BOTTOM);
    let place = |name: &str| new.iter().position(|(own, _)| own == name);
    let x = |index: usize| (LEFT + (RIGHT - LEFT) * (index as f64 + 0.5) / new.len() as f64).round();
    let path = |outputs: &[(String, f64)]| {
        let points = outputs
            .iter()
            .filter_map(|(name, error)| Some(format!("{} {} ", x(place(name)?), values.y(*error))));
        format!("M{}", points.collect::<String>())
    };
    html! {
        @if let (Some((first, _)), Some((last, _))) = (new.first(), new.last()) {
            h2 { (TITLE) }
            @if !old.is_empty() {
                p.legend {
                    span { svg { path.curve0 d="M1 6H25" {} } "new" }
                    span { svg { path.curve1 d="M1 6H25" {} } "old" }
                }
            }
            figure {
                svg viewBox={ "0 0 " (WIDTH) " " (BOTTOM + 22.0) } role="img" aria-label=(TITLE) {
                    (values.draw())
                    text x=(LEFT) y=(BOTTOM + 16.0) { (plain(first)) }
                    text.end x=(RIGHT) y=(BOTTOM + 16.0) { (plain(last)) }
                    path.curve0 d=(path(new)) {}
                    @if !old.is_empty() { path.curve1 d=(path(old)) {} }
                    @if let Some((name, index)) = marked.and_then(|name| Some((name, place(name)?))) {
                        line.onset x1=(x(index)) x2=(x(index)) y1=(TOP - 4.0) y2=(BOTTOM) {}
                        text.label.middle x=(x(index).clamp(LEFT + 80.0, RIGHT - 80.0)) y=(TOP - 8.0) { (plain(name)) }
                    }
                }
            }
        }
    }
}
