//! Fingerprints tensors where they are, in ATen operators. `record/device.rs` says what is computed.

use std::collections::HashMap;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::DeviceName;
use super::libtorch::{dtype_of, from_view};
use crate::fingerprint::keys::ROW;
use crate::fingerprint::{BUCKETS, Dtype, LARGE};
use crate::record::device::{self, CHUNK_VALUES, TEST_CHUNK_VALUES, TestVector};
use crate::record::{Observation, Subject, TensorView};

const COLUMNS: i64 = ROW as i64;
const LANES: i64 = BUCKETS as i64;

pub struct DeviceReader {
    device: Device,
    /// Digest keys, weights and turns. Those of the rows grow with the largest tensor.
    rows: Tensor,
    columns: Tensor,
    /// Sorts the first 256 columns by bucket. The others repeat them.
    column_order: Tensor,
    bin_ends: Tensor,
    has_passed: HashMap<Dtype, bool>,
    previous: HashMap<String, Tensor>,
    /// Each with how many sums it waits for, and whether they include a change.
    awaited: Vec<(Observation, usize, bool)>,
    sums: Vec<Tensor>,
    pub warnings: Vec<String>,
}

impl DeviceReader {
    pub fn new(device: Device) -> Result<Self> {
        let columns = upload(&device::column_keys(), Device::Cpu)?;
        Ok(Self {
            device,
            rows: upload(&device::row_keys(1), device)?,
            column_order: columns
                .f_get(2)?
                .f_narrow(0, 0, LANES * LANES)?
                .f_argsort(0, false)?
                .f_to_device(device)?,
            columns: columns.f_to_device(device)?,
            bin_ends: Tensor::f_from_slice(&device::bin_ends())?.f_to_device(device)?,
            has_passed: HashMap::new(),
            previous: HashMap::new(),
            awaited: Vec::new(),
            sums: Vec::new(),
            warnings: Vec::new(),
        })
    }

    /// Whether the tensor is on this device, and the device has passed the test of its dtype.
    pub fn takes(&mut self, tensor: &Tensor) -> Result<bool> {
        let dtype = dtype_of(tensor.f_kind()?)?;
        if tensor.device() == self.device && !self.has_passed.contains_key(&dtype) {
            let failure = self.test(dtype).err();
            self.has_passed.insert(dtype, failure.is_none());
            let name = DeviceName(self.device).to_string();
            self.warnings
                .extend(failure.map(|error| device::fallback_warning(&name, dtype, &format!("{error:#}"))));
        }
        Ok(tensor.device() == self.device && self.has_passed[&dtype])
    }

    fn test(&mut self, dtype: Dtype) -> Result<()> {
        TestVector::all_of(dtype)?.iter().try_for_each(|vector| {
            let bytes = vector.content();
            let shape = [(bytes.len() / dtype.size()) as u64];
            let tensor =
                from_view(TensorView { dtype, shape: &shape, bytes: &bytes })?.f_to_device(self.device)?;
            let previous = tensor.f_to_kind(Kind::Float)?.f_flip([0])?;
            // With gaps, so that the way of a strided tensor is tested too.
            let tensor = Tensor::f_stack(&[&tensor, &tensor], 1)?.f_select(1, 1)?;
            vector.check(&download(&self.read(
                &tensor,
                Some((&previous, Subject::Gradient)),
                TEST_CHUNK_VALUES,
            )?)?)
        })
    }

    /// Starts reading the tensor. Under a name, it is also compared with that name's previous one, and kept.
    pub fn observe(&mut self, tensor: &Tensor, followed: Option<(&str, Subject)>) -> Result<Observation> {
        let tensor = tensor.f_detach()?;
        let previous = followed.map(|(name, subject)| self.previous(name, subject, &tensor)).transpose()?;
        let sums =
            self.read(&tensor, previous.as_ref().zip(followed.map(|(_, subject)| subject)), CHUNK_VALUES)?;
        let shape = tensor.size().into_iter().map(i64::unsigned_abs).collect();
        let observation = Observation::awaited(dtype_of(tensor.f_kind()?)?, shape);
        self.awaited.push((observation.clone(), sums.iter().map(Tensor::numel).sum(), followed.is_some()));
        self.sums.extend(sums);
        Ok(observation)
    }

