//! Gives each line of one shape its step.

use std::collections::HashMap;

use super::record::FRACTION;
use super::sheet::{Column, Lines, Sheet};
use super::vocabulary::Role;
use crate::log::import::{Kind, Numbering, StepFrom, StepSource, names};

/// A number from here on is a time of day in seconds, which counts up too.
const TIMESTAMPS: f64 = 1e9;
/// A bar shows the loss of the step before, and then its own.
const MOST_VALUES_IN_A_DRAWN_STEP: usize = 2;

/// The steps could be read in two ways.
#[derive(Debug, thiserror::Error)]
pub enum Ambiguity {
    #[error(
        "line {line} goes back to step {step}, which may be a restart or a new epoch; pass --step-from {} for a \
         restart, or --step-from order to count the lines", shown(.name)
    )]
    GoesBack { line: usize, step: u64, name: String },
    #[error(
        "line {line} has no step, and both {} and {} count up; pass --step-from with one of them, or --step-from order",
        .names[0], .names[1]
    )]
    TwoCounters { line: usize, names: [String; 2] },
    #[error(
        "at line {line} the progress bar shows several steps under one count; pass --step-from order to count the \
         changes of its values"
    )]
    LaggingBar { line: usize },
    #[error(
        "--step-from {name} names no whole number that lines such as line {line} all have; they have {known}"
    )]
    NoSuchField { name: String, line: usize, known: String },
}

fn shown(name: &str) -> String {
    shlex::try_quote(if name == FRACTION { "fraction" } else { name }).unwrap_or_default().into()
}

pub struct Numbered {
    /// One for each of the lines.
    pub steps: Vec<u64>,
    pub numbering: Numbering,
}

impl Numbered {
    pub fn restarts(&self) -> usize {
        self.steps.windows(2).filter(|pair| pair[1] < pair[0]).count()
    }

    fn varies(&self) -> bool {
        self.steps.iter().any(|&step| step != self.steps[0])
    }
}

/// Numbers the lines that the log is mainly about.
pub fn number(sheet: &Sheet, lines: &Lines, wanted: Option<&StepFrom>) -> Result<Numbered, Ambiguity> {
    let numbered = match wanted {
        Some(StepFrom::Order) => return Ok(in_order(sheet, lines)),
        Some(StepFrom::Field(name)) => by_wanted_field(sheet, lines, name)?,
        None => match by_counter(sheet, lines)?
            .or_else(|| by_heading(sheet, lines))
            .or_else(|| by_bar(sheet, lines))
        {
            Some(numbered) => numbered,
            None => by_counting_field(sheet, lines)?.unwrap_or_else(|| in_order(sheet, lines)),
        },
    };
    match lagging_row(sheet, lines, &numbered.steps).filter(|_| wanted.is_none()) {
        Some(row) => Err(Ambiguity::LaggingBar { line: sheet.rows[row].line }),
        None => Ok(numbered),
    }
}

/// The columns that every line has, the best name for a step first, and then the last fraction.
fn counters<'a>(sheet: &'a Sheet, lines: &'a Lines) -> Vec<&'a Column> {
    let complete = sheet.columns_of(lines).filter(|column| column.points.len() == lines.rows.len());
    let mut named: Vec<_> = complete
        .clone()
        .filter_map(|column| if let Role::Step(rank) = column.role { Some((rank, column)) } else { None })
        .collect();
    named.sort_by_key(|&(rank, _)| rank);
    let fraction =
        complete.filter(|column| column.role == Role::Unnamed && column.name.starts_with(FRACTION)).last();
    named.into_iter().map(|(_, column)| column).chain(fraction).collect()
}

/// The steps of other lines than the main ones, if they name one.
pub fn own_steps(sheet: &Sheet, lines: &Lines) -> Option<Numbered> {
    let column = counters(sheet, lines).into_iter().next().filter(|column| column.role != Role::Unnamed)?;
    count_through(sheet, lines, column, true).ok()
}

