//! Appends records to a log, one system call per step, so that a killed run loses no finished step.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::destination::Destination;
use super::packed::{pack, pack_calibration, pack_norms, pack_onto, pack_tags};
use super::seal::Chain;
use super::wire::{
    DetailLine, HeaderLine, LAYOUT_IDS, LayoutLine, Line, ShapesLine, StateLine, StepLine, TensorEntry, Text,
};
use super::{Attempt, Ending, FORMAT_VERSION, Header, Layout, Shape, Slot, Step, Sums, Unseen};
use crate::fingerprint::Fingerprint;

/// Writes one log.
pub struct Writer {
    destination: Destination,
    chain: Chain,
    lines: Vec<u8>,
    /// Room for one line before it is sealed.
    object: Vec<u8>,
    /// The layouts that a reader now knows, by id, with their current shapes.
    known: Vec<(Arc<Layout>, Arc<Vec<Shape>>)>,
    layouts_written: usize,
    /// The newest step's fingerprints, if unwritten: it may turn out to be the last.
    held_detail: Option<(u64, Vec<Fingerprint>)>,
    last_step: Option<u64>,
    /// The newest step, if it was left out. Only the last such is written, to tell how long the run was.
    left_out: Option<u64>,
    /// After a failed write the file may end in half a line, and nothing more may follow.
    broken: bool,
}

impl Writer {
    /// Starts a log. An existing file is refused, unless it is to be overwritten at once.
    pub fn create(path: &Path, overwrites: bool, header: &Header) -> Result<Self> {
        Self::new(Destination::open(path, overwrites)?).started(header)
    }

    /// Starts a log on a socket. Messages call it `name`.
    pub fn to_stream(stream: impl Write + Send + 'static, name: &str, header: &Header) -> Result<Self> {
        Self::new(Destination::stream(stream, name)).started(header)
    }

    /// Opens a log that has been read and found good, to go on after its step `last`.
    pub fn reopen(path: &Path, last: u64) -> Result<Self> {
        let mut writer = Self::new(Destination::open(path, true)?);
        writer.go_back_to(last)?;
        Ok(writer)
    }

    fn new(destination: Destination) -> Self {
        Self {
            destination,
            chain: Chain::default(),
            lines: Vec::new(),
            object: Vec::new(),
            known: Vec::new(),
            layouts_written: 0,
            held_detail: None,
            last_step: None,
            left_out: None,
            broken: false,
        }
    }

    fn started(mut self, header: &Header) -> Result<Self> {
        self.write_header(header).inspect_err(|_| self.discard())?;
        Ok(self)
    }

    fn write_header(&mut self, header: &Header) -> Result<()> {
        self.cut(0, Chain::default(), None)?;
        let header = serde_json::to_vec(&HeaderLine { samerun: FORMAT_VERSION, header })?;
        self.chain.seal(&header, &mut self.lines);
        self.flush()
    }

    /// Drops all that the log holds. A pipe cannot, and so keeps the first take of each step.
    pub fn start_over(&mut self, header: &Header) -> Result<()> {
        if self.destination.is_file() { self.write_header(header) } else { Ok(()) }
    }

    /// The same for what came after step `last`.
    pub fn go_back_to(&mut self, last: u64) -> Result<()> {
        if !self.destination.is_file() {
            return Ok(());
        }
        let (length, chain) = super::ends::after_step(self.destination.path(), last)?;
        self.cut(length, chain, Some(last))
    }

    fn cut(&mut self, length: u64, chain: Chain, last_step: Option<u64>) -> Result<()> {
        self.destination.truncate(length)?;
        (self.chain, self.last_step, self.layouts_written) = (chain, last_step, 0);
        self.held_detail.take_if(|(step, _)| Some(*step) > last_step);
        self.left_out = None;
        self.known.clear();
        Ok(())
    }

    pub fn path(&self) -> &Path {
        self.destination.path()
    }

    /// Removes the file.
    pub fn discard(&self) {
        self.destination.discard();
    }

    /// Appends a step, with every tensor's fingerprint if it is a check step.
    pub fn step(&mut self, step: &Step, is_check_step: bool) -> Result<()> {
        if Some(step.number) <= self.last_step {
            return Ok(());
        }
        self.last_step = Some(step.number);
        self.left_out = (step.is_left_out() && step.guarded.is_none()).then_some(step.number);
        if self.left_out.is_some() {
            return Ok(());
        } else if let Some(sums) = &step.sums {
            self.push_held_detail()?;
            return self.push(&Line::Sums((**sums).clone())).and_then(|()| self.flush());
        }
        let layout = self.introduce(step)?;
        self.push(&Line::Step(StepLine {
            step: step.number,
            layout,
            loss: step.loss,
            ms: step.milliseconds,
            microbatches: (&step.microbatches).into(),
            settings: (&step.settings).into(),
            metrics: (&step.metrics).into(),
            tags: Text(pack_tags(&step.tags).into()),
            roles: step.roles.iter().map(|role| Text(pack(&role.fingerprint).into())).collect(),
            peaks: step.roles.iter().map(|role| role.peak).collect(),
            norms: Some(Text(pack_norms((0..step.tags.len()).map_while(|slot| step.norm(slot))).into())),
            noise: step.calibration.as_ref().map(pack_calibration),
            shares: if is_check_step && step.detail.is_some() { Vec::new() } else { shares(step) },
            guard: step.guarded.clone(),
            tokens: step.tokens.clone(),
            sampler: step.sampler.clone(),
            context: step.context.clone(),
            restored: step.context.restored.as_deref().map(state_line),
        }))?;
        self.held_detail = None;
        match &step.detail {
            Some(detail) if is_check_step => self.push_detail(step.number, detail)?,
            detail => {
                self.held_detail = detail.clone().map(|detail| (step.number, detail));
                self.push_added(step)?;
            }
        }
        self.flush()
    }