    /// A first gradient follows zeros, and a first parameter itself.
    fn previous(&mut self, name: &str, subject: Subject, tensor: &Tensor) -> Result<Tensor> {
        if !self.previous.contains_key(name) {
            let mut first = Tensor::f_zeros(tensor.size(), (Kind::Float, self.device))?;
            if subject == Subject::Update {
                first.f_copy_(tensor)?;
            }
            self.previous.insert(name.into(), first.f_view([-1])?);
        }
        Ok(self.previous[name].shallow_clone())
    }

    /// Brings all that was started to the host, in one transfer.
    pub fn collect(&mut self) -> Result<()> {
        let mut sums = &download(&std::mem::take(&mut self.sums))?[..];
        self.awaited.drain(..).try_for_each(|(observation, count, has_change)| {
            observation.arrive(sums.split_off(..count).unwrap_or_default(), has_change)
        })
    }

    fn read(
        &mut self,
        tensor: &Tensor,
        previous: Option<(&Tensor, Subject)>,
        chunk: usize,
    ) -> Result<Vec<Tensor>> {
        let (kind, total) = (tensor.f_kind()?, tensor.numel());
        let size = kind.elt_size_in_bytes();
        let rows = (total * size.max(4)).div_ceil(4 * ROW) + 4;
        if rows as i64 > self.rows.size()[1] {
            self.rows = upload(&device::row_keys(rows), self.device)?;
        }
        // As integers, so that no copy changes the payload of a NaN.
        let integer = [Kind::Uint8, Kind::Int16, Kind::Int, Kind::Int64][size.ilog2() as usize];
        let (raw, mut sums) = (tensor.f_view_dtype(integer)?, Vec::new());
        for start in (0..total).step_by(chunk) {
            let count = chunk.min(total - start);
            let padded = Tensor::f_zeros(
                [count.next_multiple_of(ROW * (4 / size).max(1)) as i64],
                (integer, self.device),
            )?;
            padded.f_narrow(0, 0, count as i64)?.f_copy_(&flat_part(&raw, start as i64, count as i64)?)?;
            let (values, count) = (padded.f_view_dtype(kind)?, count as i64);
            sums.push(self.word_sums(&padded.f_view_dtype(Kind::Int)?, (start * size / 4 / ROW) as i64)?);
            sums.extend(self.value_sums(&values, (start / ROW) as i64, count)?);
            if let Some((previous, subject)) = previous {
                sums.extend(self.change_sums(
                    &values.f_narrow(0, 0, count)?,
                    previous.f_narrow(0, start as i64, count)?,
                    subject,
                )?);
            }
        }
        Ok(sums)
    }

    /// By multiply, mask and sum alone, since CUDA has no product of int64 matrices.
    fn word_sums(&self, words: &Tensor, first_row: i64) -> Result<Tensor> {
        let words =
            words.f_to_kind(Kind::Int64)?.f_bitwise_and_(i64::from(u32::MAX))?.f_view([-1, COLUMNS])?;
        let rows = words.size()[0];
        let range = |start, count| Tensor::f_arange_start(start, start + count, (Kind::Int64, self.device));
        let along = |tensor: &Tensor, dimension: i64| tensor.f_sum_dim_intlist(dimension, false, None);
        let dot = |left: &Tensor, right: &Tensor| left.f_mul(right)?.f_sum(None);
        let row_sums = along(&words, 1)?;
        let row_keys = self.rows.f_get(0)?.f_narrow(0, first_row, rows)?;
        let digest = dot(&along(&words.f_mul(&self.columns.f_get(0)?)?, 1)?, &row_keys)?;
        let by_row = dot(&row_sums, &range(first_row, rows)?)?.f_mul_scalar(COLUMNS)?;
        let weighted = dot(&along(&words, 0)?, &range(1, COLUMNS)?)?.f_add(&by_row)?;
        Ok(Tensor::f_stack(&[digest, row_sums.f_sum(None)?, weighted, dot(&words, &words)?], 0)?)
    }