fn by_wanted_field(sheet: &Sheet, lines: &Lines, name: &str) -> Result<Numbered, Ambiguity> {
    let is_wanted = |column: &&Column| match name {
        "fraction" => column.role == Role::Unnamed,
        _ => column.role == Role::Step(0),
    };
    let column = counters(sheet, lines).into_iter().find(is_wanted).ok_or_else(|| {
        let named = sheet.columns_of(lines).filter(|column| column.role != Role::Unnamed);
        let known = named.take(12).map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ");
        Ambiguity::NoSuchField { name: name.into(), line: sheet.rows[lines.rows[0]].line, known }
    })?;
    count_through(sheet, lines, column, true)
}

/// Prefers a counter that runs through the whole log to one that starts again in each epoch.
fn by_counter(sheet: &Sheet, lines: &Lines) -> Result<Option<Numbered>, Ambiguity> {
    let counters = counters(sheet, lines);
    let mut found: Vec<_> =
        counters.iter().map(|column| count_through(sheet, lines, column, false)).collect();
    let best = [false, true].into_iter().find_map(|through_epochs| {
        let fits = |own: &Numbered| own.varies() && own.numbering.through_epochs == through_epochs;
        found.iter().position(|numbered| numbered.as_ref().is_ok_and(fits))
    });
    if let Some(index) = best.or(found.iter().position(Result::is_err)) {
        return found.swap_remove(index).map(Some);
    }
    let epochs = sheet
        .columns_of(lines)
        .filter(|column| column.role == Role::Epoch && counts_up(sheet, lines, column));
    let by_epoch = epochs.map(|column| count_through(sheet, lines, column, true)).next().transpose()?;
    // A run may end in its first step, but a number that never changes in a long log is a setting.
    let is_one_step = lines.rows.len() == 1
        || counters
            .first()
            .is_some_and(|column| names::step_rank(&column.name).is_some() && !column.name.ends_with('s'));
    Ok(by_epoch.filter(|_| lines.rows.len() > 1 || found.is_empty()).or(found
        .into_iter()
        .flatten()
        .next()
        .filter(|_| is_one_step)))
}

/// The step may stand on a line of its own, above each line of results.
fn by_heading(sheet: &Sheet, lines: &Lines) -> Option<Numbered> {
    let mut headings = sheet.shapes.iter().filter(|other| {
        other.shape != lines.shape
            && other.rows.len() > 1
            && !other.shape.is_bar
            && other.shape.evaluation.is_none()
    });
    headings.find_map(|heading| {
        let above = |row: &usize| heading.rows.partition_point(|own| own < row).checked_sub(1);
        let above: Vec<_> = lines.rows.iter().map(above).collect::<Option<_>>()?;
        let Numbered { steps, numbering } = by_counter(sheet, heading).ok()??;
        let steps: Vec<_> = above.into_iter().map(|index| steps[index]).collect();
        steps.windows(2).all(|pair| pair[0] != pair[1]).then_some(Numbered { steps, numbering })
    })
}

/// A progress bar may be drawn just before each line. Its count can lag, so it must rise in equal steps.
fn by_bar(sheet: &Sheet, lines: &Lines) -> Option<Numbered> {
    let mut bars = sheet.shapes.iter().filter(|other| other.shape.is_bar && other.shape != lines.shape);
    bars.find_map(|bar| {
        let counts = &counters(sheet, bar).pop()?.points;
        let above = |&row: &usize| counts[..counts.partition_point(|count| count.step < row as u64)].last();
        let steps: Vec<_> =
            lines.rows.iter().map(|row| Some(above(row)?.value as u64)).collect::<Option<_>>()?;
        let is_even = steps.len() > 2
            && (1..).zip(&steps).all(|(index, &step)| steps[0].checked_mul(index) == Some(step));
        let numbering = Numbering { source: StepSource::Fraction, through_epochs: false };
        (is_even && steps[0] > 0).then_some(Numbered { steps, numbering })
    })
}

