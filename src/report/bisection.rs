//! What a bisection adds to the report for people.

use super::overview::table;
use crate::bisect::{Bisection, Operator, Repeatability, Weight};
use crate::compare::{Findings, Verdict};
use crate::log::Number;

pub fn lines(bisection: &Bisection, findings: &Findings) -> Vec<String> {
    let mut lines = Vec::new();
    lines.extend(
        bisection.weights.iter().flat_map(|weights| weight_table(weights)).map(|row| format!("    {row}")),
    );
    for split in bisection.splits.iter().flatten() {
        let outcome = match (split.verdict, split.step) {
            (_, Some(step)) => format!("diverged at step {step}"),
            (Verdict::Identical, _) => "the same split as the first size".into(),
            (Verdict::Rounding, _) => "only rounding".into(),
            _ => "no verdict".into(),
        };
        let mark = if bisection.coarsest_split == Some(split.microbatch_size) {
            " (the coarsest split that shows it)"
        } else {
            ""
        };
        lines.push(format!("Microbatch size {}: {outcome}{mark}", split.microbatch_size));
    }
    lines.extend(bisection.operator.iter().flat_map(operator));
    lines.extend(bisection.repeatability.map(|repeatability| {
        match repeatability {
            Repeatability::Transient => "Transient: a third run did not have the fault.",
            Repeatability::Repeatable => "Repeatable: both sides gave the same bits again.",
            Repeatability::DiffersEveryTime => "It differs every time: a further run agreed with neither.",
        }
        .into()
    }));
    if let Some(settings) = bisection.settings.as_ref().filter(|settings| !settings.is_empty()) {
        lines.push("The smallest set of settings that causes it:".into());
        lines.extend(settings.iter().map(|name| {
            let difference = findings.differences.iter().find(|difference| difference.name == *name);
            format!(
                "  {name}{}",
                difference.map(|difference| format!(": {}", difference.change())).unwrap_or_default()
            )
        }));
    }
    lines.extend(bisection.remark.clone());
    lines.extend(super::text::context(findings));
    lines.extend(
        (bisection.runs > 0)
            .then(|| format!("The logs of all {} runs are in {}", bisection.runs, bisection.logs.display())),
    );
    lines
}

fn weight_table(weights: &[Weight]) -> Vec<String> {
    let count = |count: Option<u64>| count.map_or("?".into(), |count| count.to_string());
    let number = |value: Option<f64>| value.map_or("?".into(), |value| format!("{:.4}", Number(value)));
    let mut rows = vec![
        ["microbatch", "tokens", "loss tokens", "weight had", "weight needed", "factor"]
            .map(String::from)
            .to_vec(),
    ];
    rows.extend(weights.iter().map(|row| {
        vec![
            row.microbatch.to_string(),
            count(row.tokens),
            count(row.loss_tokens),
            number(row.had),
            number(row.needed),
            number(row.factor),
        ]
    }));
    table(&rows)
}

fn operator(operator: &Operator) -> Vec<String> {
    let node = operator.backward_of.as_ref().map(|node| format!(" in backward ({node})")).unwrap_or_default();
    let module =
        operator.module.as_ref().map(|module| format!(", in the module {module}")).unwrap_or_default();
    let mut lines = vec![format!("Operator {}{node}{module}", operator.name)];
    lines.extend(
        operator
            .source
            .iter()
            .map(|source| format!("  {source}: {}", operator.code.as_deref().unwrap_or_default())),
    );
    lines.push(format!("  {}", operator.text));
    lines
}
