"""A usual Lightning script. Nothing in here knows of Trainshed."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(64, 8192), torch.nn.ReLU(), torch.nn.Linear(8192, 1)
        )

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)


lightning.seed_everything(0)
x = torch.randn(2048, 64)
data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :1]), batch_size=64)
model = Regressor()
saver = ModelCheckpoint("checkpoints", "{epoch}", save_last=True, save_top_k=-1)
trainer = lightning.Trainer(max_epochs=12, callbacks=[saver], accelerator="cpu")
trainer.fit(model, data, ckpt_path="last" if "--resume" in sys.argv else None)
torch.save(model.state_dict(), "model.pt")
