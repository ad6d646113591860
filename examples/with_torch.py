"""An ordinary torch loop. Only the import of AdamW is ours, and `clip_norm` in place of `clip_grad_norm_`."""

import digits
import torch

from fusestep.optim.torch import AdamW

torch.manual_seed(0)
train_x, train_y, test_x, test_y = map(torch.from_numpy, digits.load())
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

opt = AdamW(model.parameters(), lr=1e-2, clip_norm=1.0)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=20)
for epoch in range(20):
    for images, labels in digits.batches(train_x, train_y, epoch):
        opt.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        opt.step()
    scheduler.step()

print(f"test accuracy {(model(test_x).argmax(dim=1) == test_y).float().mean():.1%}")
