"""Short seeded runs of a torch optimizer, ours or torch's own, and their comparison."""

import io

import torch
from torch.optim import lr_scheduler

from .algorithms import ALGORITHMS


def tensors(seed, dtype=torch.float64, shapes=((3, 4), (5,), ())):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


def parameters(dtype=torch.float64, name=None):
    shapes = [((3, 4), (5, 2), (1, 3))] if name and ALGORITHMS[name].multiplies_matrices else []
    return [torch.nn.Parameter(tensor) for tensor in tensors(0, dtype, *shapes)]


def one(value=1.0, grad=1.0, dtype=torch.float64):
    param = torch.nn.Parameter(torch.tensor([value], dtype=dtype))
    param.grad = torch.tensor([grad], dtype=dtype)
    return param


def params_of(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def advance(opt, steps, scheduler=None):
    for step in steps:
        params = params_of(opt)
        grads = tensors(step + 1, params[0].dtype, [param.shape for param in params])
        for place, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if (place, step % 3) == (1, 0) else grad
        opt.step()
        if scheduler:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return opt


def assert_alike(ours, theirs, tolerance=1e-12):
    for own, other in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(own, other, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(
            *(opt.state.get(p, {}) for opt, p in ((ours, own), (theirs, other))),
            rtol=tolerance,
            atol=tolerance,
            check_dtype={"mu_product", "eta"}.isdisjoint(ours.state.get(own, ())),
        )


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def tolerance_of(name, dtype=torch.float64):
    if dtype in (torch.float32, torch.complex64):
        return 1e-5
    return 1e-7 if ALGORITHMS[name].torch_rounds else 1e-12
