//! The report on a bisection.

use serde_json::json;

use super::overview::table;
use super::wording::{self, Remedies};
use super::{Report, indented};
use crate::bisect::{
    Bisection, Blame, Culprit, DeadEnd, Draw, Drawn, Operator, Repeatability, Search, Split, Weight,
};
use crate::log::Number;
use crate::verdict::{Side, Verdict};

impl Report {
    pub fn of_bisection(Bisection { comparison, logs, runs, search }: &Bisection) -> Self {
        let mut report = Self::start_comparison(comparison, Remedies { can_choose_steps: false });
        report.add_warnings(&comparison.warnings);
        report.view.bisect = json!({
            "logs": logs.to_string_lossy(),
            "runs": runs,
            "splits": null,
            "coarsest_split": null,
            "layer": null,
            "weights": null,
            "repeatability": null,
            "operator": null,
            "draw": null,
            "settings": null,
            "remark": null,
        });
        match search {
            Search::NotNeeded => {}
            Search::Microbatches { splits, coarsest, layer, weights } => {
                report
                    .body
                    .extend(indented(indented(weights.iter().flat_map(|weights| weight_table(weights)))));
                report.body.extend(splits.iter().map(|split| split_line(split, *coarsest)));
                let split = |split: &Split| json!({"microbatch_size": split.microbatch_size, "verdict": split.verdict, "step": split.step});
                let fields = &mut report.view.bisect;
                (fields["splits"], fields["coarsest_split"]) =
                    (splits.iter().map(split).collect(), json!(coarsest));
                (fields["layer"], fields["weights"]) = (json!(layer), json!(weights));
            }
            Search::Commands { repeatability, culprit } => {
                match culprit {
                    Ok(Culprit::Operator(operator)) => report.add_operator(operator),
                    Ok(Culprit::Draw(draw)) => report.add_draw(draw),
                    Err(_) => {}
                }
                report.body.extend(repeatability.map(|found| repeatability_line(found).into()));
                report.view.bisect["repeatability"] = json!(repeatability);
                report.add_dead_end(culprit.as_ref().err());
            }
            Search::Settings(found) => {
                report.add_settings(found.as_deref().unwrap_or_default());
                report.add_dead_end(found.as_ref().err());
            }
        }
        report.add_context();
        report
            .body
            .extend((*runs > 0).then(|| format!("The logs of all {runs} runs are in {}", logs.display())));
        report
    }

    fn add_operator(&mut self, operator: &Operator) {
        let Operator { name, backward_of, module, source, code, .. } = operator;
        let node = backward_of.as_ref().map(|node| format!(" in backward ({node})")).unwrap_or_default();
        let inside = module.as_ref().map(|module| format!(", in the module {module}")).unwrap_or_default();
        let text = blame(operator);
        self.body.push(format!("Operator {name}{node}{inside}"));
        self.body.extend(
            source.iter().map(|source| format!("  {source}: {}", code.as_deref().unwrap_or_default())),
        );
        self.body.push(format!("  {text}"));
        self.view.bisect["operator"] = json!({"name": name, "backward_of": backward_of, "module": module, "source": source, "code": code, "text": text});
    }

    fn add_draw(&mut self, Draw { line, only_in }: &Draw) {
        let Drawn { generator, source, code, caller, functions, is_loader, .. } = line;
        self.body.push(match only_in {
            Some(side) => format!("Only the {} draws from {generator} here:", caller_name(*side)),
            None => format!("This line leaves {generator} in another state on each side:"),
        });
        self.body.push(format!("  {source}: {code}"));
        self.body.extend((functions.len() > 1).then(|| format!("  in {}", functions.join(", called by "))));
        self.body.extend(caller.iter().map(|(source, code)| format!("  from {source}: {code}")));
        let remedy = match only_in {
            None => "It seeds otherwise, or takes another amount of numbers.",
            Some(_) if *is_loader => {
                "Iterating a DataLoader draws a seed, even without shuffling. Give it generator=torch.Generator(), or run \
                 the evaluation inside torch.random.fork_rng()."
            }
            Some(_) if generator.starts_with("torch") => {
                "Give it a generator of its own, or run it inside torch.random.fork_rng()."
            }
            Some(_) => "Give it a generator of its own.",
        };
        self.body.push(format!("  {remedy}"));
        let called_from = caller.as_ref().map(|(source, _)| source);
        self.view.bisect["draw"] = json!({
            "generator": generator, "source": source, "code": code, "functions": functions, "called_from": called_from,
            "only_in": only_in.map(caller_name), "text": remedy,
        });
    }

