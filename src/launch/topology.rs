//! What the variables of launchers say about ranks.

/// Each launcher marks its tasks with the first variable, numbers them in the second and counts them in the third.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "RANK", "WORLD_SIZE"],
    ["SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ["SLURM_STEP_ID", "SLURM_PROCID", "SLURM_NTASKS"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
];
/// torchrun, DeepSpeed and Open MPI count the ranks of a node in these.
const LOCAL_COUNTS: [&str; 3] = ["LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"];

/// The rank and the world size of a process with these variables, if it is one of several tasks.
pub fn task(variable: impl Fn(&str) -> Option<String>) -> Option<[u32; 2]> {
    let number = |name| variable(name)?.parse::<u32>().ok();
    let mut given = LAUNCHERS.iter().filter(|[mark, ..]| variable(mark).is_some());
    let task = given.find_map(|[_, rank, count]| Some([number(rank)?, number(count)?]));
    task.filter(|&[rank, count]| count > 1 && rank < count)
}

/// `local_world_size` is the training process's count of its node's ranks, and `variable` reads samerun's own
/// environment.
///
/// A rank is taken to run elsewhere only if a launcher says so. Otherwise a rank that never trains would pass.
pub fn local_ranks(
    world_size: u32,
    local_world_size: Option<u32>,
    variable: impl Fn(&str) -> Option<String>,
) -> u32 {
    let number = |name| variable(name)?.parse::<u32>().ok();
    let outer = LAUNCHERS.iter().find_map(|[mark, _, count]| variable(mark).and(number(count)));
    match (local_world_size, outer) {
        // A launcher inside the command has started this many.
        (Some(count), _) if LOCAL_COUNTS.iter().all(|name| number(name) != Some(count)) => count,
        (_, Some(tasks)) => (world_size / tasks.max(1)).max(1),
        (count, None) => count.unwrap_or(world_size),
    }
}

/// The first of this launcher's ranks. Nodes may differ in size, so the process's own `local_rank` counts if it fits.
pub fn first_local_rank(rank: u32, local_ranks: u32, local_rank: Option<u32>) -> u32 {
    rank - local_rank.filter(|&own| own < local_ranks && own <= rank).unwrap_or(rank % local_ranks.max(1))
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
            ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4", Some(4), 1),
        ] {
            let variable = |wanted: &str| {
                let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|(name, _)| *name == wanted).map(|(_, value)| value.to_owned())
            };
            assert_eq!(super::local_ranks(8, local_world_size, variable), expected, "{variables}");
        }
    }
}
