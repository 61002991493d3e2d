"""gpuload keeps GPUs fed with large scientific images and arrays."""

from gpuload import random
from gpuload.errors import FallbackWarning, ReadError, RouteError
from gpuload.formats.array import Array
from gpuload.formats.opening import open_array
from gpuload.reading.read import explain_route, read
