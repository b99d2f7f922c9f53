"""Run float32 matmuls in full precision, whatever another node pack has set for the process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off. Its 10-bit mantissa loses a Hessian's small eigenvalues when the inputs have outliers.

    From torch 2.9, each backend also has its own precision setting, and torch refuses to read the older global setting
    while the two disagree. So both kinds are set here, and both are restored.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)]
    per_backend = [(backend, backend.fp32_precision) for backend in backends if hasattr(backend, "fp32_precision")]
    for backend, _ in per_backend:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in per_backend:
            backend.fp32_precision = "none"  # "none" inherits the global setting, as the backend may have done before.
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