    /// Appends the models' state after the last step. A further step would outdate it.
    pub fn final_state(&mut self, state: &Step) -> Result<()> {
        self.push_last_step()?;
        if let Some(sums) = &state.sums {
            return self.push(&Line::Sums((**sums).clone())).and_then(|()| self.flush());
        }
        self.push(&Line::Final(state_line(state)))?;
        self.flush()
    }

    /// Says what the recorder could not see. Reports repeat it.
    pub fn gap(&mut self, unseen: &Unseen) -> Result<()> {
        self.push(&Line::Gap(unseen.clone()))?;
        self.flush()
    }

    /// Says that another process goes on with the run.
    pub fn attempt(&mut self, attempt: Attempt) -> Result<()> {
        self.push(&Line::Attempt(attempt))?;
        self.flush()
    }

    /// Ends the log. Its file stays locked until the writer is dropped.
    pub fn finish(&mut self, ending: &Ending) -> Result<()> {
        self.push_last_step()?;
        self.push(&Line::End(ending.clone()))?;
        self.flush()?;
        self.destination.sync()
    }

    /// Writes whatever a reader lacks to name the step's tensors, and returns the layout's id.
    fn introduce(&mut self, step: &Step) -> Result<usize> {
        if let Some(id) = self.known.iter().position(|(layout, _)| Arc::ptr_eq(layout, &step.layout)) {
            let old_shapes = std::mem::replace(&mut self.known[id].1, step.shapes.clone());
            let mut changed: BTreeMap<Shape, Vec<usize>> = BTreeMap::new();
            for (slot, (old, new)) in old_shapes.iter().zip(step.shapes.iter()).enumerate() {
                if old != new {
                    changed.entry(new.clone()).or_default().push(slot);
                }
            }
            if !changed.is_empty() {
                self.push(&Line::Shapes(ShapesLine { layout: id, changed: changed.into_iter().collect() }))?;
            }
            return Ok(id);
        }

        let id = self.layouts_written % LAYOUT_IDS;
        self.layouts_written += 1;
        let entry = (step.layout.clone(), step.shapes.clone());
        match self.known.get_mut(id) {
            Some(oldest) => *oldest = entry,
            None => self.known.push(entry),
        }
        self.push(&Line::Layout(LayoutLine {
            id,
            tensors: entries(step),
            parts: step.layout.parts.clone(),
            settings: step.layout.settings.clone(),
            metrics: step.layout.metrics.clone(),
        }))?;
        Ok(id)
    }

    /// Added values have nothing to do with each other, so their role's sum cannot size any of them.
    fn push_added(&mut self, step: &Step) -> Result<()> {
        let packed = |slot| Some(Text(pack(step.own_fingerprint(slot)?).into()));
        match step.layout.added.iter().copied().map(packed).collect::<Option<Vec<_>>>() {
            Some(tensors) if !tensors.is_empty() => {
                self.push(&Line::Added(DetailLine { step: step.number, tensors }))
            }
            _ => Ok(()),
        }
    }

    fn push_last_step(&mut self) -> Result<()> {
        self.push_held_detail()?;
        self.left_out.take().map_or(Ok(()), |step| self.push(&Line::Sums(Sums { step, ..Sums::default() })))
    }

    fn push_held_detail(&mut self) -> Result<()> {
        self.held_detail.take().map_or(Ok(()), |(step, detail)| self.push_detail(step, &detail))
    }

    fn push_detail(&mut self, step: u64, detail: &[Fingerprint]) -> Result<()> {
        let (mut packed, mut ends) = (String::with_capacity(160 * detail.len()), vec![0]);
        for fingerprint in detail {
            pack_onto(fingerprint, &mut packed);
            ends.push(packed.len());
        }
        let tensors = ends.windows(2).map(|pair| Text(packed[pair[0]..pair[1]].into())).collect();
        self.push(&Line::Detail(DetailLine { step, tensors }))
    }

    fn push(&mut self, line: &Line) -> Result<()> {
        self.object.clear();
        serde_json::to_writer(&mut self.object, line)?;
        self.chain.seal(&self.object, &mut self.lines);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        ensure!(!self.broken, "{} could not be written to its end", self.destination.path().display());
        let written = self.destination.append(&self.lines);
        self.broken = written.is_err();
        self.lines.clear();
        written
    }
}

fn state_line(state: &Step) -> StateLine<'static> {
    StateLine {
        step: state.number,
        tensors: entries(state),
        parts: state.layout.parts.clone(),
        fingerprints: state.detail.iter().flatten().map(|own| Text(pack(own).into())).collect(),
    }
}

fn entries(step: &Step) -> Vec<TensorEntry> {
    let entry = |(Slot { name, phase, role, microbatch, group, dtype }, shape)| {
        (name, phase, role, microbatch, group, dtype, shape)
    };
    step.layout.slots.iter().cloned().zip(step.shapes.iter().cloned()).map(entry).collect()
}

fn shares(step: &Step) -> Vec<(usize, String, String)> {
    let packed = |role: usize| {
        let needs_f64 = step.layout.roles[role].iter().any(|&slot| step.layout.slots[slot].dtype.needs_f64());
        let pack = |sum: Fingerprint| pack(&if needs_f64 { sum } else { sum.rounded_to_f32() });
        step.share(role).map(|share| (role, pack(share.shards), pack(share.whole)))
    };
    (0..step.roles.len()).filter(|&role| step.has_shards(role)).filter_map(packed).collect()
}
