"""torch's tools are recognised on the call stack, so these tests fail on a torch whose names have changed."""

import pytest

torch = pytest.importorskip("torch")

from fusestep.optim.torch import callers  # noqa: E402

needs_distributed = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


class Spy(torch.optim.SGD):
    def __init__(self, params, **options):
        super().__init__(params, **options)
        self.is_in_zero = callers.is_zero_on_several_ranks()

    @property
    def _step_supports_amp_scaling(self):
        self.is_in_scaler = callers.is_grad_scaler()
        return False

    def step(self, closure=None):
        self.probe = callers.is_checkpoint_probe(), callers.rates_before_probe()


def test_a_grad_scaler_is_recognised():
    model = torch.nn.Linear(2, 1)
    opt = Spy(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(2)).sum()).backward()
    scaler.step(opt)
    assert opt.is_in_scaler
    assert not callers.is_grad_scaler()


@needs_distributed
def test_a_checkpoints_probe_is_recognised_with_the_rates_that_it_sets_aside():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = torch.nn.Linear(2, 1)
    opt = Spy([{"params": [model.weight], "lr": 0.5}, {"params": [model.bias], "lr": 0.25}])
    get_optimizer_state_dict(model, opt)
    assert opt.probe == (True, [0.5, 0.25])
    opt.step()
    assert opt.probe == (False, [])


@needs_distributed
@pytest.mark.filterwarnings(
    "ignore:.*torch.jit:DeprecationWarning", "ignore:.*TorchScript:DeprecationWarning"
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_zero_is_recognised_on_several_ranks(ranks):
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        zero = ZeroRedundancyOptimizer(torch.nn.Linear(2, 2).parameters(), Spy, lr=0.1)
        assert zero.optim.is_in_zero == (ranks > 1)
        assert not callers.is_zero_on_several_ranks()
    finally:
        torch.distributed.destroy_process_group()