    fn add_settings(&mut self, names: &[String]) {
        self.view.bisect["settings"] = json!(names);
        if !names.is_empty() {
            self.body.push("The smallest set of settings that causes it:".into());
        }
        for name in names {
            let difference = self.view.differences.iter().find(|difference| difference.name == *name);
            let change = difference.map(|difference| format!(": {}", wording::change(difference)));
            self.body.push(format!("  {name}{}", change.unwrap_or_default()));
        }
    }

    fn add_dead_end(&mut self, dead_end: Option<&DeadEnd>) {
        let Some(dead_end) = dead_end else { return };
        let remark: String = match dead_end {
            DeadEnd::RepeatFailed(failure) => format!("The search ended here: {failure}"),
            DeadEnd::TraceFailed(failure) => format!("No operator is named: {failure}"),
            DeadEnd::Transient => "A fault that does not repeat cannot be traced to its operator.".into(),
            DeadEnd::AfterDrift => "After rounding drift no operator has equal inputs; bisect in one environment to name it.".into(),
            DeadEnd::NoOperatorToBlame => {
                "The trace shows no operator to blame. The value may come from outside PyTorch: a file, NumPy or a setting.".into()
            }
            DeadEnd::NoDrawToBlame => "The trace shows no line to blame. Check that both sides set a seed, and the same one.".into(),
            DeadEnd::BeforeFirstStep => "No operator is to blame, since the resume differs before it computes anything.".into(),
            DeadEnd::NotShownWhileTraced => "The difference did not show while operators were traced.".into(),
            DeadEnd::NoSettingDiffers => "No setting differs, so the cause is the environment or a fault of one run.".into(),
            DeadEnd::SettingsDoNotCauseIt => {
                "All these settings together do not cause it here, so the cause is the environment or a fault of one run.".into()
            }
        };
        self.view.bisect["remark"] = json!(remark);
        self.body.push(remark);
    }
}

/// An operator's name, with the autograd node that ran it in backward.
pub(super) fn in_node(name: &str, node: Option<&str>) -> String {
    node.map_or(name.into(), |node| format!("{name} in {node}"))
}

fn split_line(split: &Split, coarsest: Option<u32>) -> String {
    let outcome = match (split.verdict, split.step) {
        (_, Some(step)) => format!("diverged at step {step}"),
        (Some(Verdict::Incomplete), _) => "no verdict".into(),
        _ if split.was_split => "only rounding".into(),
        _ => "the same split as the first size".into(),
    };
    let mark =
        if coarsest == Some(split.microbatch_size) { " (the coarsest split that shows it)" } else { "" };
    format!("Microbatch size {}: {outcome}{mark}", split.microbatch_size)
}

fn repeatability_line(repeatability: Repeatability) -> &'static str {
    match repeatability {
        Repeatability::Transient => "Transient: a third run did not have the fault.",
        Repeatability::Repeatable => "Repeatable: both sides gave the same bits again.",
        Repeatability::DiffersEveryTime => "It differs every time: a further run agreed with neither.",
    }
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

fn caller_name(side: Side) -> &'static str {
    if side == Side::Run { "command" } else { "reference" }
}

fn blame(operator: &Operator) -> String {
    let mut text = match operator.blame {
        Blame::OtherRandomNumbers => "It draws random numbers, and got other ones.".into(),
        Blame::OtherOutput => "Its inputs agree, and its output differs.".into(),
        Blame::OnlyCalledBy(side) => {
            let caller = caller_name(side);
            format!(
                "Its inputs are values that both sides have, but only the {caller} makes this call with them."
            )
        }
    };
    if operator.has_non_finite_output {
        text += " Its output is not finite.";
    }
    if let Some((name, node)) = &operator.first_nan {
        text += &format!(" The first NaN then comes from {}.", in_node(name, node.as_deref()));
    }
    text
}
