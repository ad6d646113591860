"""A torch model on the CPU. Its parameters and gradients are used where they are, with no copy."""

import digits
import torch

from fusestep import optim

torch.manual_seed(0)
train_x, train_y, test_x, test_y = map(torch.from_numpy, digits.load())
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

opt = optim.AdamW(3e-3, clip_norm=1.0, groups={"*bias": {"weight_decay": 0}})
params = dict(model.named_parameters())
for epoch in range(20):
    for images, labels in digits.batches(train_x, train_y, epoch):
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        opt.step(params, {name: param.grad for name, param in params.items()}, zero_grads=True)

print(f"test accuracy {(model(test_x).argmax(dim=1) == test_y).float().mean():.1%}")
