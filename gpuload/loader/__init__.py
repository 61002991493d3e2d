"""The loader: it joins an order, a source, a transform and the prefetcher."""
