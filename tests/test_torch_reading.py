"""Tensors are read without Python on every supported torch, and correctly on one that is not."""

import mmap
import types
import warnings
from unittest import mock

import numpy as np
import pytest

from fusestep import kernels
from fusestep.kernels.native.keep_alive import KeepAlive
from support.processes import python

torch = pytest.importorskip("torch")

from fusestep.optim import torch as drop_ins  # noqa: E402
from support.torch_runs import advance  # noqa: E402


@pytest.mark.parametrize(("dtype", "state_dtype"), [(torch.float32, None), (torch.bfloat16, "8bit")], ids=str)
def test_a_steady_step_describes_no_tensor_in_python(dtype, state_dtype):
    params = [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in ((64, 64), (3,), ())]
    opt = advance(drop_ins.AdamW(params, state_dtype=state_dtype), [1, 2])
    with mock.patch.object(KeepAlive, "locate", side_effect=AssertionError):
        advance(opt, [4, 5])
    assert opt.state[params[0]]["step"] == 4


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks)")
@pytest.mark.parametrize(
    "make",
    [
        lambda dense: dense.to_sparse_csr(),
        lambda dense: dense.to_mkldnn() if torch.backends.mkldnn.is_available() else dense.to_sparse_csc(),
        lambda dense: torch.nested.nested_tensor([*dense]),
        lambda dense: torch._neg_view(dense),
    ],
    ids=["csr", "mkldnn", "nested", "negated"],
)
def test_a_tensor_that_is_not_plainly_dense_is_refused(make, capfd):
    param = torch.ones(2, 2)
    kernels.sgd(param, torch.zeros(2, 2))
    with pytest.raises(TypeError, match="sparse, nested or lazily negated"):
        kernels.sgd(param, make(torch.ones(2, 2)))
    assert (param == 1).all() and not capfd.readouterr().err


def test_a_torch_whose_structs_are_unknown_warns_once_and_gives_the_same_result():
    code = """
        import warnings, torch
        from fusestep.optim.torch import SGD
        del torch._C._set_neg
        param = torch.nn.Parameter(torch.ones(3, 2).T)
        param.grad, opt = torch.ones(2, 3), SGD([param], 0.25, momentum=0.5)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            opt.step()
            opt.step()
        print(param.unique().item(), len(caught), caught[0].message)
    """
    assert python(code).startswith("0.375 1 fusestep cannot read the tensors of torch")


@pytest.mark.parametrize(("access", "is_writable"), [("READ", False), ("COPY", True), ("WRITE", True)])
def test_a_tensor_over_a_mapped_file(tmp_path, access, is_writable):
    np.ones(4, "f4").tofile(tmp_path / "weights")
    with (tmp_path / "weights").open("r+b") as file, warnings.catch_warnings(action="ignore"):
        memory = mmap.mmap(file.fileno(), 0, access=getattr(mmap, f"ACCESS_{access}"))
        param = torch.frombuffer(memory, dtype=torch.float32)
    if is_writable:
        kernels.sgd(param, torch.ones(4), lr=1)
    else:
        with pytest.raises(ValueError, match="read-only"):
            kernels.sgd(param, torch.ones(4), lr=1)
    assert (param == (not is_writable)).all()


def test_rocm_is_refused_by_name(monkeypatch):
    class OnAmd(torch.Tensor):
        is_cpu, is_cuda, device = False, True, torch.device("cuda:0")

    monkeypatch.setattr(torch.version, "hip", "6.2")
    param = torch.ones(2).as_subclass(OnAmd)
    other = types.SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0))
    for action in (
        lambda: drop_ins.AdamW([param]),
        lambda: kernels.sgd(param, param),
        lambda: kernels.sgd(other, other),
    ):
        with pytest.raises(TypeError, match="AMD GPU, but ROCm is not supported"):
            action()