    /// Only the first `count` values are the tensor's. Zeros follow.
    fn value_sums(&self, values: &Tensor, first_row: i64, count: i64) -> Result<[Tensor; 2]> {
        let needs_scaling = values.f_kind()? == Kind::Double;
        let values = values.f_to_kind(Kind::Double)?;
        let counts = Tensor::f_stack(&[values.f_isnan()?.f_sum(None)?, values.f_isinf()?.f_sum(None)?], 0)?;
        let own = |filler: f64| values.f_narrow(0, 0, count)?.f_nan_to_num(filler, filler, filler);
        let extremes = [own(f64::INFINITY)?.f_min()?, own(f64::NEG_INFINITY)?.f_max()?];
        let values = values.f_nan_to_num(0.0, 0.0, 0.0)?;
        let large = values.f_mul(&values.f_abs()?.f_ge(LARGE)?)?;
        let bands = Tensor::f_stack(&[values.f_sub(&large)?, large], 0)?;
        let norm = |bands: &Tensor| bands.f_norm_scalaropt_dim(2, [1], false);
        let norms = match needs_scaling {
            true => {
                let peaks = bands.f_abs()?.f_amax([1], true)?.f_clamp_min(f64::MIN_POSITIVE)?;
                norm(&bands.f_div(&peaks)?)?.f_mul(&peaks.f_view([2])?)?
            }
            false => norm(&bands)?,
        };

        let rows = values.size()[0] / COLUMNS;
        let row_keys = self.rows.f_narrow(1, first_row, rows)?;
        let weights = |keys: &Tensor| keys.f_get(1)?.f_view_dtype(Kind::Double);
        let by_column = bands.f_view([2, rows, COLUMNS])?.f_mul_(&weights(&self.columns)?)?;
        let by_column = by_column.f_view([2, rows, -1, LANES * LANES])?.f_sum_dim_intlist(2, false, None)?;
        let by_turn = by_column.f_index_select(2, &self.column_order)?.f_view([2, rows, LANES, LANES])?;
        let turns = row_keys
            .f_get(2)?
            .f_unsqueeze(1)?
            .f_bitwise_xor_tensor(&Tensor::f_arange(LANES, (Kind::Int64, self.device))?)?;
        let by_bucket = by_turn.f_sum_dim_intlist(3, false, None)?.f_gather(
            2,
            &turns.f_expand([2, -1, -1], false)?,
            false,
        )?;
        let sketches =
            by_bucket.f_mul(&weights(&row_keys)?.f_unsqueeze(1)?)?.f_sum_dim_intlist(1, false, None)?;

        let statistics = Tensor::f_stack(&[&extremes[0], &extremes[1], &values.f_sum(None)?], 0)?;
        Ok([
            counts,
            Tensor::f_cat(&[statistics, norms, sketches.f_view([-1])?], 0)?.f_view_dtype(Kind::Int64)?,
        ])
    }

