"""Train a clustering head on the digits with no labels, and a metric of soft assignments as its loss.

The head learns to give each image the cluster of its nearest neighbors: the loss is the negative mutual
information between their assignments. The digit labels are used only to report the accuracy.
"""

import torch
from sklearn.datasets import load_digits

import xp_cluster_metrics as xcm

images, digits = map(torch.tensor, load_digits(return_X_y=True))
images = (images.float() - images.float().mean(0)) / 16
neighbor_indices = torch.cdist(images, images).topk(11, largest=False).indices[:, 1:]

torch.manual_seed(0)
head = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 10))
optimizer = torch.optim.Adam(head.parameters(), lr=0.01)

for step in range(151):
    assignments = head(images).softmax(1)
    sampled_neighbors = neighbor_indices.gather(1, torch.randint(10, (len(images), 1)))[:, 0]
    loss = -xcm.mutual_info_score(xcm.Soft(assignments[sampled_neighbors]), xcm.Soft(assignments))
    if step % 50 == 0:
        accuracy = xcm.clustering_accuracy(digits, assignments.argmax(1))
        print(f"step {step}  loss {loss:.3f}  accuracy {accuracy:.3f}")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
