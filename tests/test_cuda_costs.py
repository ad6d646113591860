"""Counts each feature's launches and waits in a steady step, and compares them with docs/cuda.md."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

from fusestep import kernels, optim
from support import resident
from support.devices import Gpu, torch_on_the_standin

gpu = Gpu()
ROWS = 64


def matrices(count, dtype="float32"):
    """They differ in shape, so that nothing can batch them by it."""
    return [gpu.full((ROWS, 64 + number), 1, dtype) for number in range(count)]


def whole(make, dtype="float32", wrap=lambda grads: grads, calls=1, **keywords):
    def build(count):
        opt, params, grads = make(), matrices(count, dtype), wrap(matrices(count, dtype))
        return lambda: [opt.step(params, grads, **keywords) for _ in range(calls)]

    return build


def in_parts(make):
    def build(count):
        opt, params, grads = make(), matrices(count), matrices(count)

        def step():
            with opt.in_parts():
                for number in range(count):
                    opt.step({str(number): params[number]}, {str(number): grads[number]})

        return step

    return build


def function(call):
    def build(count):
        params, grads = matrices(count), matrices(count)
        return lambda: call(params, grads)

    return build


def masked(put):
    """Each tensor has a mask of its own."""
    return lambda grads: [
        optim.Masked(grad, put(np.arange(ROWS) % 3 == k % 3)) for k, grad in enumerate(grads)
    ]


def views(arrays):
    return [kernels.view(array, "float32") for array in arrays]


def partition(**options):
    return optim.Partition({"*": optim.AdamW(), "0": optim.SGD()}, **options)


def with_muon(**options):
    return optim.Partition({"*": optim.Muon(), "0": optim.Muon(ns_dtype="bfloat16", stack_axes=0)}, **options)


schedule = optim.schedules.cosine(0.1, 100)
CASES = {
    "plain": [
        whole(optim.AdamW),
        whole(optim.NAdam),
        whole(optim.ScheduleFreeAdamW),
        whole(
            lambda: optim.AdamW(schedule, groups={"0": {"lr_scale": 2}}, ema=0.9, bounds=(0, 2), clip_value=1)
        ),
        whole(lambda: optim.AdamW(state_dtype="8bit", rounding="stochastic"), "bfloat16"),
        whole(optim.AdamW, wrap=views, zero_grads=True),
        whole(optim.AdamW, wrap=masked(gpu.put)),
        whole(optim.AdamW, wrap=masked(np.array)),
        whole(lambda: optim.AdamW(lr_scale=gpu.full((ROWS, 1), 2), bounds=([[0]] * ROWS, 2))),
        function(kernels.sgd),
    ],
    "with `clip_norm`": [
        whole(lambda: optim.AdamW(clip_norm=1)),
        whole(lambda: optim.AdamW(loss_scale="dynamic")),
        whole(lambda: optim.NAdam(skip_nonfinite=True)),
        whole(lambda: optim.AdamW(schedule, clip_tensor_norm=1)),
    ],
    "the same, with `zero_grads`": [whole(lambda: optim.AdamW(clip_norm=1), zero_grads=True)],
    "that can be skipped, with a schedule": [
        whole(lambda: optim.AdamW(schedule, clip_norm=1)),
        function(lambda params, grads: kernels.sgd(params, grads, clip_norm=1)),
    ],
    "of LAMB": [whole(cls) for cls in (optim.LAMB, optim.LARS, optim.CautiousAdamW, optim.StableAdamW)],
    "of Adafactor": [whole(optim.Adafactor)],
    "of Prodigy": [whole(optim.Prodigy)],
    "of a `Partition` of two": [whole(partition)],
    "the same, with a norm": [
        whole(lambda: partition(clip_norm=1)),
        whole(lambda: partition(clip_tensor_norm=1)),
    ],
    "of `accumulate=2`": [
        whole(lambda: optim.AdamW(accumulate=2), calls=2),
        whole(lambda: optim.AdamW(accumulate=2), wrap=masked(np.array), calls=2),
    ],
    "the same, with masks on the GPU": [
        whole(lambda: optim.AdamW(accumulate=2), wrap=masked(gpu.put), calls=2)
    ],
    "in parts": [in_parts(optim.AdamW), in_parts(partition)],
    "the same, with `clip_tensor_norm`": [
        in_parts(lambda: optim.AdamW(schedule, clip_tensor_norm=1)),
        in_parts(lambda: optim.NAdam(clip_tensor_norm=1)),
        in_parts(lambda: partition(clip_tensor_norm=1)),
    ],
    "of Muon, whole or in parts": [
        whole(optim.Muon),
        whole(lambda: optim.Muon(schedule, ns_dtype="bfloat16"), "bfloat16"),
        whole(with_muon),
        in_parts(optim.Muon),
        in_parts(with_muon),
    ],
    "of Muon with `clip_tensor_norm`": [whole(lambda: optim.Muon(schedule, clip_tensor_norm=1))],
    "of Muon in parts with `clip_tensor_norm`": [
        in_parts(lambda: optim.Muon(schedule, clip_tensor_norm=1)),
        in_parts(lambda: with_muon(clip_tensor_norm=1)),
    ],
    "of Muon that can be skipped": [whole(lambda: optim.Muon(clip_norm=1))],
    "`kernels.grad_norm`": [function(lambda params, grads: kernels.grad_norm(grads))],
}


def documented():
    """The table's rows, as `(description, launches, waits)`."""
    page = (Path(__file__).parents[1] / "docs" / "cuda.md").read_text(encoding="utf-8")
    table = page.partition("| A step | Launches | Waits |")[2].partition("\n\n")[0]
    return re.findall(r"^\| (.+) \| (.+) \| (.+) \|$", table, re.M)


