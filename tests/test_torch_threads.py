"""A torch class follows `torch.set_num_threads`, and leaves the other classes alone."""

import pytest

from support.processes import python


@pytest.mark.integration
def test_a_torch_class_uses_no_more_threads_than_torch():
    pytest.importorskip("torch")
    code = """
        import torch
        from fusestep.kernels.backends.cpu.pool import POOL
        from fusestep.optim.torch import SGD
        kernels.set_num_threads(3)
        param = torch.ones(2**21, requires_grad=True)
        opt = SGD([param], 0.25)
        for threads in (1, 2):
            torch.set_num_threads(threads)
            with opt.step_in_backward():
                param.sum().backward()
                opt.step()
            param.sum().backward()
            opt.step()
            opt.zero_grad()
            print(POOL.spawned[0], param[0].item())
        optim.SGD(1).step(*np.ones((2, 2**21), "f4"))
        print(POOL.spawned[0])
    """
    assert python(code).split() == ["0", "0.5", "1", "0.0", "2"]
