"""Settings that must be made before the package's modules are imported, for the tests and the doctests alike."""

import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin, and starve the other ranks

import torch

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic mode asks for it
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Backends are imported when they are used, and have no doctests.
collect_ignore_glob = ["torch_corrmetrics/_engine/*"]