def cost(driver, step):
    for _ in range(3):
        step()
    gc.collect()  # Freeing an earlier test's arrays would count as waiting.
    driver.calls.clear()
    step()
    return driver.calls["cuLaunchKernel"], driver.waits


def expected(row, count):
    (cells,) = [cells for description, *cells in documented() if description.startswith(row)]
    return tuple(
        sum(int(number) * (count if each else 1) for number, each in re.findall(r"(\d+)( for each)?", cell))
        for cell in cells
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("row", "number"), [(row, k) for row, builds in CASES.items() for k in range(len(builds))]
)
def test_a_steady_step_costs_what_the_docs_say(driver, monkeypatch, row, number):
    if "Muon" in row:
        resident.cupy(monkeypatch, driver)
    for count in (2, 7):
        assert cost(driver, CASES[row][number](count)) == expected(row, count)


def test_the_stand_in_for_cupy_counts_its_waits(driver, monkeypatch):
    cupy = resident.cupy(monkeypatch, driver)
    array = cupy.empty(4, "uint8")
    for wait in (
        array.tolist,
        lambda: float(array.sum()),
        lambda: np.asarray(array),
        lambda: cupy.asarray([1]),
    ):
        assert cost(driver, wait) == (0, 1)


def test_every_row_of_the_table_is_counted():
    assert all(any(map(description.startswith, CASES)) for description, *_ in documented())


def test_a_shared_mask_is_uploaded_once(driver):
    mask = np.arange(ROWS) % 2 == 0
    step = whole(optim.SGD, wrap=lambda grads: [optim.Masked(grad, mask) for grad in grads])(7)
    cost(driver, step)
    assert driver.calls["cuMemcpyHtoDAsync"] <= 2  # the mask, and the tables if its address has changed


def test_a_grad_scalers_scale_is_read_once():
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import SGD

    class Scale:
        reads = 0

        def __float__(self):
            self.reads += 1
            return 4.0

    params = [torch.nn.Parameter(torch.zeros(2)) for _ in range(5)]
    opt = SGD(params, lr=1, fused=True)
    for param in params:
        param.grad = torch.full((2,), 8.0)
    opt.grad_scale = Scale()
    opt.step()
    assert opt.grad_scale.reads == 1
    assert all(param.tolist() == [-2, -2] and param.grad.tolist() == [2, 2] for param in params)


def pending_copy(target, source, stream):
    from cuda.bindings import driver as cu

    with target.device.current():
        cu.cuMemcpyDtoDAsync(target.start, source.start, source.size, stream)


@pytest.mark.parametrize("kind", ["torch", "interface", "address", "view"])
def test_a_view_follows_the_work_on_its_sources_stream(driver, monkeypatch, kind):
    stream = 1 if kind == "address" else 0x60
    param, grad, late = (gpu.full(4, value) for value in (0, 0, 1))
    if kind == "torch":
        sources = list(map(torch_on_the_standin(monkeypatch, stream), (param, grad)))
    else:
        sources = views([param, grad]) if kind == "view" else [param, grad]
    if kind == "address":
        arrays = [kernels.view(source.start, "float32", 4, device=0) for source in sources]
    else:
        arrays = views(sources)
    param.stream = grad.stream = stream  # A view must look its stream up in each step.
    for done in (1, 2):  # The second step reads the views without Python.
        grad[...] = 0
        pending_copy(grad, late, stream)
        kernels.sgd(*arrays, lr=1, stream=0x30)
        with param.device.current():
            driver.cuStreamSynchronize(0x30)
        assert (gpu.get(param) == -done).all()


def test_a_temporary_view_keeps_its_export_until_the_step_is_done(driver):
    from test_cuda_interop import CudaDlpack

    param, grad = gpu.full(5, 1), CudaDlpack(gpu.full(5, 1))
    kernels.sgd(param, kernels.view(grad, "float32"))
    gc.collect()
    assert grad.exported() is not None
    driver.cuCtxSynchronize()
    kernels.sgd(param, grad.array)
    assert grad.exported() is None
