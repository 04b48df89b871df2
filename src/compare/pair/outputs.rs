//! Pairs the inputs and the modules' outputs of a port, whose modules have other names and other bounds.

use std::collections::{HashMap, HashSet};

use super::flat::Flat;
use super::weights::Weights;
use crate::compare::evidence::{Tensor, module_of};
use crate::fingerprint::Distance;
use crate::log::Role;
use crate::pattern::Rename;

/// Outputs that are further apart than this may be two things, rather than one with a fault.
pub const FAR: f64 = 0.05;
/// A fault shows in the gradients by at least this share of its size.
const TRACE: f64 = 0.05;

/// The relative distances by which two outputs are taken for one.
pub struct Nearness {
    /// Up to this they agree.
    pub agreeing: f64,
    pub far: f64,
    /// That between the step's gradients.
    pub gradients: f64,
}

/// For each side's role and name, the reference's name.
#[derive(Default)]
pub struct Outputs([HashMap<(Role, String), String>; 2]);

impl Outputs {
    /// Takes the first step.
    pub fn new(
        step: [&Flat; 2],
        pairing: &Weights,
        renames: &[Rename],
        Nearness { agreeing, far, gradients }: Nearness,
    ) -> Self {
        let mut outputs = Self::default();
        let of_role = |role: Role| {
            step.map(|side| {
                side.tensors
                    .iter()
                    .filter(|tensor| tensor.slot.role == role && tensor.slot.microbatch == Some(0))
                    .collect::<Vec<_>>()
            })
        };
        outputs.pair_inputs(of_role(Role::Input));

        let is_explained = |distance: f64| distance <= agreeing || TRACE * distance <= gradients;
        let [old, new] = of_role(Role::Activation);
        let by_name: HashMap<_, _> = new.iter().map(|tensor| (tensor.slot.name.as_str(), *tensor)).collect();
        let modules = modules(pairing);
        for own in &old {
            let name = &own.slot.name;
            let (module, call) = name.split_at(name.find('#').unwrap_or(name.len()));
            let renamed = modules.get(module).map(|module| format!("{module}{call}"));
            let renamed = renamed.or_else(|| renames.iter().find_map(|rename| rename.apply(name)));
            if let Some(other) = renamed.and_then(|name| by_name.get(name.as_str()))
                && distance(own, other).is_some_and(|distance| distance <= far || is_explained(distance))
            {
                outputs.pair(own, other);
            }
        }

        // A module without parameters is known by its output, and by the paired module before it.
        let [old_stretches, mut new_stretches] =
            [0, 1].map(|side| outputs.stretches(side, [&old, &new][side]));
        for (before, stretch) in old_stretches {
            let Some(others) = new_stretches.get_mut(&before) else { continue };
            for own in stretch {
                let distances = (0..)
                    .zip(others.iter())
                    .filter_map(|(index, other)| Some((index, distance(own, other)?)));
                if let Some((index, distance)) = distances.min_by(|a, b| a.1.total_cmp(&b.1))
                    && distance <= far
                    && is_explained(distance)
                {
                    outputs.pair(own, others.remove(index));
                }
            }
        }

        let [old, new] = of_role(Role::ActivationGradient).map(|side| {
            side.into_iter()
                .filter_map(|tensor| Some((tensor.slot.name.strip_suffix(".grad")?, tensor)))
                .collect::<HashMap<_, _>>()
        });
        for (name, other) in new {
            let own = outputs.name(1, &Role::Activation, name).and_then(|name| old.get(name));
            if let Some(own) = own.filter(|own| distance(own, other).is_some_and(is_explained)) {
                outputs.pair(own, other);
            }
        }
        outputs
    }

    pub fn name(&self, side: usize, role: &Role, name: &str) -> Option<&str> {
        self.0[side].get(&(role.clone(), name.into())).map(String::as_str)
    }

    fn pair(&mut self, own: &Tensor, other: &Tensor) {
        for (names, Tensor { slot, .. }) in self.0.iter_mut().zip([own, other]) {
            names.insert((slot.role.clone(), slot.name.clone()), own.slot.name.clone());
        }
    }

    /// By their bits, and else by their names. The first of each side is the data, whatever it holds.
    fn pair_inputs(&mut self, [old, new]: [Vec<&Tensor>; 2]) {
        let tests: [&dyn Fn(usize, usize) -> bool; 3] = [
            &|own, other| old[own].tag == new[other].tag,
            &|own, other| old[own].slot.name == new[other].slot.name,
            &|own, other| own + other == 0 && old[own].slot.dtype == new[other].slot.dtype,
        ];
        let mut paired = [HashSet::new(), HashSet::new()];
        for fits in tests {
            for (own, input) in old.iter().enumerate() {
                let mut free =
                    (0..new.len()).filter(|other| !paired[0].contains(&own) && !paired[1].contains(other));
                if let Some(other) =
                    free.find(|&other| input.count() == new[other].count() && fits(own, other))
                {
                    self.pair(input, new[other]);
                    paired[0].insert(own);
                    paired[1].insert(other);
                }
            }
        }
    }

    /// The outputs without a partner, by the last one before them that has one.
    fn stretches<'a>(&self, side: usize, outputs: &[&'a Tensor<'a>]) -> HashMap<String, Vec<&'a Tensor<'a>>> {
        let (mut stretches, mut before) = (HashMap::<_, Vec<_>>::new(), "");
        for &output in outputs {
            match self.name(side, &Role::Activation, &output.slot.name) {
                Some(name) => before = name,
                None => stretches.entry(before.to_owned()).or_default().push(output),
            }
        }
        stretches
    }
}

/// The run's module for each of the reference's whose parameters it has one to one.
fn modules(pairing: &Weights) -> HashMap<&str, &str> {
    let single = pairing.pairs.iter().filter_map(|pair| match (&pair.reference[..], &pair.run[..]) {
        ([old], [new]) => Some((module_of(old), module_of(new).trim_end_matches("[T]"))),
        _ => None,
    });
    single.collect()
}

/// `None` if the two cannot be one tensor.
pub fn distance(own: &Tensor, other: &Tensor) -> Option<f64> {
    let [old, new] = [own.norm?, other.norm?];
    let in_norm = (new - old).abs() / old.max(f64::MIN_POSITIVE);
    let distance = match own.own.as_ref().zip(other.own.as_ref()).filter(|_| own.is_keyed && other.is_keyed) {
        _ if own.tag.is_some() && own.tag == other.tag => 0.0,
        Some((old, new)) => Distance::between(&old.values, &new.values).relative(),
        None => in_norm,
    };
    // The same values in another order, as with the batch in the second dimension.
    let is_reordered = distance > 0.5 && in_norm < 1e-4;
    (own.count() == other.count() && !is_reordered).then_some(distance)
}
