"""The one rule for which names suggest a mask. Labels that are stored as floats need it."""

_WORDS = ("mask", "label", "seg", "segmentation")


def is_mask_name(name: str) -> bool:
    """Whether a word of the name is one of those, as in "mask", "nuclei_labels" or "Seg2"."""
    words = "".join([letter if letter.isalnum() else " " for letter in name.lower()]).split()
    return any([word.rstrip("0123456789").removesuffix("s") in _WORDS for word in words])
