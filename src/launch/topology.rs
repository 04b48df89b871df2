//! How many of a run's ranks are under this samerun.

/// Each outer launcher marks its tasks with the first variable, and counts them in the second.
const OUTER_LAUNCHERS: [[&str; 2]; 4] = [
    ["RANK", "WORLD_SIZE"],
    ["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"],
    ["SLURM_STEP_ID", "SLURM_NTASKS"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
];

/// `local_world_size` is the training process's `LOCAL_WORLD_SIZE`, and `variable` reads samerun's own environment.
///
/// A rank is taken to run elsewhere only if a launcher says so. Otherwise a rank that never trains would pass.
pub fn local_ranks(
    world_size: u32,
    local_world_size: Option<u32>,
    variable: impl Fn(&str) -> Option<String>,
) -> u32 {
    let number = |name| variable(name)?.parse::<u32>().ok();
    let outer = OUTER_LAUNCHERS.iter().find_map(|[mark, count]| variable(mark).and(number(count)));
    match (local_world_size, outer) {
        // A launcher inside the command has started this many.
        (Some(count), _) if number("LOCAL_WORLD_SIZE") != Some(count) => count,
        (_, Some(tasks)) => (world_size / tasks.max(1)).max(1),
        (count, None) => count.unwrap_or(world_size),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranks_run_elsewhere_only_if_a_launcher_says_so() {
        for (variables, local_world_size, expected) in [
            ("", None, 8),
            ("", Some(4), 4),
            ("SLURM_STEP_ID=0", None, 8),
            ("RANK=0", None, 8),
            ("SLURM_NTASKS=8", None, 8),
            ("SLURM_STEP_ID=0 SLURM_NTASKS=1", None, 8),
            ("SLURM_STEP_ID=0 SLURM_NTASKS=8", None, 1),
            ("SLURM_STEP_ID=0 SLURM_NTASKS=8", Some(8), 8),
            ("SLURM_STEP_ID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2", None, 4),
            ("RANK=3 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", Some(4), 1),
            ("RANK=1 WORLD_SIZE=2", Some(4), 4),
            ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=8", None, 1),
        ] {
            let variable = |wanted: &str| {
                let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|(name, _)| *name == wanted).map(|(_, value)| value.to_owned())
            };
            assert_eq!(super::local_ranks(8, local_world_size, variable), expected, "{variables}");
        }
    }
}
