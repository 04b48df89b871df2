"""Lightning starts a node's ranks itself, and no variable counts them."""

from torch import nn

from .framework import Framework


class Lightning(Framework):
    module = "lightning_utilities"
    """It is imported by `lightning` and by `pytorch_lightning` alike."""

    def local_ranks(self, model: nn.Module) -> int | None:
        trainer = vars(model).get("_trainer")
        cluster = getattr(getattr(trainer, "strategy", None), "cluster_environment", None)
        # Under any other environment, a launcher such as Slurm has started the ranks.
        return (
            getattr(trainer, "num_devices", None)
            if type(cluster).__name__ == "LightningEnvironment"
            else None
        )
