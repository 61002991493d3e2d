"""Train on several ranks, and resume from the checkpoint after any interruption.

torchrun --nproc-per-node 2 examples/ddp.py CHECKPOINT
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import gpuload as gl
from gpuload import transforms as T

EPOCHS = 3
SAVE_EVERY = 2  # steps


def main(checkpoint, after_step=lambda step: None):
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    torch.manual_seed(0)
    image = np.random.default_rng(0).random((256, 256), "float32")
    source = gl.patches({"image": image, "target": image}, (32, 32), gl.anywhere(50))
    augment = T.compose(
        T.random_flip(), T.random_noise(0.2, on="image"), images=["image", "target"]
    )
    # The loader finds its rank and its GPU, and all ranks use rank 0's seed.
    loader = gl.Loader(source, 4, augment, shuffle=True)

    model = torch.nn.Conv2d(1, 1, 3, padding=1).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
    network = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    with loader:
        while loader.epoch < EPOCHS:
            for step, batch in enumerate(loader, 1):
                loss = torch.nn.functional.mse_loss(network(batch["image"]), batch["target"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if step % SAVE_EVERY == 0 and loader.rank == 0:  # all ranks have the same state
                    save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
                after_step(step)
            if loader.rank == 0:
                save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
                print(f"epoch {loader.epoch}: loss {loss:.4f}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


def save(state, path):
    """Write and then rename, so that an interruption leaves the last checkpoint intact."""
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
