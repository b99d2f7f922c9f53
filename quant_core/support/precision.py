"""Float32 products in full precision, whatever another pack has set for the process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps 10 bits of each factor. That drowns a Hessian's small directions wherever an input has outliers.

    From torch 2.9 each backend also has a switch of its own. While that disagrees with the older one for the whole
    process, torch refuses to read the older one. So both kinds are set here, and both are put back.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)]
    own = [(backend, backend.fp32_precision) for backend in backends if hasattr(backend, "fp32_precision")]
    for backend, _ in own:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in own:
            backend.fp32_precision = "none"  # It then follows the setting for all backends, as it may have before.
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
