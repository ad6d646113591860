"""scikit-learn's MLP on any fusestep optimizer. `partial_fit` keeps what is in its private `_optimizer`."""

from types import SimpleNamespace

import digits
from sklearn.neural_network import MLPClassifier

from fusestep import optim

train_x, train_y, test_x, test_y = digits.load()
model = MLPClassifier((128,), batch_size=32, random_state=0)

opt = optim.Lion(3e-4, clip_norm=1.0)
model._optimizer = SimpleNamespace(update_params=opt.step, iteration_ends=lambda samples_seen: None)

for _ in range(30):
    model.partial_fit(train_x, train_y, classes=range(10))

print(f"test accuracy {model.score(test_x, test_y):.1%} after {opt.steps} steps")
