"""Learn a learning rate, by differentiating through ten steps of NAdam."""

import torch

import truestep as ts

torch.manual_seed(0)
inputs = torch.randn(64, 8)
targets = inputs @ torch.randn(8)


def loss_of(weights: torch.Tensor) -> torch.Tensor:
    # Autograd saves what it is given, and the next step overwrites the weights: give it a copy.
    return (inputs @ weights.clone() - targets).square().mean()


def loss_after_training(lr: torch.Tensor) -> torch.Tensor:
    weights = torch.zeros(8, requires_grad=True).clone()
    optimizer = ts.optim.NAdam([weights], lr=lr, differentiable=True)
    for _ in range(10):
        (weights.grad,) = torch.autograd.grad(loss_of(weights), weights, create_graph=True)
        optimizer.step()
    return loss_of(weights)


log_lr = torch.tensor(0.01).log().requires_grad_()
outer = ts.optim.Adam([log_lr], lr=0.2)
for round_ in range(21):
    outer.zero_grad()
    loss = loss_after_training(log_lr.exp())
    loss.backward()
    if round_ % 5 == 0:
        print(f"lr {log_lr.exp().item():.3f}: loss {loss.item():.4f} after ten steps")
    outer.step()
