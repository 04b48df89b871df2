//! Whether two printed numbers are the same one.

use crate::compare::Tolerance;
use crate::log::import::{Point, Precision, Series, names};

/// With fewer digits, a number such as 0.5 is more likely exact than rounded; with more, it is a whole float64.
const ROUNDED_DIGITS: std::ops::Range<i32> = 3..15;
const FLOAT32_DIGITS: i32 = 9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Agreement {
    Equal,
    WithinTolerance,
    Different,
}

/// How finely two series can be compared.
pub struct Resolution {
    sides: [Precision; 2],
    /// Of the side that was printed with fewer digits than the other.
    rounded: Option<Precision>,
    /// The places that the format of only one side rounds to.
    fixed_decimals: Option<i32>,
    tolerance: Option<Tolerance>,
}

impl Resolution {
    pub fn new([reference, run]: [&Series; 2], tolerance: Option<Tolerance>) -> Self {
        let is_hash = names::is_hash(&reference.name) && reference.precision.decimals <= 0;
        let rounded =
            [(reference, run), (run, reference)].into_iter().find(|(coarse, fine)| is_rounded(coarse, fine));
        Self {
            sides: [reference.precision, run.precision],
            rounded: rounded.map(|(coarse, _)| coarse.precision),
            fixed_decimals: reference.fixed_decimals.xor(run.fixed_decimals),
            tolerance: tolerance.filter(|_| !is_hash),
        }
    }

    pub fn is_rounded(&self) -> bool {
        self.rounded.is_some() || self.fixed_decimals.is_some()
    }

    pub fn judge(&self, sides: [Point; 2]) -> Agreement {
        let [reference, run] = sides.map(|point| point.value);
        if reference == run && sides[0].excess.zip(sides[1].excess).is_some_and(|(old, new)| old != new) {
            return Agreement::Different;
        }
        if reference == run || (reference.is_nan() && run.is_nan()) {
            return Agreement::Equal;
        }
        if !reference.is_finite() || !run.is_finite() {
            return Agreement::Different;
        }
        let distance = (run - reference).abs();
        let has_float32 = self.sides.iter().any(|side| side.is_float32);
        let magnitude = reference.abs().max(run.abs());
        let representation =
            magnitude * if has_float32 { f64::from(f32::EPSILON) / 2.0 } else { 2.0 * f64::EPSILON };
        let quanta = [
            self.rounded.map(|coarse| coarse.quantum(magnitude)),
            self.fixed_decimals.map(|decimals| 10f64.powi(-decimals)),
        ];
        let is_rounded =
            quanta.into_iter().flatten().any(|quantum| distance <= quantum / 2.0 + representation);
        let is_float32 = self.is_float32_of(0, reference, run) || self.is_float32_of(1, run, reference);
        match self.tolerance {
            _ if is_rounded || is_float32 => Agreement::Equal,
            Some(tolerance) if tolerance.allows(distance, reference.abs(), 1) => Agreement::WithinTolerance,
            _ => Agreement::Different,
        }
    }

    /// Whether `exact`, of this side, is `other` as a float32: 0.1 is 0.10000000149011612 there.
    fn is_float32_of(&self, side: usize, exact: f64, other: f64) -> bool {
        let (own, others) = (self.sides[side], self.sides[1 - side]);
        let was_narrowed =
            own.is_float32 || (own.digits >= ROUNDED_DIGITS.end && others.digits <= FLOAT32_DIGITS);
        was_narrowed && f64::from(other as f32) == exact
    }
}

/// One value with more digits is a difference; most values with more digits are another way to print.
fn is_rounded(coarse: &Series, fine: &Series) -> bool {
    let precision = coarse.precision;
    let is_finer = |value: &f64| {
        let units = value / precision.quantum(*value);
        (units - units.round()).abs() > 1e-6 + 4.0 * f64::EPSILON * units.abs()
    };
    let values = fine.points.iter().map(|point| point.value).filter(|value| value.is_finite());
    coarse.fixed_decimals.is_none()
        && precision.decimals > 0
        && ROUNDED_DIGITS.contains(&precision.digits)
        && 2 * values.clone().filter(is_finer).count() > values.count()
}
