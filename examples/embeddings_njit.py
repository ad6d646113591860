"""Matrix factorisation with the whole training loop compiled: each rating updates two rows of embeddings."""

import numpy as np
from numba import njit

from fusestep import kernels


@njit
def epoch(pairs, ratings, users, items, user_sums, item_sums):
    squared_error = 0.0
    for (user, item), rating in zip(pairs, ratings):  # noqa: B905 (Numba's zip has no strict)
        error = (users[user] * items[item]).sum() - rating
        user_grad, item_grad = error * items[item], error * users[user]
        kernels.jit.adagrad(users[user], user_grad, user_sums[user], lr=0.2)
        kernels.jit.adagrad(items[item], item_grad, item_sums[item], lr=0.2)
        squared_error += error * error
    return np.sqrt(squared_error / len(ratings))


rng = np.random.default_rng(0)
pairs = rng.integers(300, size=(30_000, 2))
ratings = (rng.normal(size=(300, 4)) @ rng.normal(size=(4, 300)))[*pairs.T].astype(np.float32)
embeddings = rng.normal(0, 0.1, (2, 300, 8)).astype(np.float32)
sums = np.zeros_like(embeddings)

errors = [epoch(pairs, ratings, *embeddings, *sums) for _ in range(10)]
print(f"RMS error from {errors[0]:.3f} to {errors[-1]:.3f}")
