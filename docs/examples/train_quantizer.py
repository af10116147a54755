"""Train a residual quantizer on the digits. Log each level's error and usage, and the effective rank."""

import torch
from sklearn.datasets import load_digits

import xp_cluster_metrics as xcm

LEVEL_COUNT, CODE_COUNT, N_FEATURES = 3, 32, 16

torch.manual_seed(0)
images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
encoder, decoder = torch.nn.Linear(64, N_FEATURES), torch.nn.Linear(N_FEATURES, 64)
codebooks = torch.nn.Parameter(0.1 * torch.randn(LEVEL_COUNT, CODE_COUNT, N_FEATURES))
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters(), codebooks], lr=0.01)
levels = xcm.Accumulator(
    ["MSEI", "cluster_usage"], n_clusters=CODE_COUNT, batch_dims=1, batch_reduction="none"
)


def quantize_embedding(embedding):
    """Return the input and the codes of each level, and the sum of the selected centroids."""
    residuals, codes, quantized = [], [], torch.zeros_like(embedding)
    for codebook in codebooks.detach():
        residuals.append(embedding - quantized)
        codes.append(torch.cdist(residuals[-1], codebook).argmin(1))
        quantized = quantized + codebook[codes[-1]]
    return torch.stack(residuals), torch.stack(codes), quantized


for epoch in range(5):
    levels.reset()
    for batch in images[torch.randperm(len(images))].split(128):
        embedding = encoder(batch)
        residuals, codes, quantized = quantize_embedding(embedding)
        levels.update(residuals, codes, centroids=codebooks)

        errors = xcm.mean_squared_error_index(residuals, codes, centroids=codebooks, batch_dims=1)
        reconstruction = decoder(embedding + (quantized - embedding).detach())  # straight-through gradient
        loss = (reconstruction - batch).square().sum(1).mean() + 0.1 * errors.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with torch.no_grad():
        embedding = encoder(images)
        # Move each code that no sample of this epoch used to a random input of its level.
        level_indices, code_indices = (levels.get_cluster_sizes() == 0).nonzero().T
        sample_indices = torch.randint(len(images), level_indices.shape)
        residuals, _, _ = quantize_embedding(embedding)
        codebooks[level_indices, code_indices] = residuals[level_indices, sample_indices]
    error, usage = (" ".join(f"{x:.3f}" for x in scores) for scores in levels.compute().values())
    print(f"epoch {epoch}  error {error}  usage {usage}  effective rank {xcm.effective_rank(embedding):.1f}")
