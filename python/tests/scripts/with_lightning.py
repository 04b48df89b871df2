import fault
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(16, 3)
        self.criterion = nn.CrossEntropyLoss()

    def training_step(self, batch):
        return self.criterion(self.head(self.encoder(batch[0])), batch[1])

    def validation_step(self, batch):
        self.log("validation_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
model = Classifier()
fault.plant(model.head.weight)
loader = DataLoader(TensorDataset(torch.randn(16, 6), torch.randint(3, (16,))), batch_size=8, shuffle=True)
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=2, gradient_clip_val=0.5, logger=False, enable_checkpointing=False
)
trainer.fit(model, loader, loader)
