//! The format of `torch.save`: a zip archive of one pickle and the tensors' storages.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::pickle::{self, Id, Object, Pickle};
use super::{Checkpoint, Stored};
use crate::fingerprint::Dtype;

const DEEPEST_NESTING: usize = 200;
/// Shared containers can make a small pickle hold exponentially many paths.
const MOST_VISITS: usize = 1 << 24;

pub fn add(file: &Arc<File>, checkpoint: &mut Checkpoint) -> Result<()> {
    let mut archive =
        zip::ZipArchive::new(BufReader::new(&**file)).context("its zip archive is truncated or corrupt")?;
    let (mut storages, mut pickled) = (HashMap::new(), None);
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).context("its zip archive is corrupt, or compressed")?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let mut content = Vec::new();
        // Reading to the end checks the entry's CRC. torch can be told to write 0 there.
        let read = match name.ends_with("/data.pkl") {
            true => entry.read_to_end(&mut content).map(|_| pickled = Some(content)),
            false if entry.crc32() == 0 => Ok(()),
            false => std::io::copy(&mut entry, &mut std::io::sink()).map(drop),
        };
        read.with_context(|| format!("{name} in it is corrupt"))?;
        if let Some(((_, key), start)) = name.rsplit_once("/data/").zip(entry.data_start()) {
            storages.insert(key.to_owned(), (start, entry.size()));
        }
    }
    let pickle = pickle::parse(&pickled.context("it is a zip archive, but not one of torch.save")?)?;
    let size = file.metadata()?.len();
    ensure!(
        storages.values().all(|(start, length)| start.saturating_add(*length) <= size),
        "it is truncated"
    );
    Walk { pickle: &pickle, file, storages, checkpoint, open: Vec::new(), visits: 0 }.visit(pickle.root, "")
}

