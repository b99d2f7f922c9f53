"""Run and compile the Triton programs on a machine with no GPU."""

import contextlib
import gc
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch


@contextlib.contextmanager
def interpreter():
    """Gives `call(function, *arguments)`, which runs in another process: Triton reads the variable on import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            pool.submit(int).result()
        # As bytes, or torch would move the tensors to shared memory.
        yield lambda *call: pickle.loads(pool.submit(_serve, pickle.dumps(call)).result())


def _serve(request):
    function, *arguments = pickle.loads(request)
    with np.errstate(all="ignore"):
        return pickle.dumps(function(*arguments))


def decode_within_bounds(weight, dtype):
    """Decode, and fail on any load or store that is misaligned or outside the launch's tensors."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from quant_core.kernels.triton_programs import plan

    output = torch.full(weight.shape, 12345.0, dtype=dtype)
    launch = plan(weight, output)
    spans = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in launch.arguments if isinstance(t, torch.Tensor)]

    def guarded(name, mask_at):
        access = getattr(builder, name)

        def checked(*arguments, **options):
            pointers, size = arguments[0], arguments[0].get_element_ty().primitive_bitwidth // 8
            addresses = pointers.data[arguments[mask_at].data.astype(bool)]
            assert not (addresses % size).any(), "misaligned"
            assert sum((start <= addresses) & (addresses + size <= end) for start, end in spans).all(), "out of bounds"
            return access(*arguments, **options)

        return mock.patch.object(builder, name, checked)

    with guarded("create_masked_load", 1), guarded("create_masked_store", 2):
        launch.program[(launch.instances,)](*launch.arguments)
    return output


def decode_the_end(small, rows):
    """The last rows of a weight of `rows` rows that ends with `small`'s last. Only the last instances are run.

    The other pages of the tensors are never touched, and so take no memory.
    """
    from dataclasses import replace

    from triton.runtime.interpreter import interpreter_builder as builder

    from quant_core.kernels.triton_programs import plan

    gc.collect()  # The interpreter's cycles hold the gigabytes of address space of an earlier call.

    def extended(tensor):
        if tensor.ndim < 2:
            return tensor
        whole = tensor.new_empty(rows, tensor.shape[1])
        whole[-len(tensor) :] = tensor
        return whole

    weight = replace(small.map(extended), shape=(rows, small.shape[1]))
    output = torch.empty(weight.shape, dtype=torch.float16)
    launch, needed = plan(weight, output), plan(small, output[: small.shape[0]]).instances
    place = builder.set_grid_idx

    def at_the_end(x, y, z):
        builder.set_grid_dim(launch.instances, 1, 1)
        place(launch.instances - needed + x, y, z)

    with mock.patch.object(builder, "set_grid_idx", at_the_end):
        launch.program[(needed,)](*launch.arguments)
    return output[-small.shape[0] :].clone()


def multiply_as_on_a_gpu(x, weight, bias, weight_only):
    """The product through the choice of kernels, and how many times Triton decoded for it."""
    from dataclasses import replace

    from quant_core.kernels import choice, triton_programs
    from quant_core.kernels.triton_decoders import TRITON_DECODE

    here = replace(TRITON_DECODE, applies=lambda weight, device: True, missing_support=lambda device: None)
    kernels = [here if kernel is TRITON_DECODE else kernel for kernel in choice.KERNELS[weight.layout]]
    with mock.patch.dict(choice.KERNELS, {weight.layout: kernels}):
        choice.multiply(x, weight, bias, weight_only)  # A kernel's first use may do more.
        with mock.patch.object(triton_programs, "decode", wraps=triton_programs.decode) as decode:
            output = choice.multiply(x, weight, bias, weight_only)
    assert not choice.SET_ASIDE
    return output, decode.call_count


def compile_for(launch, architecture):
    """Specialized as a real launch is: on None, on 1 and on multiples of 16. A name stands for an AMD architecture."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    signature, constants, attributes = {}, {}, {}
    for parameter, value in zip(launch.program.params, launch.arguments, strict=True):
        is_tensor = isinstance(value, torch.Tensor)
        if parameter.is_constexpr or (not is_tensor and value in (None, 1)):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = mangle_type(value)
            if (value.data_ptr() if is_tensor else value) % 16 == 0:
                attributes[(parameter.num,)] = [["tt.divisibility", 16]]
    if isinstance(architecture, str):
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    else:
        target = GPUTarget("cuda", architecture, 32)
    return triton.compile(triton.compiler.ASTSource(launch.program, signature, constants, attributes), target=target)
