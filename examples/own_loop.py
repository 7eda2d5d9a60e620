"""A custom training loop for a cache with `crops`: python own_loop.py CACHE SOURCE"""

import sys

import torch
from torch.utils.data import DataLoader

import attncache
from attncache import losses


def compute_losses(student, batch, config):
    """Compute DeCLIP+'s three losses on a `batch` of one grid, as `attncache train` does."""
    dense, context_features = student(student.normalise(batch["image"]))
    target = losses.refined_target(batch["dino"], batch.get("attention"), config.refine_weight)
    similarity = losses.context_similarity(context_features)
    grid, valid = losses.Grid(*batch["grid"].shape[1:]), batch["valid"]
    bins, dino_bins = losses.roi_bins([dense, batch["dino"]], batch["boxes"], grid, config.bins)
    context = losses.row_kl(similarity, target, config.context_temperature, config.kl_first)
    content = losses.content_loss(bins, batch["crops"].float())[valid]
    region = losses.region_loss(bins, dino_bins, config.region_temperature, config.kl_first)[valid]
    return {"context": context.mean(), "content": content.mean(), "region": region.mean()}


def run_training(cache, source):
    loss_weights = {"context": 2, "content": 1, "region": 1}
    overrides = {f"loss.{name}_weight": weight for name, weight in loss_weights.items()}
    dataset = attncache.CacheDataset(cache, source=source, overrides=overrides)  # loads `crops`
    recipe = dataset.recipe
    student = attncache.untrained_student(recipe).model
    student.unfreeze(recipe.train.blocks)
    optimiser = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], 1e-5)
    for epoch in range(recipe.train.epochs):
        dataset.set_epoch(epoch)
        for batch in DataLoader(dataset, batch_size=4, shuffle=True, num_workers=1):
            optimiser.zero_grad()
            for micro_batch in dataset.by_shape(batch):  # only one if the cache is padded
                terms = compute_losses(student, micro_batch, recipe.loss)
                loss = sum(loss_weights[name] * value for name, value in terms.items())
                (loss * len(micro_batch["grid"]) / len(batch["grid"])).backward()
            optimiser.step()
            print(f"epoch {epoch}: loss {loss.item():.4f}")
    return student


if __name__ == "__main__":
    run_training(*sys.argv[1:])
