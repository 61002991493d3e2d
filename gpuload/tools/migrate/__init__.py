"""`gpuload migrate`: convert the pickled recipes of earlier releases."""
