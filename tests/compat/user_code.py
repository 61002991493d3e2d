"""A user's own functions and classes. The pickles name them, so their names must never change."""

import torch


def add_noise(batch, keys):
    from gpuload import random

    return batch | {"image": batch["image"] + random.uniform(keys, batch["image"].shape[1:])}


def halve(image):
    return image / 2


class AddNumber:
    def __init__(self, number):
        self.number = number

    def __call__(self, batch, keys):
        return batch | {"image": batch["image"] + self.number}


def scale_and_shift(image, scale, shift):
    return image * scale[:, None, None, None] + shift[:, :, None, None]


def mirror(image):
    return image.flip(-1)


def roll(image, by, gain):
    return image.roll(by, (2, 3)) * gain


def slant(coords, slope):
    y, x = coords
    return y, x + slope * y


def unslant(coords, slope):
    return slant(coords, -slope)


def is_bright(pixels):
    return pixels[0] > 120


def describe_row(row, seed):
    return {"length": len(row["kind"]), "seed": seed, "digits": torch.arange(row["row"] % 3 + 1)}


def square(number):
    return {"square": number * number}


def refuse_multiples_of_five(number):
    if number % 5 == 0:
        raise ValueError("a multiple of five")
    return {"number": number}


def add_up_image(sample):
    return {"total": sample["image"].long().sum()}


def collate_sum(samples):
    return {"sum": torch.tensor(sum(samples))}


class Dataset(torch.utils.data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"image": torch.arange(30.0).reshape(1, 5, 6) * index, "label": index % 3}


class DeviceData:
    """Passes for an array on a GPU, as CuPy's does, but holds a tensor on the CPU."""

    __cuda_array_interface__ = None

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__
