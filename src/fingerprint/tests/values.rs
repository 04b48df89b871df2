//! The statistics, and the distances that sketches give.

use approx::assert_abs_diff_eq;

use super::*;

/// Estimate over truth, sorted, for 400 tensors of `count` values changed by `change`.
fn estimate_ratios(count: usize, change: impl Fn(u64, &mut [f32])) -> Vec<f64> {
    let mut ratios: Vec<f64> = (0..400)
        .map(|seed| {
            let before = uniform(seed, count);
            let mut after = before.clone();
            change(seed, &mut after);
            let truth = before.iter().zip(&after).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt();
            let stored = |values: &[f32]| of_f32(values).rounded_to_f32().values;
            Distance::between(&stored(&before), &stored(&after)).absolute / truth
        })
        .collect();
    ratios.sort_by(f64::total_cmp);
    ratios
}

#[test]
fn the_sketch_sizes_differences_within_a_factor_of_two() {
    let perturb = |stride: usize, size: f32| {
        move |seed: u64, values: &mut [f32]| {
            let noise = uniform(!seed, values.len());
            (seed as usize % stride..values.len()).step_by(stride).for_each(|i| values[i] += size * noise[i]);
        }
    };
    let cases = [(50_000, 1, 1e-6), (50_000, 1, 1.0), (1024, 16, 0.1), (1024, 17, 0.1), (65_536, 1024, 0.1)];
    for (count, stride, size) in cases {
        let ratios = estimate_ratios(count, perturb(stride, size));
        let (low, high) = (ratios[4], ratios[395]);
        println!("every {stride} of {count} changed by {size}: {low:.2} to {high:.2}");
        assert!(low > 0.5 && high < 1.6, "every {stride} of {count}: {low} to {high}");
    }
}

#[test]
fn swapped_values_and_rows_never_look_like_rounding() {
    let swap_values = |seed: u64, values: &mut [f32]| values.swap(seed as usize, seed as usize + 1024);
    let swap_rows = |seed: u64, values: &mut [f32]| {
        let (i, j) = (seed as usize % 20, 20 + seed as usize / 20);
        (0..1024).for_each(|column| values.swap(i * 1024 + column, j * 1024 + column));
    };
    assert!(estimate_ratios(2048, swap_values)[0] > 1e-4);
    assert!(estimate_ratios(40 * 1024, swap_rows)[0] > 1e-4);
}

#[test]
fn faults_and_masks_do_not_drown_the_statistics() {
    let mut values = uniform(1, 4096);
    values[..4].copy_from_slice(&[f32::NAN, f32::NEG_INFINITY, 3e38, -3e38]);
    let faulty = of_f32(&values).values;
    assert_eq!((faulty.nan, faulty.infinite, faulty.max), (1, 1, f64::from(3e38f32)));
    assert_abs_diff_eq!(faulty.norm() / 3e38, 2f64.sqrt(), epsilon = 1e-6);

    let masked = |scale: f32| {
        let scores = uniform(2, 4096).into_iter().enumerate();
        of_f32(&scores.map(|(i, score)| if i % 2 == 0 { -1e9 } else { scale * score }).collect::<Vec<_>>())
            .values
    };
    assert_abs_diff_eq!(Distance::between(&masked(1.0), &masked(1.001)).relative(), 1e-3, epsilon = 5e-4);

    let extreme =
        |value: f64| Fingerprint::of(Dtype::Float64, bytemuck::cast_slice(&[value; 4])).norm() / value;
    assert_eq!((extreme(1e300), extreme(1e-300)), (2.0, 2.0));
}

#[test]
fn statistics_leave_out_what_is_not_finite() {
    let tensor = of_f32(&[-7.0, 1.0, f32::NAN, 3.0, 5.0, f32::INFINITY]);
    assert_eq!((tensor.values.max_abs(), tensor.values.non_finite(), tensor.values.mean(6)), (7.0, 2, 0.5));
    assert!(tensor.same_bits(&tensor.rounded_to_f32()) && !tensor.same_bits(&of_f32(&[-7.0])));
}

#[test]
fn a_distance_holds_across_the_bands_and_against_zeros() {
    let distance = |old: &[f32], new: &[f32]| Distance::between(&of_f32(old).values, &of_f32(new).values);
    assert!(distance(&[8191.5], &[8192.5]).absolute < 1.5);
    assert!(distance(&[9000.0], &[-9000.0]).relative() > 1.5);
    assert_eq!(
        [distance(&[0.0], &[-0.0]).relative(), distance(&[0.0], &[1.0]).relative()],
        [0.0, f64::INFINITY]
    );
    assert_eq!(Distance { absolute: f64::INFINITY, reference_norm: f64::INFINITY }.relative(), f64::INFINITY);
}