struct Walk<'a> {
    pickle: &'a Pickle,
    file: &'a Arc<File>,
    /// Each storage's offset and length in the file.
    storages: HashMap<String, (u64, u64)>,
    checkpoint: &'a mut Checkpoint,
    /// The containers that are being visited.
    open: Vec<Id>,
    visits: usize,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, id: Id, path: &str) -> Result<()> {
        if self.open.contains(&id) {
            return Ok(());
        }
        self.visits += 1;
        ensure!(
            self.open.len() < DEEPEST_NESTING && self.visits < MOST_VISITS,
            "its pickle is nested too deeply or too widely"
        );
        self.open.push(id);
        let join = |key: &str| match key {
            // A whole pickled module keeps its tensors under these.
            "_modules" | "_parameters" | "_buffers" => path.to_owned(),
            _ if path.is_empty() => key.to_owned(),
            _ => format!("{path}.{key}"),
        };
        match &self.pickle.objects[id] {
            Object::Float(number) => self.insert(path, Stored::Number(*number)),
            Object::Integer(number) => self.insert(path, Stored::Number(*number as f64)),
            Object::Sequence(items) => (0..)
                .zip(items)
                .try_for_each(|(index, &item): (usize, _)| self.visit(item, &join(&index.to_string())))?,
            Object::Instance { callee, items, state } => {
                if callee.is_some_and(|(callee, _)| self.name(callee).starts_with("numpy")) {
                    self.checkpoint.unread.insert("NumPy values".into());
                    self.open.pop();
                    return Ok(());
                }
                if let Some((callee, arguments)) = *callee {
                    self.visit_call(self.name(callee), self.sequence(arguments), path)?;
                }
                // A deque's items are no keys and values.
                let is_list = callee.is_some_and(|(callee, _)| self.name(callee).ends_with("deque"));
                let (listed, items) = items.split_at(if is_list { items.len() } else { 0 });
                (0..)
                    .zip(listed)
                    .try_for_each(|(index, &item): (usize, _)| self.visit(item, &join(&index.to_string())))?;
                for (position, &[key, value]) in items.as_chunks().0.iter().enumerate() {
                    let key =
                        self.integer(key).map_or_else(|| self.name(key).to_owned(), |key| key.to_string());
                    self.visit(value, &join(&if key.is_empty() { position.to_string() } else { key }))?;
                }
                // A state dict's own attributes are only version numbers.
                let is_dictionary =
                    callee.is_some_and(|(callee, _)| self.name(callee).ends_with("OrderedDict"));
                state.filter(|_| !is_dictionary).map(|state| self.visit(state, path)).transpose()?;
            }
            _ => {}
        }
        self.open.pop();
        Ok(())
    }

    fn visit_call(&mut self, callee: &str, arguments: &[Id], path: &str) -> Result<()> {
        match (callee.rsplit('.').next().unwrap_or_default(), arguments) {
            ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_qtensor", _) => {
                let stored = self
                    .tensor(arguments, callee.ends_with("v3"))
                    .with_context(|| format!("the tensor {path} is malformed"))?;
                self.insert(path, stored);
                if let (true, Some(&quantizer)) = (callee.ends_with("qtensor"), arguments.get(4)) {
                    self.visit(quantizer, &format!("{path}.quantizer"))?;
                }
            }
            ("_rebuild_parameter" | "_rebuild_parameter_with_state", [data, ..]) => {
                self.visit(*data, path)?
            }
            ("_rebuild_from_type_v2", [callee, _, arguments, state])
                if !self.name(*callee).ends_with("from_type_v2") =>
            {
                self.visit_call(self.name(*callee), self.sequence(*arguments), path)?;
                self.visit(*state, path)?;
            }
            _ => (0..).zip(arguments).try_for_each(|(index, &argument): (usize, _)| {
                self.visit(argument, &format!("{path}.{index}"))
            })?,
        }
        Ok(())
    }

    fn tensor(&self, arguments: &[Id], names_dtype: bool) -> Result<Stored> {
        let [storage, start, shape, strides, ..] = *arguments else { bail!("it has too few arguments") };
        let Object::Persistent(storage) = self.pickle.objects[storage] else { bail!("it has no storage") };
        let [_, storage_type, key, ..] = *self.sequence(storage) else { bail!("it has no storage") };
        let type_name = self.name(arguments.get(6).copied().filter(|_| names_dtype).unwrap_or(storage_type));
        let dtype = dtype_of(type_name).with_context(|| format!("its type {type_name} is unknown"))?;
        let (offset, length) = *self.storages.get(self.name(key)).context("its storage is missing")?;
        let numbers =
            |id| self.sequence(id).iter().map(|&number| self.integer(number)).collect::<Option<Vec<u64>>>();
        let (shape, strides) = numbers(shape)
            .zip(numbers(strides))
            .filter(|(a, b)| a.len() == b.len())
            .context("its shape is no list of sizes")?;

        let reach = |span: u64, (&size, &stride): (&u64, &u64)| {
            span.saturating_add(size.saturating_sub(1).saturating_mul(stride))
        };
        let span = if shape.contains(&0) { 0 } else { shape.iter().zip(&strides).fold(1, reach) };
        let (start, size) = (self.integer(start).context("its offset is no number")?, dtype.size() as u64);
        ensure!(
            span == 0 || start.saturating_add(span).saturating_mul(size) <= length,
            "it reaches beyond its storage"
        );
        let mut row_major = shape
            .iter()
            .rev()
            .scan(1u64, |stride, &size| Some(std::mem::replace(stride, stride.saturating_mul(size))));
        let is_contiguous = strides.iter().rev().all(|stride| Some(*stride) == row_major.next());
        let offset = if span == 0 { offset } else { offset + start * size };
        Ok(Stored::InFile {
            file: self.file.clone(),
            dtype,
            shape,
            offset,
            length: (span * size) as usize,
            strides: (!is_contiguous).then_some(strides),
        })
    }

    fn insert(&mut self, path: &str, stored: Stored) {
        let mut name = if path.is_empty() { "tensor".to_owned() } else { path.to_owned() };
        if self.checkpoint.contains(&name) {
            name = format!("{name}#{}", self.checkpoint.tensors.len());
        }
        self.checkpoint.tensors.insert(name, stored);
    }

    fn name(&self, id: Id) -> &'a str {
        if let Object::Text(name) | Object::Global(name) = &self.pickle.objects[id] { name } else { "" }
    }

    fn sequence(&self, id: Id) -> &'a [Id] {
        if let Object::Sequence(items) = &self.pickle.objects[id] { items } else { &[] }
    }

    fn integer(&self, id: Id) -> Option<u64> {
        if let Object::Integer(number) = self.pickle.objects[id] { number.try_into().ok() } else { None }
    }
}

/// From a storage's class, or from a dtype's own name.
fn dtype_of(name: &str) -> Option<Dtype> {
    Some(match name.strip_prefix("torch.")?.trim_end_matches("Storage") {
        "Float" => Dtype::Float32,
        "Double" => Dtype::Float64,
        "Half" => Dtype::Float16,
        "BFloat16" => Dtype::Bfloat16,
        "Long" => Dtype::Int64,
        "Int" | "QInt32" => Dtype::Int32,
        "Short" => Dtype::Int16,
        "Char" | "QInt8" => Dtype::Int8,
        "Byte" | "QUInt8" => Dtype::Uint8,
        "Bool" => Dtype::Bool,
        "ComplexFloat" => Dtype::Complex64,
        "ComplexDouble" => Dtype::Complex128,
        own => serde_json::from_value(own.into()).ok()?,
    })
}
