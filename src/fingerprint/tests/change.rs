//! The sums over a change, on the CPU.

use approx::assert_relative_eq;

use super::*;
use crate::fingerprint::change::BINS;
use crate::fingerprint::cpu::history::History;

#[test]
fn a_change_is_measured_alike_in_vectors_and_one_by_one() {
    let values = |seed: u64| -> Vec<f32> {
        let value = |index| {
            let draw = keys::mix(seed + index);
            ((draw % 7) as f32 - 3.0) * 2f32.powi((draw >> 8) as i32 % 32 - 15)
        };
        (0..2100).map(value).collect()
    };
    let (old, mut new) = (values(0), values(5000));
    // The second chunk cannot be summed in vectors.
    new[1500] = f32::INFINITY;
    let bin_ends: Vec<f64> = (1..BINS as i32).map(|bin| 2f64.powi(3 * bin - 39)).collect();
    for subject in [Subject::Gradient, Subject::Update] {
        let mut history = History::default();
        let [_, found] = [&old, &new].map(|values| {
            let view = TensorView { dtype: Dtype::Float32, shape: &[], bytes: bytemuck::cast_slice(values) };
            history.replace(Followed { name: "x", subject }, view)
        });
        let pairs = new.iter().zip(&old);
        let measured =
            pairs.clone().map(|(new, old)| if subject == Subject::Update { new - old } else { *new });
        let magnitudes = measured.filter(|value| value.is_finite()).map(|value| f64::from(value.abs()));
        let mut histogram = [0; BINS];
        for magnitude in magnitudes.clone() {
            histogram[bin_ends.partition_point(|&end| end <= magnitude)] += 1;
        }
        assert_eq!((found.histogram, found.max_abs), (histogram, magnitudes.clone().fold(0.0, f64::max)));
        assert_relative_eq!(found.magnitudes, magnitudes.clone().sum(), max_relative = 1e-5);
        assert_relative_eq!(found.squares, magnitudes.map(|value| value * value).sum(), max_relative = 1e-5);
        if subject == Subject::Gradient {
            let products = pairs.map(|(&new, &old)| f64::from(new) * f64::from(old));
            assert_eq!(found.sign_flips, products.clone().filter(|&product| product < 0.0).count() as u64);
            assert_relative_eq!(
                found.dot,
                products.filter(|product| product.is_finite()).sum(),
                max_relative = 1e-4
            );
        }
    }
}
