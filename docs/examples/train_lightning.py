"""Learn an embedding of the digits under Lightning, with silhouette as the loss."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

import xp_cluster_metrics as xcm
from xp_cluster_metrics.torchmetrics import score_collection


class Embedder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 9))
        self.scores = score_collection(["CHI", "SI", "knn_accuracy"], prefix="val/", keep_rows=True)

    def training_step(self, batch, _):
        images, digits = batch
        return -xcm.silhouette_index(self.network(images), digits)

    def validation_step(self, batch, _):
        images, digits = batch
        self.scores.update(self.network(images), digits)
        self.log_dict(self.scores)  # Lightning computes and resets them at the end of the epoch

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
images, digits = map(torch.tensor, load_digits(return_X_y=True))
train_set, validation_set = random_split(TensorDataset(images.float() / 16, digits), [1536, 261])
trainer = lightning.Trainer(max_epochs=5, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Embedder(), DataLoader(train_set, 256, shuffle=True), DataLoader(validation_set, 128))
print(trainer.callback_metrics)
