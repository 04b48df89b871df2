//! Reads a log step by step, in memory that does not grow with its length.

use std::io::BufRead;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, ensure};

use super::lines::SealedLines;
use super::packed::{unpack, unpack_calibration, unpack_norms, unpack_tags};
use super::read_ahead::Lines;
use super::wire::{
    DetailLine, LAYOUT_IDS, LayoutLine, Line, MAGIC, ShapesLine, StateLine, StepLine, TensorEntry, Text,
};
use super::{Attempt, Ending, Header, Layout, LogError, Outcome, RoleSummary, Shape, Slot, Step, Unseen};
use crate::fingerprint::Fingerprint;

const MOST_GAPS: usize = 100;
const MOST_ATTEMPTS: usize = 1 << 16;

/// Reads one log.
pub struct Reader {
    lines: Lines,
    scratch: String,
    header: Header,
    format: u64,
    decoder: Decoder,
    /// What went wrong after the held step, which is still good.
    failure: Option<Error>,
    done: bool,
}

impl Reader {
    /// Opens a log and checks its header.
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(super::compression::open(path)?, path.display().to_string())
    }

    /// Whether a file that starts so is, or was to be, one of our own logs.
    pub(super) fn recognises(start: &[u8]) -> bool {
        let start: Vec<_> =
            start.iter().copied().filter(|byte| (1..128).contains(byte)).take(MAGIC.len()).collect();
        MAGIC.starts_with(&start)
    }

    /// Reads a log from anywhere. Messages call it `name`.
    pub fn new(input: impl BufRead + Send + 'static, name: String) -> Result<Self> {
        let (lines, mut header) = SealedLines::start(Box::new(input), name)?;
        header.bring_up_from(lines.format);
        Ok(Self {
            format: lines.format,
            lines: Lines::new(lines),
            scratch: String::new(),
            header,
            decoder: Decoder::default(),
            failure: None,
            done: false,
        })
    }

    /// From here on, steps come without their metrics, which no comparison reads.
    pub fn skip_metrics(&mut self) {
        self.decoder.skips_metrics = true;
    }

    /// From here on, a second thread checks the seals. Not for a pipe.
    pub fn read_ahead(&mut self) {
        self.lines.read_ahead();
    }

    /// What messages call this log.
    pub fn name(&self) -> &str {
        &self.lines.name
    }

    /// The header.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Whether today's steps may be added to it.
    pub fn can_be_continued(&self) -> bool {
        self.format == super::FORMAT_VERSION
    }

    pub(super) fn format(&self) -> u64 {
        self.format
    }

    /// What the recorder could not see, as far as the log has been read.
    pub fn unseen(&self) -> &[Unseen] {
        &self.decoder.unseen
    }

    /// The restarts of the run, as far as the log has been read.
    pub fn attempts(&self) -> &[Attempt] {
        &self.decoder.attempts
    }

    /// The models as the script has left them, once all steps have been read.
    pub fn final_state(&self) -> Option<&Step> {
        self.decoder.final_state.as_ref().filter(|state| Some(state.number) > self.decoder.last_number)
    }

    /// How the run ended, once the end record has been read.
    pub fn ending(&self) -> Option<&Ending> {
        self.decoder.ending.as_ref()
    }

    /// The next step. After the last one, a log whose run did not finish gives one error.
    pub fn next_step(&mut self) -> Result<Option<Step>> {
        while !self.done {
            match self.read_line() {
                Ok(Some(step)) => return Ok(Some(step)),
                Ok(None) => {}
                Err(error) => (self.failure, self.done) = (Some(error), true),
            }
        }
        match self.decoder.held.take() {
            Some(step) => Ok(Some(step)),
            None => self.failure.take().map_or(Ok(None), Err),
        }
    }

    fn read_line(&mut self) -> Result<Option<Step>> {
        if !self.lines.advance()? {
            return Err(
                LogError::CutOff { name: self.name().into(), last_step: self.decoder.last_number }.into()
            );
        }
        let whole_step = Line::parse(self.lines.line(), self.decoder.skips_metrics, &mut self.scratch)
            .and_then(|line| self.decoder.accept(line));
        let whole_step = whole_step
            .with_context(|| format!("line {} of {} is malformed", self.lines.number, self.name()))?;
        if let Some(Ending { outcome, reason, .. }) = self.decoder.ending.clone() {
            self.done = true;
            self.lines.expect_end()?;
            let last_step = self.decoder.last_number;
            ensure!(
                outcome == Outcome::Finished,
                LogError::Unfinished { name: self.name().into(), last_step, reason }
            );
        }
        Ok(whole_step)
    }
}

