"""The first ten minutes on a GPU: `make gpu-check`."""
