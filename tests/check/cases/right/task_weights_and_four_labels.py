"""Two mean losses get learned weights. The window's length, 4, is also the number of labels in a micro-batch."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
model, log_scales = torch.nn.Linear(5, 4), torch.nn.Parameter(torch.zeros(2))
optimizer = torch.optim.SGD([*model.parameters(), log_scales], lr=0.1)

for step in range(6):
    for x in torch.randn(4, 4, 5):
        output = model(x)
        tasks = torch.stack([F.cross_entropy(output[:, :3], x[:, :3].argmax(1)), F.mse_loss(output[:, 3], x[:, 4])])
        ((tasks * (-log_scales).exp() + log_scales).sum() / 4).backward()
    optimizer.step()
    optimizer.zero_grad()
