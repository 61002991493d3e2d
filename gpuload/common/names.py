"""What the names of a batch's entries tell."""

RELATIVE_SPACING = "_relative_spacing"  # after a field's name: its voxel size, over the first's
_WORDS = ("mask", "label", "seg", "segmentation")


def is_mask_name(name: str) -> bool:
    """Whether a word of the name is one of those, as in "mask", "nuclei_labels" or "Seg2"."""
    words = "".join([letter if letter.isalnum() else " " for letter in name.lower()]).split()
    return any([word.rstrip("0123456789").removesuffix("s") in _WORDS for word in words])
