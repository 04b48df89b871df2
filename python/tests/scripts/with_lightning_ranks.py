"""Lightning starts its second rank itself."""

import lightning
import small
import torch
import torch.nn.functional as F


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.act, self.head = small.network()

    def train_dataloader(self):
        return range(small.STEPS)

    def on_train_start(self):
        self.batches = small.batches(self.head.weight, self.global_rank)

    def training_step(self, batch):
        x = next(self.batches)
        return F.mse_loss(self.head(self.act(self.encoder(x))), x)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet).fit(Task())
