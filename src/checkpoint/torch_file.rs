//! The format of `torch.save`: a zip archive of one pickle and the tensors' storages.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufReader, Read};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::pickle::{self, Id, Object, Pickle};
use super::{Checkpoint, Literal, Stored, Unread, numpy};
use crate::fingerprint::Dtype;

const DEEPEST_NESTING: usize = 200;
/// Shared containers can make a small pickle hold exponentially many paths.
const MOST_VISITS: usize = 1 << 24;
/// The same holds for the bytes that its paths lead to, beyond the pickle's own size.
const MOST_SHARED_BYTES: usize = 1 << 30;
/// A float64 holds every whole number up to this.
const LARGEST_EXACT: u64 = 1 << 53;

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
        if name.contains("/code/") {
            checkpoint.unread.insert(Unread::TorchScriptCode);
        }
        if let Some(((_, key), start)) = name.rsplit_once("/data/").zip(entry.data_start()) {
            storages.insert(key.to_owned(), (start, entry.size()));
        }
    }
    let pickled = pickled.context("it is a zip archive, but not one of torch.save")?;
    let (pickle, bytes_left) = (pickle::parse(&pickled)?, pickled.len() + MOST_SHARED_BYTES);
    let size = file.metadata()?.len();
    ensure!(
        storages.values().all(|(start, length)| start.saturating_add(*length) <= size),
        "it is truncated"
    );
    Walk { pickle: &pickle, file, storages, checkpoint, open: Vec::new(), visits: 0, bytes_left }
        .visit(pickle.root, "")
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
    bytes_left: usize,
}