fn by_counting_field(sheet: &Sheet, lines: &Lines) -> Result<Option<Numbered>, Ambiguity> {
    let is_candidate = |column: &&Column| {
        let is_small = column.points.iter().all(|point| (0.0..TIMESTAMPS).contains(&point.value));
        column.is_whole
            && !column.is_score
            && column.role != Role::Metric(Kind::Cost)
            && is_small
            && column.points.len() == lines.rows.len()
    };
    let mut found = Vec::new();
    for column in sheet.columns_of(lines).filter(is_candidate) {
        let numbered = count_through(sheet, lines, column, false).ok();
        found.extend(
            numbered.filter(|numbered| is_regular(&numbered.steps)).map(|numbered| (column, numbered)),
        );
    }
    // A count of samples or of tokens says less than any other.
    if found.iter().any(|(column, _)| column.role != Role::Metric(Kind::Bookkeeping)) {
        found.retain(|(column, _)| column.role != Role::Metric(Kind::Bookkeeping));
    }
    found.dedup_by(|(_, later), (_, earlier)| later.steps == earlier.steps);
    if let [(first, _), (second, _), ..] = &found[..]
        && [first, second].iter().all(|column| column.role != Role::Unnamed)
    {
        let names = [first, second].map(|column| column.name.clone());
        return Err(Ambiguity::TwoCounters { line: sheet.rows[lines.rows[0]].line, names });
    }
    found.sort_by_key(|(column, _)| column.role != Role::Unnamed);
    Ok(found.pop().map(|(column, Numbered { steps, numbering })| {
        let name = (column.role != Role::Unnamed).then(|| column.name.clone());
        Numbered { steps, numbering: Numbering { source: StepSource::Counter(name), ..numbering } }
    }))
}

/// Whether the steps rise, and mostly by the same amount, which seconds and sizes do not.
fn is_regular(steps: &[u64]) -> bool {
    let mut gaps: Vec<_> = steps.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
    gaps.sort_unstable();
    gaps.first().is_some_and(|&least| least > 0)
        && 2 * gaps.iter().filter(|&&gap| gap == gaps[gaps.len() / 2]).count() >= gaps.len()
}

/// Whether each rank's lines have whole numbers that rise.
fn counts_up(sheet: &Sheet, lines: &Lines, column: &Column) -> bool {
    let mut latest = HashMap::new();
    column.points.len() == lines.rows.len()
        && column.points.iter().all(|point| {
            let before = latest.insert(sheet.rows[point.step as usize].rank, point.value);
            point.value.fract() == 0.0 && before.is_none_or(|before| before < point.value)
        })
}

fn in_order(sheet: &Sheet, lines: &Lines) -> Numbered {
    let subject = subject(sheet, lines).filter(|_| lines.shape.is_bar);
    let mut counts = HashMap::<_, (u64, Option<u64>)>::new();
    let step = |(index, &row): (usize, &usize)| {
        let (count, drawn) = counts.entry(sheet.rows[row].rank).or_default();
        let value = subject.map(|column| column.points[index].value.to_bits());
        *count += u64::from(value.is_none() || std::mem::replace(drawn, value) != value);
        *count
    };
    let steps = lines.rows.iter().enumerate().map(step).collect();
    Numbered { steps, numbering: Numbering { source: StepSource::Order, through_epochs: false } }
}

/// The first result that all the lines have.
fn subject<'a>(sheet: &'a Sheet, lines: &'a Lines) -> Option<&'a Column> {
    sheet.columns_of(lines).find(|column| column.is_result() && column.points.len() == lines.rows.len())
}