/// Turns lines into steps.
#[derive(Default)]
struct Decoder {
    layouts: [Option<Known>; LAYOUT_IDS],
    /// The newest step, held until it is clear whether a detail line follows.
    held: Option<Step>,
    last_number: Option<u64>,
    final_state: Option<Step>,
    unseen: Vec<Unseen>,
    attempts: Vec<Attempt>,
    ending: Option<Ending>,
    skips_metrics: bool,
}

struct Known {
    layout: Arc<Layout>,
    shapes: Arc<Vec<Shape>>,
}

impl Decoder {
    /// Returns a step once nothing more can be added to it.
    fn accept(&mut self, line: Line) -> Result<Option<Step>> {
        match line {
            Line::Layout(line) => self.define(line)?,
            Line::Shapes(line) => self.reshape(line)?,
            Line::Step(line) => {
                let step = self.decode(line)?;
                return Ok(self.held.replace(step));
            }
            Line::Detail(line) => return self.add_detail(&line).map(Some),
            Line::Added(line) => self.add_added(&line)?,
            Line::Final(line) => self.final_state = Some(state(line)?),
            Line::Sums(sums) if sums.is_final => self.final_state = Some(sums.into_step()?),
            Line::Sums(sums) => {
                ensure!(self.last_number < Some(sums.step), "step {} is out of order", sums.step);
                self.last_number = Some(sums.step);
                return Ok(self.held.replace(sums.into_step()?));
            }
            Line::Gap(unseen) if self.unseen.len() < MOST_GAPS && !self.unseen.contains(&unseen) => {
                self.unseen.push(unseen)
            }
            Line::Attempt(attempt) if self.attempts.len() < MOST_ATTEMPTS => self.attempts.push(attempt),
            Line::Gap(_) | Line::Attempt(_) => {}
            Line::End(ending) => self.ending = Some(ending),
        }
        Ok(None)
    }

    fn define(&mut self, line: LayoutLine) -> Result<()> {
        let (slots, shapes) = slots_and_shapes(line.tensors)?;
        let layout = Arc::new(Layout::new(slots, line.settings, line.metrics)?.with_parts(line.parts)?);
        let entry =
            self.layouts.get_mut(line.id).with_context(|| format!("layout id {} is too large", line.id))?;
        *entry = Some(Known { layout, shapes: Arc::new(shapes) });
        Ok(())
    }

    fn known(&mut self, id: usize) -> Result<&mut Known> {
        self.layouts.get_mut(id).and_then(Option::as_mut).ok_or_else(|| anyhow!("layout {id} is not defined"))
    }

    fn reshape(&mut self, line: ShapesLine) -> Result<()> {
        let shapes = Arc::make_mut(&mut self.known(line.layout)?.shapes);
        for (shape, slots) in line.changed {
            super::layout::check_rank(&shape)?;
            for slot in slots {
                *shapes.get_mut(slot).with_context(|| format!("there is no tensor {slot}"))? = shape.clone();
            }
        }
        Ok(())
    }

