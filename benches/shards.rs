//! What shards cost: to fingerprint them beside as many bytes unsharded, and to compare their ranks' logs with one.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use samerun::compare::{Options, compare_files};
use samerun::log::{Ending, Header, Part, Phase, Placement, Role, Settings, Writer, ranks};
use samerun::record::{Place, Recorder, TensorView};
use samerun::{Dtype, Fingerprint};

const ROUNDS: usize = 15;
const TENSORS: usize = 100;
const ROWS: u64 = 256;

fn main() -> Result<()> {
    fingerprints();
    let folder = tempfile::tempdir()?;
    for (world_size, steps) in [(16, 20), (256, 20), (256, 100)] {
        let [one, many] =
            [1, world_size].map(|size| folder.path().join(format!("{size}of{world_size}x{steps}")));
        let bytes = write_set(&one, 1, steps)? + write_set(&many, world_size, steps)?;
        let start = Instant::now();
        let (comparison, _) = compare_files(&one, &many, &Options::default())?;
        let seconds = start.elapsed().as_secs_f64();
        ensure!(comparison.outcome.passed(), "the shards do not add up");
        let status = std::fs::read_to_string("/proc/self/status")?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
        let megabytes = bytes as f64 / 1e6;
        println!(
            "{world_size} ranks, {steps} steps: {megabytes:.0} MB at {:.1} ms for each, peak memory {peak}",
            1e3 * seconds / megabytes
        );
    }
    Ok(())
}

fn fingerprints() {
    let words: Vec<u32> =
        (0..1u32 << 24).map(|index| index.wrapping_mul(0x9e37_79b9) & 0x817f_817f | 0x3c00_3c00).collect();
    let bytes: &[u8] = bytemuck::cast_slice(&words);
    for dtype in [Dtype::Float32, Dtype::Bfloat16] {
        for (kind, start, run, stride) in [
            ("rows", 1 << 25, 1 << 30, 1 << 30),
            ("a flat partition", 12_345, 1 << 30, 1 << 30),
            ("2,048 of 4,096 columns", 2048, 2048, 4096),
            ("384 of 768 columns", 384, 384, 768),
        ] {
            let at = Placement { start, run, stride };
            let jobs: [&dyn Fn() -> Fingerprint; 2] = [&|| Fingerprint::of(dtype, black_box(bytes)), &|| {
                Fingerprint::of_shard(dtype, black_box(bytes), at, 1)
            }];
            let mut best = [f64::INFINITY; 2];
            for _ in 0..ROUNDS {
                for (job, best) in jobs.iter().zip(&mut best) {
                    let start = Instant::now();
                    black_box(job());
                    *best = best.min(start.elapsed().as_secs_f64());
                }
            }
            println!("{dtype}, {kind}: {:.2} times as long as unsharded", best[1] / best[0]);
        }
    }
}

/// Returns the bytes of all its ranks' logs.
fn write_set(set: &Path, world_size: u32, steps: u64) -> Result<u64> {
    let (mut size, rows) = (0, ROWS / u64::from(world_size));
    for rank in 0..world_size {
        let header = Header { rank, world_size, ..Header::new("record", Settings::new(), Settings::new()) };
        let (path, start) = (ranks::path(set, rank), u64::from(rank) * rows);
        let (mut writer, mut recorder) =
            (Writer::create(&path, false, &header)?, Recorder::new(Vec::new(), false));
        let part = Part {
            whole: vec![ROWS],
            at: Some(Placement { start, run: rows, stride: rows }),
            is_copy: false,
            is_term: false,
        };
        for step in 0..=steps {
            for tensor in 0..TENSORS {
                let values: Vec<f32> = (start..start + rows)
                    .map(|row| ((row + step) * (tensor as u64 + 1)) as f32 / 1e3)
                    .collect();
                let view = TensorView {
                    dtype: Dtype::Float32,
                    shape: &[rows],
                    bytes: bytemuck::cast_slice(&values),
                };
                let seen = recorder.reader.read_part(view, Some(&part).filter(|_| world_size > 1), None)?;
                let phase = if step == 0 { Phase::Init } else { Phase::Optimizer };
                let name = format!("layers.{tensor}.weight");
                recorder.add(
                    Place { name: &name, phase, role: &Role::Parameter, microbatch: None },
                    seen,
                    None,
                );
            }
            writer.step(&recorder.finish_step(step)?, step <= 2)?;
        }
        writer.finish(&Ending::FINISHED)?;
        size += path.metadata()?.len();
    }
    Ok(size)
}
