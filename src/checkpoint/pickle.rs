//! Reads a pickle as plain data. Nothing is imported or called: a call stays a name and its arguments.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use super::literal::as_i128;

/// An object's place in [`Pickle::objects`], since pickles share objects and may hold cycles.
pub type Id = usize;

pub enum Object {
    None,
    Integer(i64),
    /// A whole number beyond that, in little-endian two's complement.
    LongInteger(Vec<u8>),
    Bytes(Vec<u8>),
    Float(f64),
    Text(String),
    /// `module.name`
    Global(String),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    Set(Vec<Id>),
    /// A dictionary if `callee` is `None`. `items` are keys and values in turn.
    Instance {
        callee: Option<(Id, Id)>,
        items: Vec<Id>,
        /// What was appended to it, as to a deque.
        appended: Vec<Id>,
        state: Option<Id>,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
}

pub struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

impl Pickle {
    /// The text of a string or the name of a global, and else nothing.
    pub fn name(&self, id: Id) -> &str {
        if let Object::Text(name) | Object::Global(name) = &self.objects[id] { name } else { "" }
    }

    pub fn sequence(&self, id: Id) -> &[Id] {
        if let Object::Sequence(items) = &self.objects[id] { items } else { &[] }
    }

    pub fn size(&self, id: Id) -> Option<u64> {
        if let Object::Integer(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    pub fn sizes(&self, id: Id) -> Option<Vec<u64>> {
        self.sequence(id).iter().map(|&size| self.size(size)).collect()
    }

    /// Protocol 2, which `torch.save` uses, has no bytes. It spells them as a call that encodes a text in Latin-1.
    pub fn bytes(&self, id: Id) -> Option<Vec<u8>> {
        match &self.objects[id] {
            Object::Bytes(bytes) => Some(bytes.clone()),
            &Object::Instance { callee: Some((callee, arguments)), .. } => {
                match (self.name(callee), self.sequence(arguments)) {
                    ("_codecs.encode", &[text, _]) => {
                        self.name(text).chars().map(|letter| letter.try_into().ok()).collect()
                    }
                    ("__builtin__.bytes", []) => Some(Vec::new()),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

pub fn parse(input: &[u8]) -> Result<Pickle> {
    let mut machine = Machine { input, ..Machine::default() };
    loop {
        match machine.number(1)? as u8 {
            b'.' => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
            opcode => machine.execute(opcode)?,
        }
    }
}

impl<'a> Machine<'a> {
    fn execute(&mut self, opcode: u8) -> Result<()> {
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Integer((opcode == 0x88).into()),
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => Object::Integer((self.number(4)? as i32).into()),
            0x8a => long(self.sized(1)?),
            0x8b => long(self.sized(4)?),
            b'G' => Object::Float(f64::from_bits(self.number(8)?.swap_bytes())),
            0x8c | b'U' => text(self.sized(1)?),
            b'X' | b'T' => text(self.sized(4)?),
            0x8d => text(self.sized(8)?),
            b'C' => Object::Bytes(self.sized(1)?.into()),
            b'B' => Object::Bytes(self.sized(4)?.into()),
            0x8e | 0x96 => Object::Bytes(self.sized(8)?.into()),
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => {
                let parts = self.take(2)?;
                Object::Global(format!("{}.{}", self.text(parts[0]), self.text(parts[1])))
            }
            b')' | b']' => Object::Sequence(Vec::new()),
            0x8f => Object::Set(Vec::new()),
            0x91 => Object::Set(self.since_mark()?),
            0x85..=0x87 => Object::Sequence(self.take(usize::from(opcode - 0x84))?),
            b't' | b'l' => Object::Sequence(self.since_mark()?),
            b'}' => Object::Instance { callee: None, items: Vec::new(), appended: Vec::new(), state: None },
            b'R' | 0x81 | 0x92 => {
                let call = self.take(if opcode == 0x92 { 3 } else { 2 })?;
                // The keyword arguments of a call are its first state.
                let (callee, state) = (Some((call[0], call[1])), call.get(2).copied());
                Object::Instance { callee, items: Vec::new(), appended: Vec::new(), state }
            }
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => _ = self.number(1)?,
            0x95 => _ = self.number(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' => _ = self.pop()?,
            b'1' => _ = self.since_mark()?,
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.number(if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).context("its pickle refers to nothing")?);
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let added = if matches!(opcode, b'a' | b's') {
                    self.take(1 + usize::from(opcode == b's'))?
                } else {
                    self.since_mark()?
                };
                let top = self.top()?;
                match &mut self.objects[top] {
                    Object::Instance { items, .. } if matches!(opcode, b's' | b'u') => items.extend(added),
                    Object::Sequence(items)
                    | Object::Set(items)
                    | Object::Instance { appended: items, .. } => items.extend(added),
                    _ => bail!("its pickle is corrupt"),
                }
            }
            b'b' => {
                let (new, top) = (self.pop()?, self.top()?);
                if let Object::Instance { state, .. } = &mut self.objects[top] {
                    *state = Some(new);
                }
            }
            _ => bail!("its pickle has the opcode {opcode:#04x}, which torch.save does not write"),
        }
        Ok(())
    }

    fn bytes(&mut self, count: u64) -> Result<&'a [u8]> {
        self.input.split_off(..usize::try_from(count)?).context("its pickle is cut off")
    }

    fn number(&mut self, size: u64) -> Result<u64> {
        Ok(self.bytes(size)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn sized(&mut self, size_of_length: u64) -> Result<&'a [u8]> {
        let length = self.number(size_of_length)?;
        self.bytes(length)
    }

    fn line(&mut self) -> Result<String> {
        let length = memchr::memchr(b'\n', self.input).context("its pickle is cut off")?;
        Ok(String::from_utf8_lossy(self.bytes(length as u64 + 1)?.trim_ascii()).into())
    }

    fn text(&self, id: Id) -> &str {
        if let Object::Text(text) = &self.objects[id] { text } else { "" }
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context("its pickle is corrupt")
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.take(1)?[0])
    }

    fn take(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).context("its pickle is corrupt")?;
        Ok(self.stack.split_off(start))
    }

    fn since_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.take(count.context("its pickle is corrupt")?)
    }
}

/// A string that is not UTF-8, as one with a lone surrogate is not, keeps its bytes.
fn text(bytes: &[u8]) -> Object {
    String::from_utf8(bytes.into()).map_or_else(|error| Object::Bytes(error.into_bytes()), Object::Text)
}

fn long(bytes: &[u8]) -> Object {
    let number = as_i128(bytes).and_then(|number| number.try_into().ok());
    number.map_or_else(|| Object::LongInteger(bytes.into()), Object::Integer)
}