    fn change_sums(&self, new: &Tensor, mut old: Tensor, subject: Subject) -> Result<[Tensor; 3]> {
        let new = new.f_to_kind(Kind::Float)?;
        let change = if subject == Subject::Update { new.f_sub(&old)? } else { new.shallow_clone() };
        let flips = new.f_sign()?.f_mul(&old.f_sign()?)?.f_lt(0)?.f_sum(None)?;
        let finite = |tensor: &Tensor| tensor.f_nan_to_num(0.0, 0.0, 0.0)?.f_to_kind(Kind::Double);
        let sorted = change.f_abs()?.f_nan_to_num(f64::INFINITY, f64::INFINITY, None)?.f_sort(0, false)?.0;
        let below = self.bin_ends.f_to_kind(Kind::Float)?.f_searchsorted(
            &sorted,
            false,
            false,
            "left",
            None::<Tensor>,
        )?;
        let change = finite(&change)?;
        let magnitudes = change.f_abs()?;
        let floats = [
            change.f_square()?.f_sum(None)?,
            magnitudes.f_sum(None)?,
            magnitudes.f_max()?,
            change.f_mul(&finite(&old)?)?.f_sum(None)?,
        ];
        old.f_copy_(&new)?;
        Ok([flips.f_view([1])?, below, Tensor::f_stack(&floats, 0)?.f_view_dtype(Kind::Int64)?])
    }
}

/// `count` elements in row-major order, with no copy of much more than those.
fn flat_part(tensor: &Tensor, start: i64, count: i64) -> Result<Tensor> {
    if tensor.is_contiguous() {
        return Ok(tensor.f_view([-1])?.f_narrow(0, start, count)?);
    }
    let inner = tensor.numel() as i64 / tensor.size()[0];
    let (first, last, offset) = (start / inner, (start + count - 1) / inner, start % inner);
    let within = |index, start, count| flat_part(&tensor.f_get(index)?, start, count);
    match last - first {
        0 => within(first, offset, count),
        1 => Ok(Tensor::f_cat(
            &[within(first, offset, inner - offset)?, within(last, 0, count + offset - inner)?],
            0,
        )?),
        more => flat_part(&tensor.f_narrow(0, first, more + 1)?.f_contiguous()?, offset, count),
    }
}

fn upload(keys: &[i64], device: Device) -> Result<Tensor> {
    Ok(Tensor::f_from_slice(keys)?.f_view([3, -1])?.f_to_device(device)?)
}

fn download(sums: &[Tensor]) -> Result<Vec<i64>> {
    if sums.is_empty() {
        return Ok(Vec::new());
    }
    Ok(Vec::try_from(Tensor::f_cat(sums, 0)?.f_to_device(Device::Cpu)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::libtorch::with_view;

    #[test]
    fn every_dtype_passes_its_test_and_a_wrong_key_falls_back() {
        let mut reader = DeviceReader::new(Device::Cpu).unwrap();
        let of = |kind| Tensor::zeros([1], (kind, Device::Cpu));
        for kind in
            [Kind::Float, Kind::BFloat16, Kind::Half, Kind::Double, Kind::Int64, Kind::Uint8, Kind::Bool]
        {
            assert!(reader.takes(&of(kind)).unwrap(), "{:?}", reader.warnings);
        }
        for (part, kind, complaint) in
            [(1, Kind::Int, "a statistic is wrong"), (0, Kind::Int16, "the digest is wrong")]
        {
            _ = reader.columns.get(part).get(7).fill_(1);
            assert!(!reader.takes(&of(kind)).unwrap());
            assert!(reader.warnings.pop().unwrap().contains(complaint));
        }
    }

    #[test]
    fn a_strided_tensor_of_several_chunks_equals_the_hosts_fingerprint() {
        let mut reader = DeviceReader::new(Device::Cpu).unwrap();
        for shape in [[2, 1_500_001, 1], [1031, 7, 331], [1, 1, 1], [3, 0, 2]] {
            let tensor = Tensor::randn(shape, (Kind::Float, Device::Cpu))
                .flip([0])
                .transpose(0, 2)
                .contiguous()
                .transpose(0, 2);
            let observation = reader.observe(&tensor, None).unwrap();
            assert!(observation.summary().is_err());
            reader.collect().unwrap();
            assert!(observation.same_bits(&with_view(&tensor, Observation::of).unwrap()).unwrap());
        }
    }
}