impl Walk<'_> {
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
        match (literal(self.pickle, id), &self.pickle.objects[id]) {
            (Some(literal), _) => self.insert_literal(path, literal)?,
            (_, Object::Float(number)) => self.insert(path, Stored::number(*number))?,
            (_, Object::Integer(number)) => self.insert(path, Stored::number(*number as f64))?,
            (_, Object::Sequence(items)) => self.visit_list(items, path)?,
            (_, Object::Set(items)) => self.visit_set(items, path)?,
            (_, Object::Persistent(storage)) => {
                let stored =
                    self.storage(*storage).with_context(|| format!("the storage {path} is malformed"))?;
                self.insert(path, stored)?;
            }
            (_, Object::Instance { callee, items, appended, state }) => {
                let array = callee
                    .and_then(|(callee, arguments)| numpy::read(self.pickle, callee, arguments, *state));
                match array {
                    Some(array) => self.insert(path, array)?,
                    None => self.visit_instance(*callee, [items, appended], *state, path)?,
                }
                if let Some(mask) = callee.and_then(|(callee, _)| numpy::mask(self.pickle, callee, *state)) {
                    self.visit(mask, &join(path, "mask"))?;
                }
            }
            _ => {}
        }
        self.open.pop();
        Ok(())
    }

    fn visit_list(&mut self, items: &[Id], path: &str) -> Result<()> {
        items
            .iter()
            .enumerate()
            .try_for_each(|(index, &item)| self.visit(item, &join(path, &index.to_string())))
    }

    /// The order of a set of strings changes with each process's hash seed.
    fn visit_set(&mut self, items: &[Id], path: &str) -> Result<()> {
        let mut items = items.to_vec();
        items.sort_by_cached_key(|&item| (literal(self.pickle, item), self.pickle.size(item)));
        self.visit_list(&items, path)
    }

    fn visit_instance(
        &mut self,
        callee: Option<(Id, Id)>,
        [items, appended]: [&[Id]; 2],
        state: Option<Id>,
        path: &str,
    ) -> Result<()> {
        let pickle = self.pickle;
        if let Some((callee, arguments)) = callee {
            if numpy::hides_floats(pickle, callee, arguments) {
                self.checkpoint.unread.insert(Unread::OtherArrays);
            }
            self.visit_call(pickle.name(callee), pickle.sequence(arguments), path)?;
        }
        self.visit_list(appended, path)?;
        for (position, &[key, value]) in items.as_chunks().0.iter().enumerate() {
            let entry = match &pickle.objects[key] {
                Object::Integer(number) => join(path, &number.to_string()),
                Object::Text(name) if !name.is_empty() => join(path, name),
                _ => {
                    let entry = join(path, &position.to_string());
                    self.visit(key, &join(&entry, "__key__"))?;
                    entry
                }
            };
            self.visit(value, &entry)?;
        }
        // A state dict's own attributes are only version numbers.
        let is_state_dict = callee.is_some_and(|(callee, _)| pickle.name(callee).ends_with("OrderedDict"));
        state.filter(|_| !is_state_dict).map_or(Ok(()), |state| self.visit(state, path))
    }

    fn visit_call(&mut self, callee: &str, arguments: &[Id], path: &str) -> Result<()> {
        let pickle = self.pickle;
        match (last_part(callee), arguments) {
            (
                function @ ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3"
                | "_rebuild_qtensor"),
                _,
            ) => {
                let stored = self
                    .tensor(arguments, callee.ends_with("v3"))
                    .with_context(|| format!("the tensor {path} is malformed"))?;
                self.insert(path, stored)?;
                // A lazy conjugate or negative keeps the original's bytes, and a flag beside them.
                let (position, name) = match function {
                    "_rebuild_qtensor" => (4, "quantizer"),
                    "_rebuild_tensor_v3" => (7, "flags"),
                    _ => (6, "flags"),
                };
                arguments.get(position).map_or(Ok(()), |&more| self.visit(more, &join(path, name)))
            }
            ("_rebuild_parameter" | "_rebuild_parameter_with_state", [data, _, _, state @ ..]) => {
                [data].into_iter().chain(state).try_for_each(|&part| self.visit(part, path))
            }
            ("_rebuild_from_type_v2", [callee, _, arguments, state])
                if !pickle.name(*callee).ends_with("from_type_v2") =>
            {
                self.visit_call(pickle.name(*callee), pickle.sequence(*arguments), path)?;
                self.visit(*state, path)
            }
            ("set" | "frozenset", [items]) => self.visit_set(pickle.sequence(*items), path),
            // The kind of a dictionary changes nothing that it holds.
            ("OrderedDict", []) | ("defaultdict", _) => Ok(()),
            (class, _) => {
                self.insert_literal(&join(path, "__class__"), Literal::Name(class.into()))?;
                self.visit_list(arguments, path)
            }
        }
    }

    /// A storage that was saved by itself is taken as its bytes.
    fn storage(&self, storage: Id) -> Result<Stored> {
        let [_, _, key, ..] = *self.pickle.sequence(storage) else { bail!("it has no key") };
        let (offset, length) = *self.storages.get(self.pickle.name(key)).context("its bytes are missing")?;
        let (file, shape) = (self.file.clone(), vec![length]);
        Ok(Stored::InFile {
            file,
            dtype: Dtype::Uint8,
            shape,
            offset,
            length: length as usize,
            strides: None,
        })
    }

    fn tensor(&self, arguments: &[Id], names_dtype: bool) -> Result<Stored> {
        let [storage, start, shape, strides, ..] = *arguments else { bail!("it has too few arguments") };
        let Object::Persistent(storage) = self.pickle.objects[storage] else { bail!("it has no storage") };
        let [_, storage_type, key, ..] = *self.pickle.sequence(storage) else { bail!("it has no storage") };
        let type_name =
            self.pickle.name(arguments.get(6).copied().filter(|_| names_dtype).unwrap_or(storage_type));
        let dtype = dtype_of(type_name).with_context(|| format!("its type {type_name} is unknown"))?;
        let (offset, length) = *self.storages.get(self.pickle.name(key)).context("its storage is missing")?;
        let (shape, strides) = self
            .pickle
            .sizes(shape)
            .zip(self.pickle.sizes(strides))
            .filter(|(a, b)| a.len() == b.len())
            .context("its shape is no list of sizes")?;

        let reach = |span: u64, (&size, &stride): (&u64, &u64)| {
            span.saturating_add(size.saturating_sub(1).saturating_mul(stride))
        };
        let span = if shape.contains(&0) { 0 } else { shape.iter().zip(&strides).fold(1, reach) };
        let (start, size) =
            (self.pickle.size(start).context("its offset is no number")?, dtype.size() as u64);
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

    fn insert(&mut self, path: &str, stored: Stored) -> Result<()> {
        self.spend(path.len() + if let Stored::InMemory { bytes, .. } = &stored { bytes.len() } else { 0 })?;
        let tensors = &mut self.checkpoint.tensors;
        tensors.insert(free_name(tensors, if path.is_empty() { "tensor" } else { path }), stored);
        Ok(())
    }

    fn insert_literal(&mut self, path: &str, literal: Literal) -> Result<()> {
        self.spend(
            path.len()
                + match &literal {
                    Literal::Text(text) | Literal::Name(text) => text.len(),
                    Literal::Bytes(bytes) | Literal::Integer(bytes) => bytes.len(),
                    Literal::None => 0,
                },
        )?;
        let literals = &mut self.checkpoint.literals;
        literals.insert(free_name(literals, if path.is_empty() { "value" } else { path }), literal);
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.bytes_left =
            self.bytes_left.checked_sub(bytes).context("its pickle repeats its values too often")?;
        Ok(())
    }
}

fn literal(pickle: &Pickle, id: Id) -> Option<Literal> {
    Some(match &pickle.objects[id] {
        Object::None => Literal::None,
        Object::Text(text) => Literal::Text(text.clone()),
        Object::Global(name) => Literal::Name(last_part(name).into()),
        Object::Integer(number) if number.unsigned_abs() > LARGEST_EXACT => {
            Literal::Integer(number.to_le_bytes().into())
        }
        Object::LongInteger(bytes) => Literal::Integer(bytes.clone()),
        _ => Literal::Bytes(pickle.bytes(id)?),
    })
}

/// Libraries move their classes between modules from one version to the next.
fn last_part(global: &str) -> &str {
    global.rsplit('.').next().unwrap_or_default()
}

fn join(path: &str, key: &str) -> String {
    match key {
        // A whole pickled module keeps its tensors under these.
        "_modules" | "_parameters" | "_buffers" => path.to_owned(),
        _ if path.is_empty() => key.to_owned(),
        _ => format!("{path}.{key}"),
    }
}

fn free_name<T>(entries: &BTreeMap<String, T>, name: &str) -> String {
    if entries.contains_key(name) { format!("{name}#{}", entries.len()) } else { name.into() }
}

/// Takes the name of a storage's class, or a dtype's own.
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
