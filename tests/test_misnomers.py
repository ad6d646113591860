"""Another library's name for an option cannot be assigned, unless it may be a subclass's own attribute."""

import pytest

from fusestep import optim


class Noted(optim.Adam):
    def __init__(self, lr=0.1):
        super().__init__(lr)
        self.epsilon = 1


@pytest.mark.parametrize(
    "opt", [optim.Adam(), optim.Partition({"*": optim.Adam()}), optim.compat.like("dfdx", "Adam"), Noted()]
)
def test_a_misnomer_is_refused(opt):
    misnomers = {"beta1": "betas", "learning_rate": "lr", "lrScale": "lr_scale", "param_groups": "groups"}
    for name, meant in misnomers.items():
        with pytest.raises(AttributeError, match=f"called {meant}"):
            setattr(opt, name, 0.5)
    opt.epoch = 3
    assert opt.epoch == 3


def test_a_subclass_keeps_its_own_attributes():
    class Reading(optim.Adam):
        def step(self, params, grads):
            self.betas = (self.beta1, 0.999)
            return super().step(params, grads)

    (reading := Reading()).beta1 = 0.5
    (noted := Noted()).epsilon = 2
    assert (reading.beta1, noted.epsilon) == (0.5, 2)
