"""`reindex` finds the state of a tied weight, and refuses a branch."""

import numpy as np
import pytest

from fusestep import optim


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("paths", [["head"], ["embed"], ["embed", "head"], ["head", "embed"]])
def test_a_tied_weights_state_moves_once_by_any_of_its_paths(paths, accumulate):
    results = []
    for names, given in ((["embed", "head"], paths), (["embed"], ["embed"])):
        opt = optim.SGD(1, momentum=0.5, accumulate=accumulate)
        weight = np.zeros(5)
        for _ in range(3):
            opt.step(dict.fromkeys(names, weight), dict.fromkeys(names, np.arange(5.0)))
            for path in given * 2:
                opt.reindex(path, weight, [1, 2, 3, 4, 0])
        opt.step(dict.fromkeys(names, weight), dict.fromkeys(names, np.zeros(5)))
        results.append(weight.tolist())
    assert results[0] == results[1]


def test_a_branch_is_refused_but_a_leaf_with_no_gradient_is_not():
    opt = optim.SGD(1, momentum=0.5)
    opt.step({"layer": {"w": np.ones(2), "b": np.ones(2)}}, {"layer": {"w": np.arange(2.0), "b": None}})
    with pytest.raises(ValueError, match="no state has the path 'layer'.*layer/w"):
        opt.reindex("layer", np.ones(2), [1, 0])
    opt.reindex("layer/b", np.ones(2), [1, 0])
    opt.reindex("layer/w", np.ones(2), [1, 0])
    assert opt.state["layer/w"]["momentum_buffer"].tolist() == [1, 0]
