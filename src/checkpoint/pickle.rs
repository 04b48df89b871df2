//! Reads a pickle as plain data. Nothing is imported or called: a call stays a name and its arguments.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

/// An object's place in [`Pickle::objects`], since pickles share objects and may hold cycles.
pub type Id = usize;

pub enum Object {
    Opaque,
    Integer(i64),
    Float(f64),
    Text(String),
    /// `module.name`
    Global(String),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// A dictionary if `callee` is `None`. `items` are keys and values in turn.
    Instance {
        callee: Option<(Id, Id)>,
        items: Vec<Id>,
        state: Option<Id>,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
}

pub struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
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
            b'N' => Object::Opaque,
            0x88 | 0x89 => Object::Integer((opcode == 0x88).into()),
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => Object::Integer((self.number(4)? as i32).into()),
            0x8a => long(self.sized(1)?),
            b'G' => Object::Float(f64::from_bits(self.number(8)?.swap_bytes())),
            0x8c | b'U' => Object::Text(String::from_utf8_lossy(self.sized(1)?).into()),
            b'X' | b'T' => Object::Text(String::from_utf8_lossy(self.sized(4)?).into()),
            b'C' => self.sized(1).map(|_| Object::Opaque)?,
            b'B' | 0x8b => self.sized(4).map(|_| Object::Opaque)?,
            0x8d | 0x8e | 0x96 => self.sized(8).map(|_| Object::Opaque)?,
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => match self.take(2)?[..] {
                [module, name] => Object::Global(format!("{}.{}", self.text(module), self.text(name))),
                _ => Object::Opaque,
            },
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.take(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Object::Sequence(self.since_mark()?),
            b'}' => Object::Instance { callee: None, items: Vec::new(), state: None },
            b'R' | 0x81 | 0x92 => {
                let call = self.take(if opcode == 0x92 { 3 } else { 2 })?;
                Object::Instance { callee: Some((call[0], call[1])), items: Vec::new(), state: None }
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
                if let Object::Sequence(items) | Object::Instance { items, .. } = &mut self.objects[top] {
                    items.extend(added);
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

/// A little-endian two's complement number, if it fits.
fn long(bytes: &[u8]) -> Object {
    let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
    if bytes.len() > 8 {
        Object::Opaque
    } else {
        Object::Integer(bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte)))
    }
}
