"""The CUDA executor: kvikio or a pinned upload, nvCOMP, and the kernels around it."""