/// tqdm updates its count only ten times a second, and its values whenever it is told.
fn lagging_row(sheet: &Sheet, lines: &Lines, steps: &[u64]) -> Option<usize> {
    let subject = subject(sheet, lines).filter(|_| lines.shape.is_bar)?;
    let mut drawn = HashMap::<_, (u64, Vec<u64>)>::new();
    let mut rows = lines.rows.iter().zip(steps).zip(&subject.points);
    let lagging = rows.find(|&((&row, &step), point)| {
        let (latest, values) = drawn.entry(sheet.rows[row].rank).or_default();
        if std::mem::replace(latest, step) != step {
            values.clear();
        }
        values.extend(Some(point.value.to_bits()).filter(|bits| !values.contains(bits)));
        values.len() > MOST_VALUES_IN_A_DRAWN_STEP
    });
    lagging.map(|((&row, _), _)| row)
}

/// How far one rank has counted.
struct Progress {
    first: u64,
    last: u64,
    /// The distance between its last two counts.
    gap: u64,
    total: Option<u64>,
    epoch: Option<u32>,
    /// The steps of the earlier epochs.
    offset: u64,
}

/// Reads a counter, and counts on where it starts again in a new epoch.
///
/// If it `is_trusted`, a return to the first step with no sign of a new epoch is a restart.
fn count_through(
    sheet: &Sheet,
    lines: &Lines,
    column: &Column,
    is_trusted: bool,
) -> Result<Numbered, Ambiguity> {
    let (mut ranks, mut offsets) = (HashMap::new(), HashMap::new());
    let (mut steps, mut through_epochs) = (Vec::with_capacity(lines.rows.len()), false);
    let (is_constant, subject) = (!column.varies(), subject(sheet, lines));
    for (index, point) in column.points.iter().enumerate() {
        let (row, count, total) = (sheet.rows[point.step as usize], point.value as u64, column.total(index));
        let start = Progress { first: count, last: count, gap: 0, total, epoch: row.epoch, offset: 0 };
        let own = ranks.entry(row.rank).or_insert(start);
        let is_new_epoch = row.epoch > own.epoch && own.epoch.is_some() && column.role != Role::Epoch;
        let is_at_start = count <= own.first.saturating_add(own.gap);
        let was_complete = own.total.is_some_and(|total| own.last.saturating_add(own.gap.max(1)) >= total);
        let starts_again = match count.cmp(&own.last) {
            std::cmp::Ordering::Less => is_new_epoch || lines.shape.is_bar || (was_complete && is_at_start),
            std::cmp::Ordering::Equal => is_new_epoch && (total == Some(count) || is_constant),
            std::cmp::Ordering::Greater => false,
        };
        if starts_again {
            let length = own.total.unwrap_or(own.last.saturating_add((own.first == 0).into()));
            let epochs = row.epoch.zip(own.epoch).map_or(1, |(new, old)| new.saturating_sub(old).max(1));
            own.offset = own.offset.saturating_add(length.saturating_mul(epochs.into()));
            through_epochs = true;
        } else if count <= own.first && own.last > own.first.saturating_add(own.gap) && !is_trusted {
            // A restart of a deterministic run begins with the same value, and a new epoch does not.
            if subject.is_none_or(|subject| subject.points[index].value != subject.points[0].value) {
                return Err(Ambiguity::GoesBack { line: row.line, step: count, name: column.name.clone() });
            }
        }
        // Ranks without a label, and a restart, come back to an epoch that has begun already.
        if index == 0 || row.epoch != own.epoch {
            own.offset = *offsets.entry(row.epoch).or_insert(own.offset);
        }
        own.gap = if count > own.last { count - own.last } else { own.gap };
        (own.last, own.total, own.epoch) = (count, total, row.epoch);
        steps.push(count.saturating_add(own.offset));
    }
    let first_epoch = sheet.rows[lines.rows[0]].epoch.filter(|_| through_epochs);
    let before_log =
        u64::from(first_epoch.unwrap_or(0).saturating_sub(1)).saturating_mul(column.total(0).unwrap_or(0));
    steps.iter_mut().for_each(|step| *step = step.saturating_add(before_log).min(1 << 62));
    let source = if column.role == Role::Unnamed {
        StepSource::Fraction
    } else {
        StepSource::Field(column.name.clone())
    };
    Ok(Numbered { steps, numbering: Numbering { source, through_epochs } })
}