    fn decode(&mut self, line: StepLine) -> Result<Step> {
        ensure!(self.last_number < Some(line.step), "step {} is out of order", line.step);
        let skips_metrics = self.skips_metrics;
        let Known { layout, shapes } = self.known(line.layout)?;
        let tags = unpack_tags(&line.tags.0)?;
        let norms = line.norms.map_or(Ok(Vec::new()), |norms| unpack_norms(&norms.0))?;
        let calibration = line.noise.as_ref().map(unpack_calibration).transpose()?;
        let fits_layout = tags.len() == layout.slots.len()
            && [0, tags.len()].contains(&norms.len())
            && calibration.as_ref().is_none_or(|noise| {
                (noise.norms.len(), noise.roles.len()) == (tags.len(), layout.roles.len())
                    && [0, tags.len()].contains(&noise.distances.len())
            })
            && line.roles.len() == layout.roles.len()
            && line.peaks.len() == layout.roles.len()
            && line.peaks.iter().enumerate().all(|(role, &peak)| layout.role_of.get(peak) == Some(&role))
            && line.settings.len() == layout.settings.len()
            && (skips_metrics || line.metrics.len() == layout.metrics.len());
        ensure!(fits_layout, "step {} does not fit its layout", line.step);
        let mut roles: Vec<_> = line
            .peaks
            .iter()
            .map(|&peak| RoleSummary { fingerprint: Fingerprint::default(), peak, share: None })
            .collect();
        for (text, role) in line.roles.iter().zip(&mut roles) {
            unpack(&text.0, &mut role.fingerprint)?;
        }
        for (role, shards, whole) in &line.shares {
            let share = roles
                .get_mut(*role)
                .with_context(|| format!("there is no role {role}"))?
                .share
                .insert(Box::default());
            unpack(shards, &mut share.shards)?;
            unpack(whole, &mut share.whole)?;
        }
        let step = Step {
            number: line.step,
            layout: layout.clone(),
            shapes: shapes.clone(),
            tags,
            norms,
            calibration,
            roles,
            settings: line.settings.into_owned(),
            metrics: line.metrics.into_owned(),
            loss: line.loss,
            microbatches: line.microbatches.into_owned(),
            detail: None,
            added: Vec::new(),
            milliseconds: line.ms,
            guarded: line.guard,
            tokens: line.tokens,
            sampler: line.sampler,
            context: super::Context {
                restored: line.restored.map(state).transpose()?.map(Arc::new),
                ..line.context
            },
            sums: None,
        };
        self.last_number = Some(step.number);
        Ok(step)
    }

    fn add_detail(&mut self, line: &DetailLine) -> Result<Step> {
        let detail = self.unpack_for_held(line, |step| step.tags.len())?;
        let step = self.held.take().context("no step comes before it")?;
        Ok(Step { detail: Some(detail), added: Vec::new(), ..step })
    }

    fn add_added(&mut self, line: &DetailLine) -> Result<()> {
        let added = self.unpack_for_held(line, |step| step.layout.added.len())?;
        self.held.as_mut().context("no step comes before it")?.added = added;
        Ok(())
    }

    /// The line's fingerprints, of which the held step must need exactly `count`.
    fn unpack_for_held(&self, line: &DetailLine, count: fn(&Step) -> usize) -> Result<Vec<Fingerprint>> {
        let fits = |step: &Step| step.number == line.step && count(step) == line.tensors.len();
        ensure!(
            self.held.as_ref().is_some_and(fits),
            "the detail of step {} does not fit the step before it",
            line.step
        );
        unpack_all(&line.tensors)
    }
}

fn state(line: StateLine) -> Result<Step> {
    let (slots, shapes) = slots_and_shapes(line.tensors)?;
    ensure!(slots.len() == line.fingerprints.len(), "the state does not fit its tensors");
    let layout = Layout::new(slots, Vec::new(), Vec::new())?.with_parts(line.parts)?;
    Ok(Step::of_tensors(line.step, layout, shapes, unpack_all(&line.fingerprints)?))
}

fn slots_and_shapes(tensors: Vec<TensorEntry>) -> Result<(Vec<Slot>, Vec<Shape>)> {
    tensors.iter().try_for_each(|(.., shape)| super::layout::check_rank(shape))?;
    let split = |(name, phase, role, microbatch, group, dtype, shape)| {
        (Slot { name, phase, role, microbatch, group, dtype }, shape)
    };
    Ok(tensors.into_iter().map(split).unzip())
}

fn unpack_all(texts: &[Text]) -> Result<Vec<Fingerprint>> {
    let mut fingerprints = vec![Fingerprint::default(); texts.len()];
    for (text, fingerprint) in texts.iter().zip(&mut fingerprints) {
        unpack(&text.0, fingerprint)?;
    }
    Ok(fingerprints)
}
