"""Matrix factorisation with the whole training loop compiled: each rating updates two rows of embeddings.

Rows this short are fastest with `kernels.scalar`. The options are checked once, and no gradient is stored.
"""

import numpy as np
from numba import njit

from fusestep import kernels

coefficients, update = kernels.scalar(kernels.adagrad)


@njit
def epoch(pairs, ratings, users, items, user_sums, item_sums):
    c = coefficients(lr=0.2)
    squared_error = 0.0
    for (user, item), rating in zip(pairs, ratings):  # noqa: B905 (Numba's zip has no strict)
        error = -rating
        for k in range(users.shape[1]):
            error += users[user, k] * items[item, k]
        for k in range(users.shape[1]):
            u, v = users[user, k], items[item, k]
            users[user, k], (user_sums[user, k],) = update(u, error * v, (user_sums[user, k],), c)
            items[item, k], (item_sums[item, k],) = update(v, error * u, (item_sums[item, k],), c)
        squared_error += error * error
    return np.sqrt(squared_error / len(ratings))


rng = np.random.default_rng(0)
pairs = rng.integers(300, size=(30_000, 2))
ratings = (rng.normal(size=(300, 4)) @ rng.normal(size=(4, 300)))[*pairs.T].astype(np.float32)
embeddings = rng.normal(0, 0.1, (2, 300, 8)).astype(np.float32)
sums = np.zeros_like(embeddings)

errors = [epoch(pairs, ratings, *embeddings, *sums) for _ in range(10)]
print(f"RMS error from {errors[0]:.3f} to {errors[-1]:.3f}")
