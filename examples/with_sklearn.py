"""scikit-learn's MLP on any fusestep optimizer, under both `fit` and `partial_fit`."""

from types import SimpleNamespace

import digits
from sklearn.neural_network import MLPClassifier

from fusestep import optim


class LionClassifier(MLPClassifier):
    def __setattr__(self, name, value):
        if name == "_optimizer":  # scikit-learn sets this private attribute whenever training starts afresh.
            self.opt_ = optim.Lion(self.learning_rate_init, clip_norm=1.0)
            value = SimpleNamespace(
                update_params=self.opt_.step,
                iteration_ends=lambda samples_seen: None,
                trigger_stopping=lambda message, verbose: True,  # It asks this when the loss has stalled.
            )
        super().__setattr__(name, value)


train_x, train_y, test_x, test_y = digits.load()
model = LionClassifier((128,), batch_size=32, learning_rate_init=3e-4, tol=1e-2, random_state=0)
model.fit(train_x, train_y)
model.partial_fit(train_x, train_y)

print(f"test accuracy {model.score(test_x, test_y):.1%} after {model.opt_.steps} steps")
