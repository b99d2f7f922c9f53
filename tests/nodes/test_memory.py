import os
import subprocess
import sys
from pathlib import Path

import families
import host
import pytest

LARGEST_LAYER = 7 * 1024 * 1024 * 4
"""`linear1` of a Flux that is 1024 wide, in float32."""


def growth_and_size(folder, job, name):
    # With this setting glibc returns every freed tensor at once, so that the peak is that of live memory.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, Path(host.__file__).with_name("peak_memory.py"), folder, job, name]
    return map(int, subprocess.run(command, env=variables, check=True, capture_output=True).stdout.split()[-3:])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_the_result_takes_no_private_memory(folder):
    name = families.write(families.flux(1024, depth=4), folder / "diffusion_models" / "float.safetensors")
    peak, kept, size = growth_and_size(folder, "quantize", name)
    assert peak < 5 * LARGEST_LAYER < size
    assert kept < 0.3 * size
    peak, _, size = growth_and_size(folder, "load", "saved_00001_.safetensors")
    assert peak < 3 * LARGEST_LAYER < size  # The packed weights stay mapped.
