"""Make DINO's crops of tissue: two global and eight local ones from each patch that is read.

DATA is a folder of RGB slides, as SVS or TIFF.
"""

import synthetic
from common import data_or, draw, shapes

import gpuload as gl
from gpuload import transforms as T


def crop(size, area, blur, solarized=0.0):
    return T.compose(
        T.random_resized_crop(size, area),
        T.random_flip(axes=-1),
        T.normalize_range(0, 255),
        T.random_color_jitter(0.4, 0.4, 0.2, 0.1, white=1, p=0.8),
        T.random_color_jitter(saturation=(0, 0), p=0.2),  # grey
        T.random_blur((0.1, 2), p=blur),
        T.random_invert(1, threshold=0.5, p=solarized),
        T.normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    )


multi_crop = T.views(
    first=crop(224, (0.4, 1), blur=1),
    second=crop(224, (0.4, 1), blur=0.1, solarized=0.2),
    local=T.repeat(crop(96, (0.05, 0.4), blur=0.5), 8),
)

with data_or(synthetic.slides, __doc__) as data:
    slides = gl.images([p for p in sorted(data.iterdir()) if p.suffix in (".svs", ".tif", ".tiff")])
    coarse = gl.images(slides.paths, level=-1)
    tissue = gl.anywhere(16, mask=coarse, min_share=0.5, test=lambda rgb: rgb.min(axis=0) < 220)
    source = gl.patches(slides, (256, 256), tissue, spacing=0.5)
    with gl.Loader(source, 8, T.compile(multi_crop), shuffle=True, seed=0) as loader:
        draw(loader, rgb=True)
        for batch in loader:
            print(shapes(batch, "first_image", "second_image", "local_image"))

    local = batch["local_image"].unflatten(0, (8, 8))  # by patch, and then by crop
    assert batch["first_image"].shape == batch["second_image"].shape == (8, 3, 224, 224)
    assert len(local[0].unique(dim=0)) == 8
    assert local.isfinite().all()
