"""Writes this folder's files with the real libraries: `python make.py`, with wandb and mlflow installed."""

import gzip
import os
import sqlite3
import tempfile
from pathlib import Path

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1"
)

import mlflow
import wandb

HERE = Path(__file__).resolve().parent
RUNS = ["whole", "again", "drifted", "nan", "failed"]


def loss(run: str, step: int) -> float:
    if run == "nan" and step >= 40:
        return float("nan")
    return 100 / step + (0.001 if run == "drifted" and step >= 30 else 0)


def config(run: str) -> dict:
    return {"seed": 2 if run == "drifted" else 1, "optimizer": {"name": "adam"}, "output_dir": f"out/{run}"}


def write_wandb(name: str, scratch: str) -> Path:
    settings = wandb.Settings(
        host="node",
        console="off",
        silent=True,
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
        x_history_value_encoding_typed=name == "again",
        x_history_value_encoding_json=name != "again",
    )
    run = wandb.init(project="test", id=name, dir=scratch, config=config(name), settings=settings)
    for step in range(10, 60, 10):
        run.log({"train/loss": loss(name, step), "train/global_step": step, "layer": {"norm": step / 4}})
        if step == 20:
            # The text makes a record of several blocks.
            run.log({"eval/acc": 0.5, "weights": wandb.Histogram([1, 2, 3]), "sample": "a" * 70_000})
    folder = Path(run.dir).parent
    run.finish(exit_code=int(name == "failed"))
    return folder / f"run-{name}.wandb"


def write_mlflow(path: Path) -> None:
    mlflow.set_tracking_uri(f"sqlite:///{path}")
    for name in [*RUNS, "deleted"]:
        with mlflow.start_run(run_name=name) as run:
            mlflow.log_params(config(name))
            for step in range(10, 60, 10):
                mlflow.log_metric("loss", loss(name, step), step=step)
            mlflow.log_metrics({"best": float("inf")}, step=10)
            mlflow.log_metrics({"best": 0.5}, step=20)
            mlflow.end_run("FAILED" if name == "failed" else "FINISHED")
    mlflow.delete_run(run.info.run_id)
    # These name the machine and its user.
    with sqlite3.connect(path) as store:
        store.executescript(
            "DELETE FROM tags WHERE key != 'mlflow.runName';"
            "UPDATE runs SET user_id = '', artifact_uri = '';"
            "UPDATE experiments SET artifact_location = '';"
            "VACUUM;"
        )


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    files = [write_wandb(name, scratch) for name in RUNS]
    wandb.teardown()
    write_mlflow(Path(scratch) / "mlflow.db")
    for file in [*files, Path(scratch) / "mlflow.db"]:
        (HERE / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
