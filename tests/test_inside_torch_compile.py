"""Every way into a step runs eagerly inside a function that torch.compile has compiled."""

import pytest

torch = pytest.importorskip("torch")

from fusestep import kernels, optim  # noqa: E402
from fusestep.optim.torch import SGD  # noqa: E402

pytestmark = pytest.mark.integration


def in_backward(param):
    opt = SGD([param], 0.25)
    opt.step_in_backward()
    return opt.step


def plain(param):
    opt = optim.SGD(0.25)
    return lambda: opt.step([param], zero_grads=True)


def from_a_generator(param):
    opt = optim.SGD(0.25)
    return lambda: opt.step(torch.nn.ParameterList([param]).parameters(), zero_grads=True)


def bound(param):
    return optim.SGD(0.25).bind([param], zero_grads=True)


def in_parts(param):
    opt = optim.SGD(0.25, ema=0.5)

    def step():
        with opt.in_parts():
            opt.step([param], zero_grads=True)
        with opt.averaged([param]):
            pass

    return step


def kernel(param):
    return lambda: kernels.sgd(param.detach(), param.grad, lr=0.25, zero_grads=True)


@pytest.mark.parametrize("make", [in_backward, plain, from_a_generator, bound, in_parts, kernel])
def test_a_compiled_loop_has_the_weights_of_a_plain_one(make):
    torch.compiler.reset()
    step = make(param := torch.nn.Parameter(torch.ones(3)))

    @torch.compile(backend="aot_eager")
    def train():
        param.square().sum().backward()
        step()
        return param * 2

    assert [train()[0].item() for _ in range(3)] == [1, 0.5, 0.25]
