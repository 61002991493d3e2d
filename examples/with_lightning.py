"""Train with Lightning. Its checkpoints hold the loader's position, so a run resumes mid-epoch.

python examples/with_lightning.py FOLDER
"""

import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import gpuload as gl
from gpuload import transforms as T


class Denoiser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Conv2d(1, 1, 3, padding=1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.network(batch["image"]), batch["target"])

    def validation_step(self, batch):
        loss = self.training_step(batch)
        self.log("loss", loss, batch_size=len(batch["index"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def main(folder, callbacks=(), **options):
    lightning.seed_everything(0, verbose=False)
    image = np.random.default_rng(0).random((256, 256), "float32")
    augment = T.compose(
        T.random_flip(), T.random_noise(0.2, on="image"), images=["image", "target"]
    )
    fields = {"image": image, "target": image}
    train = gl.Loader(gl.patches(fields, (32, 32), gl.anywhere(50)), 4, augment, shuffle=True)
    fixed_patches = gl.patches(fields, (32, 32), gl.anywhere(8, fixed=True))
    validation = gl.Loader(fixed_patches, 4, world_size="auto")  # the ranks share its samples

    saving = ModelCheckpoint(folder, "last", every_n_train_steps=1, enable_version_counter=False)
    trainer = lightning.Trainer(
        max_epochs=3, callbacks=[saving, *callbacks], logger=False, **options
    )
    model = Denoiser()
    last = folder / "last.ckpt"
    trainer.fit(model, train, validation, ckpt_path=last if last.exists() else None)
    print(f"{trainer.global_step} steps, loss {trainer.callback_metrics.get('loss')}")
    return model


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
