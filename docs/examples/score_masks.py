"""Foreground ARI and mBO for each image of a batch of masks, and their means over an epoch."""

import torch

import xp_cluster_metrics as xcm

torch.manual_seed(0)
masks = torch.randint(5, (16, 4, 4)).repeat_interleave(8, 1).repeat_interleave(8, 2)  # 0 is the background
predictions = masks.roll(1, 2)  # a prediction that is off by one pixel

print("foreground ARI", xcm.adjusted_rand_score(masks, predictions, batch_dims=1, ignore_index=0)[:4])
print("mBO", xcm.mean_best_overlap(masks, predictions, batch_dims=1, background=0)[:4])

ari_accumulator = xcm.Accumulator("ARI", batch_dims=1, ignore_index=0)
mbo_accumulator = xcm.Accumulator("mBO", batch_dims=1, background=0)
for batch_indices in torch.arange(16).split(4):
    for accumulator in (ari_accumulator, mbo_accumulator):
        accumulator.update(y_pred=predictions[batch_indices], y_true=masks[batch_indices])
print(f"epoch: ARI {ari_accumulator.compute()['ARI']:.3f}  mBO {mbo_accumulator.compute()['mBO']:.3f}")
