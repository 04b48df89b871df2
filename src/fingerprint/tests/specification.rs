//! The reference against its definition and the committed vectors.

use serde_json::Value;

use super::*;

fn describe(dtype: Dtype, length: usize, mask: u8) -> Value {
    let Fingerprint { bits, values } = Fingerprint::reference(dtype, &noise(0, length, mask));
    let tag = Fingerprint { bits, values }.tag();
    let mut set = Fingerprint::default();
    set.absorb("layer.weight", &Fingerprint { bits, values });
    let words = [bits.digest, bits.sum, bits.weighted, bits.squares, set.bits.digest];
    json!({
        "dtype": dtype, "bytes": length, "mask": mask, "tag": tag,
        "digest_sum_weighted_squares_set": words.map(|word| format!("{word:016x}")),
        "min": values.min, "max": values.max, "sum": values.sum, "nan": values.nan, "infinite": values.infinite,
        "norms": [values.ordinary.norm, values.large.norm], "sketch": values.ordinary.sketch,
        "first_of_large_and_set_sketch": [values.large.sketch[0], set.values.ordinary.sketch[0]],
    })
}

#[test]
fn the_reference_gives_the_committed_vectors() {
    let vectors = include_str!("../../../tests/data/fingerprint-vectors.jsonl");
    let mut covered = Vec::new();
    for line in vectors.lines() {
        let vector: Value = serde_json::from_str(line).unwrap();
        let dtype: Dtype = serde_json::from_value(vector["dtype"].clone()).unwrap();
        let (length, mask) = (vector["bytes"].as_u64().unwrap(), vector["mask"].as_u64().unwrap());
        let computed = describe(dtype, length as usize, mask as u8);
        for (field, expected) in vector.as_object().unwrap() {
            assert_json_close(&computed[field], expected, &format!("{field} of {length} bytes of {dtype}"));
        }
        covered.push(dtype);
    }
    assert!(dtypes().all(|dtype| covered.contains(&dtype)));
}

fn assert_json_close(computed: &Value, expected: &Value, context: &str) {
    match (computed, expected) {
        (Value::Array(computed), Value::Array(expected)) => {
            assert_eq!(computed.len(), expected.len(), "{context}");
            computed.iter().zip(expected).for_each(|(a, b)| assert_json_close(a, b, context));
        }
        (_, Value::Number(number)) if number.is_f64() => {
            let (computed, expected) = (computed.as_f64().unwrap(), number.as_f64().unwrap());
            assert!(
                approx::relative_eq!(computed, expected, epsilon = 0.0, max_relative = 1e-11),
                "{context}"
            );
        }
        _ => assert_eq!(computed, expected, "{context}"),
    }
}

#[test]
fn a_set_adds_up_its_tensors_with_the_keys_of_their_names() {
    let tensor = of_f32(&uniform(3, 999).iter().map(|value| 3e4 * value).collect::<Vec<_>>());
    let (mut set, key) = (Fingerprint::default(), keys::for_name("b"));
    set.absorb("b", &tensor);
    assert_ne!(key.turn, 0);
    for (set, own) in [(set.values.ordinary, tensor.values.ordinary), (set.values.large, tensor.values.large)]
    {
        assert_eq!(
            set.sketch,
            std::array::from_fn(|bucket| f64::from(key.weight) * own.sketch[bucket ^ key.turn])
        );
    }
    set.absorb("a", &tensor);
    assert_eq!(set.values.sum, 2.0 * tensor.values.sum);
}

#[test]
fn epsilon_is_the_gap_above_one() {
    for dtype in dtypes() {
        let ones = [0x3ff << 52, 0x3f80_0000, 0x3f80, 0x3c00, 0x7f, 0x40, 0x3c, 0x38];
        let one = ones
            .into_iter()
            .find(|&raw| raw >> 1 >> (8 * dtype.real().size() - 1) == 0 && dtype.decode(raw) == 1.0);
        assert_eq!(dtype.epsilon(), one.map(|one| dtype.decode(one + 1) - 1.0), "{dtype}");
    }
}
