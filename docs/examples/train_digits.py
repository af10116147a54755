"""Learn an embedding of the digits with a metric as the loss, and log exact metrics for each epoch.

python train_digits.py
torchrun --standalone --nproc-per-node=2 train_digits.py
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

import xp_cluster_metrics as xcm
from xp_cluster_metrics import distributed

rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
images, digits = (torch.tensor(x[rank:1792:world_size], device=device) for x in load_digits(return_X_y=True))
images = images.float() / 16

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 9)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
if world_size > 1:
    torch.cuda.set_device(device if device.type == "cuda" else -1)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
accumulator = xcm.Accumulator(["CHI", "LDRI", "NMIS"], n_clusters=10, n_classes=10)

for epoch in range(5):
    accumulator.reset()
    for batch_indices in torch.randperm(len(images), device=device).split(256 // world_size):
        embedding = model(images[batch_indices])
        loss = xcm.davies_bouldin_index(embedding, digits[batch_indices], n_clusters=10)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        embedding = embedding.detach().double()
        centroids = xcm.centroids(embedding, digits[batch_indices], n_clusters=10)
        # The centroid of a digit that is absent from the batch is NaN.
        predictions = torch.cdist(embedding, centroids).nan_to_num(torch.inf).argmin(1)
        accumulator.update(X=embedding, y_pred=predictions, y_true=digits[batch_indices])
    scores = (distributed.all_reduce(accumulator) if world_size > 1 else accumulator).compute()
    if rank == 0:
        print(f"epoch {epoch}", *(f"{name} {score:.3f}" for name, score in scores.items()), sep="  ")

if world_size > 1:
    dist.barrier()
    del model, loss  # these references would keep the process group's threads alive at interpreter exit
    dist.destroy_process_group()
