"""Fitting a network's last layer again, as a logistic regression on what the other layers give."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

# On the squared weights of standardised features, beside the sum of the losses. See bench/paper_accuracy.py --choose.
PENALTY = 0.01


def refit(layer: nn.Linear, features: Tensor, targets: Tensor, penalty: float = PENALTY) -> None:
    """`targets` have a row of class probabilities for each row of `features`."""
    centre, spread = features.mean(dim=0), features.std(dim=0, correction=0).clamp(min=1e-4)
    inputs = ((features - centre) / spread).double()
    weight, bias = (torch.zeros_like(own, dtype=torch.float64, requires_grad=True) for own in layer.parameters())
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        errors = cross_entropy(inputs @ weight.T + bias, targets.double(), reduction="sum")
        (mean := (errors + penalty * weight.square().sum()) / len(inputs)).backward()
        return mean

    optimiser.step(loss)
    layer.load_state_dict({"weight": weight / spread, "bias": bias - (weight * centre / spread).sum(dim=1)})
