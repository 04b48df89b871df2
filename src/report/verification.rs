//! The report of `verify`.

use serde_json::json;

use super::wording::{self, Remedies, percent, place, steps};
use super::{Document, Report, indented};
use crate::compare::Comparison;
use crate::log::Number;
use crate::verdict::{Location, Verdict};
use crate::verify::{Answer, Measured, Verification};

const REMEDIES: Remedies = Remedies { can_choose_steps: false };
const QUESTIONS: [&str; 3] = ["Same bits", "Same mathematics", "As accurate"];
const MOST_RANKED: usize = 5;

impl Report {
    pub fn of_verification(verification: &Verification) -> Self {
        let mut report = words(verification);
        // The Python interface gets the text and the JSON of one run.
        let document = Document::from(words(verification));
        report.view.verify["text"] = document.brief_text().into();
        report.view.verify["details"] = document.render(super::Format::Text).into();
        report
    }
}

fn words(verification: &Verification) -> Report {
    let Verification { outcome, bits, mathematics, accuracy, is_inference } = verification;
    let mut report = Report::new(outcome, REMEDIES);
    let measured = accuracy.as_ref().and_then(|own| own.as_ref().ok());
    let compared = mathematics.iter().chain(bits).find(|own| own.steps_compared > 0);
    let count = compared.map(|own| own.steps_compared).or(measured.map(|own| own.steps)).unwrap_or(0);
    let (answers, reasons) = (verification.answers(), reasons(verification));
    if outcome.passed() {
        let what = match answers {
            _ if bits.is_none() => "no clear loss of precision",
            [_, Answer::Yes, Answer::Yes] => "the same training",
            [_, Answer::Yes, Answer::No] => "the same training in a lower dtype",
            _ => "the same training as far as is known",
        };
        let what = if *is_inference { what.replace("training", "inference") } else { what.into() };
        (report.headline, report.summary) = (format!(": {what}, over {}", steps(count)), Vec::new());
    } else if let Some(first) = outcome.location().filter(|_| outcome.failed()) {
        report.headline = format!(" at {}", place(first, compared.and_then(|own| own.ranks)));
    }
    if bits.is_some() {
        let rows = QUESTIONS.iter().zip(answers).zip(&reasons);
        let row = |((question, answer), reason): ((&&str, Answer), &String)| {
            format!("{question:<18} {:<7} {reason}", json!(answer).as_str().unwrap_or_default())
        };
        report.summary.extend(rows.map(row));
    }
    if mathematics.as_ref().is_some_and(|own| own.may_be_other_masks) {
        report.summary.push("If only dropout's masks differ, pass --fixed-dropout.".into());
    }
    if let Some(Measured { modules, weights, is_lower_precision, .. }) = measured
        && (bits.is_none() || *is_lower_precision)
    {
        if bits.is_none() {
            let module = modules
                .first()
                .map(|(name, error)| format!("{name} adds the most error: {:.2}.", Number(*error)));
            let weight = weights
                .first()
                .map(|(name, share)| format!("{name} loses the most of its update: {}.", percent(*share)));
            report.essentials = Some(module.into_iter().chain(weight).collect());
        }
        report.add_ranking("The modules that add the most error:", modules, |error| {
            format!("{:.2}", Number(error))
        });
        report.add_ranking("The weights that lose the most of their updates:", weights, percent);
    }
    if let Some(compared) = compared {
        (report.view.ranks, report.view.agreement) = (compared.ranks, compared.agreement);
        report.view.pairing.clone_from(&compared.pairing);
    }
    report.view.steps_compared = count;
    report.view.differences = bits.iter().flat_map(|own| own.differences.clone()).collect();
    // The user has just typed both commands, and knows that they differ.
    report.view.differences.retain(|own| !["command", "script_sha256"].contains(&own.name.as_str()));
    report.add_context();
    let answer = |index: usize| json!({"answer": answers[index], "reason": reasons[index]});
    report.view.verify = json!({"bits": answer(0), "mathematics": answer(1), "accuracy": answer(2)});
    if let Some(Measured { ratio, typical, modules, weights, outputs, .. }) = measured {
        let figures = [
            ("ratio", json!(ratio)),
            ("typical", json!(typical)),
            ("modules", json!(modules)),
            ("weights", json!(weights)),
        ];
        figures.into_iter().for_each(|(name, value)| report.view.verify["accuracy"][name] = value);
        report.errors = Some(outputs.clone());
    }
    report
}

impl Report {
    fn add_ranking(&mut self, title: &str, ranked: &[(String, f64)], show: fn(f64) -> String) {
        if !ranked.is_empty() {
            self.body.push(title.into());
            let rows =
                ranked.iter().take(MOST_RANKED).map(|(name, value)| format!("{:<8} {name}", show(*value)));
            self.body.extend(indented(rows));
        }
    }
}

/// What each of the three answers rests on.
fn reasons(Verification { bits, mathematics, accuracy, .. }: &Verification) -> [String; 3] {
    if bits.as_ref().is_some_and(|bits| bits.outcome.is(Verdict::Identical)) {
        return ["in every tensor", "since the bits are the same", "since the bits are the same"]
            .map(String::from);
    }
    let of_bits = bits.as_ref().map(|bits| bits.first_difference().map_or_else(|| why_unknown(bits), from));
    let of_mathematics =
        mathematics.as_ref().map(|own| match (own.outcome.verdict(), own.outcome.location()) {
            (Some(Verdict::Equivalent), _) => match own.agreement.map_or(0.0, |own| own.largest) {
                0.0 => "to the last bit in float64".into(),
                largest => format!("within {:.1} in float64", Number(largest)),
            },
            (Some(Verdict::Diverged), Some(first)) => from(first),
            _ => why_unknown(own),
        });
    let of_accuracy = accuracy.as_ref().map(|own| match own {
        Err(failure) => failure.to_string(),
        Ok(Measured { loss: Some(loss), .. }) => from(&loss.location),
        Ok(Measured { doubt: Some(doubt), .. }) => {
            format!(
                "at step {}, {}; rounding may have flipped a ReLU or a route",
                doubt.step,
                wording::location(doubt)
            )
        }
        Ok(Measured { ratio: Some(ratio), .. }) => {
            format!("the first step is at most {:.1} times as far from float64 as before", ratio.max(1.0))
        }
        Ok(Measured { typical: [old, new], .. }) => {
            let before = old.map(|old| format!(", and was {:.2}", Number(old))).unwrap_or_default();
            format!("the typical error against float64 is {:.2}{before}", Number(new.unwrap_or(0.0)))
        }
    });
    [of_bits, of_mathematics, of_accuracy].map(|reason| reason.unwrap_or_else(|| "not measured".into()))
}

fn from(first: &Location) -> String {
    let tensor = first.tensor.as_ref().map(|name| format!(", {name}"));
    format!("from step {}{}", first.step, tensor.unwrap_or_default())
}

fn why_unknown(comparison: &Comparison) -> String {
    let obstacle = wording::obstacle(&comparison.outcome, REMEDIES);
    obstacle
        .or_else(|| comparison.outcome.location().map(wording::location))
        .unwrap_or_default()
        .replace('\n', ". ")
}
