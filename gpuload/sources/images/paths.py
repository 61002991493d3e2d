"""`ImagePaths`: all that a table can call the images of a collection."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class ImagePaths:
    """Each list has an item for each image, which is None where it does not apply."""

    paths: list[str | None]  # an array in memory has none
    places: list[str | None]  # within a plate, such as "A/1/0"
    keys: list[str | None]  # what a pattern's wildcards stood for, and then the place

    def __len__(self) -> int:
        return len(self.paths)

    def endings(self, above: int = 1) -> list[str]:
        """Short, distinct names: the ends of the paths, or numbers for images in memory.

        Each has the image's place in its plate, and at least `above` more parts of its path.
        """
        paths = [(path or "").replace(os.sep, "/").strip("/").split("/") for path in self.paths]
        place_depth = max(len(place.split("/")) if place else 0 for place in self.places)
        least = max(place_depth + above, 1)
        for depth in range(least, max(least, *map(len, paths)) + 1):
            names = ["/".join(parts[-depth:]) for parts in paths]
            if all(names) and len(set(names)) == len(names):
                return names
        return [str(number) for number in range(len(self))]
