"""The loss terms that methods share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_C1, _C2, _SSIM_SHARE = 0.01**2, 0.03**2, 0.85


class ColourError:
    """0.85 (1 - SSIM) / 2 + 0.15 L1 against one target, which takes no gradient and whose moments are computed once."""

    def __init__(self, target: Tensor) -> None:
        self.target = target.detach()
        self.mean = _box_mean(self.target)
        self.mean_term = self.mean.square() + _C1
        self.variance_term = _box_mean(self.target.square()) - self.mean.square() + _C2

    def __call__(self, image: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, 1, H, W]."""
        error: Tensor = _ColourError.apply(image, self)
        return error


class _ColourError(torch.autograd.Function):
    """Autograd would keep a dozen maps for each warped picture; the derivative by hand needs four."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, fixed: ColourError) -> Tensor:
        mean = _box_mean(image)
        product, square = mean * fixed.mean, mean.square()
        covariance = _box_mean(image * fixed.target).sub_(product).mul_(2).add_(_C2)
        variance = _box_mean(image.square()).sub_(square).add_(fixed.variance_term)
        ssim = (
            product.mul_(2)
            .add_(_C1)
            .mul_(covariance)
            .div_(square.add_(fixed.mean_term).mul_(variance))
        )
        ctx.fixed = fixed
        ctx.save_for_backward(image, mean, covariance, variance)
        error = ssim.clamp_(-1, 1).sub_(1).mul_(-_SSIM_SHARE / 2)
        return error.add_((image - fixed.target).abs_(), alpha=1 - _SSIM_SHARE).mean(
            1, keepdim=True
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # SSIM = a b / (c d). It passes 1 only by round-off, at its peak, so the clamp needs no derivative.
        image, mean, b, d = ctx.saved_tensors
        fixed, gradient = ctx.fixed, gradient / image.shape[1]
        a, c = (mean * fixed.mean).mul_(2).add_(_C1), torch.addcmul(fixed.mean_term, mean, mean)
        scale = (gradient * -_SSIM_SHARE) / (c * d)
        by_product = a * scale
        weighted = by_product * b
        by_square = weighted / d
        by_mean = (
            scale.mul_(b)
            .sub_(by_product)
            .mul_(fixed.mean)
            .addcmul_(mean, by_square - weighted.div_(c))
        )
        result = _box_mean(by_mean, transposed=True)
        result.addcmul_(fixed.target, _box_mean(by_product, transposed=True))
        result.addcmul_(image, _box_mean(by_square, transposed=True), value=-1)
        return result.addcmul_(
            (image - fixed.target).sign_(), gradient, value=1 - _SSIM_SHARE
        ), None


def _box_mean(values: Tensor, transposed: bool = False) -> Tensor:
    """The 3x3 mean under reflection padding, or its transpose. Sums of slices are far faster than pooling."""
    for axis in (-1, -2):
        last, total = values.shape[axis] - 1, torch.empty_like(values)
        torch.add(
            values.narrow(axis, 0, last),
            values.narrow(axis, 1, last),
            out=total.narrow(axis, 0, last),
        )
        total.select(axis, last).copy_(values.select(axis, last))
        total.narrow(axis, 1, last).add_(values.narrow(axis, 0, last))
        for edge, inner in ((0, 1), (last, last - 1)):
            total.select(axis, inner if transposed else edge).add_(
                values.select(axis, edge if transposed else inner)
            )
        values = total
    return values.div_(9)


def differentiated(loss: Tensor, inputs: Iterable[Tensor]) -> Tensor:
    """Return `loss` with its gradients at `inputs` worked out now, which frees all that lies between them."""
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not (inputs and loss.requires_grad):
        return loss
    gradients = torch.autograd.grad(loss, inputs)
    linear = torch.stack(
        [(tensor * gradient).sum() for tensor, gradient in zip(inputs, gradients, strict=True)]
    ).sum()
    return loss.detach() + (linear - linear.detach())


def edge_smoothness(inverse_depth: Tensor, image: Tensor, over_all_pixels: bool) -> Tensor:
    """Monodepth2's term for [B, 1, H, W]: steps of the mean-normalised map, forgiven at the picture's edges."""
    values = inverse_depth / (inverse_depth.mean((2, 3), keepdim=True) + 1e-7)
    parts = [
        values.diff(dim=a).abs() * (-image.diff(dim=a).abs().mean(1, keepdim=True)).exp()
        for a in (2, 3)
    ]
    return torch.stack(
        [part.sum() / (values if over_all_pixels else part).numel() for part in parts]
    ).sum()


def disparity_smoothness(disparity: Tensor, image: Tensor) -> Tensor:
    """FAL-Net's term for [B, 1, H, W] in pixels: steps to both sides, forgiven where the picture's grey curves."""
    grey = 0.299 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:]
    parts = []
    for axis, padding in ((2, (0, 0, 1, 1)), (3, (1, 1, 0, 0))):
        steps, size = (
            F.pad(disparity, padding, mode="replicate").diff(dim=axis).abs(),
            disparity.shape[axis],
        )
        curvature = F.pad(grey, padding, mode="replicate").diff(n=2, dim=axis).abs()
        parts.append(
            (
                (steps.narrow(axis, 0, size) + steps.narrow(axis, 1, size)) * (-2 * curvature).exp()
            ).mean()
        )
    return parts[0] + parts[1]


class Perceptual(nn.Module):
    """VGG-19 up to its third pooling, frozen, with torchvision's tensor names. It is no part of the trained model."""

    TERMS = ("perceptual_1", "perceptual_2", "perceptual_3")

    def __init__(self) -> None:
        super().__init__()
        from torchvision.models.vgg import cfgs, make_layers

        self.features = (
            make_layers(cfgs["E"][:11]).requires_grad_(False).to(memory_format=torch.channels_last)
        )

    def forward(self, image: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Two of [B, 3, H, W], without ImageNet's normalisation as in the original -> the three terms."""
        wanted = self._pooled(target.detach())
        return {
            n: F.mse_loss(a, b)
            for n, a, b in zip(self.TERMS, self._pooled(image), wanted, strict=True)
        }

    def _pooled(self, image: Tensor) -> list[Tensor]:
        values, pooled = image.contiguous(memory_format=torch.channels_last), []
        for layer in self.features:
            values = layer(values)
            pooled += [values] if isinstance(layer, nn.MaxPool2d) else []
        return pooled


def weighted(terms: dict[str, Tensor], weights: Mapping[str, float]) -> dict[str, Tensor]:
    """Return the terms and their weighted sum as `loss`. A term without a weight is only logged."""
    return {
        "loss": torch.stack(
            [weights[name] * terms[name] for name in terms if name in weights]
        ).sum(),
        **terms,
    }


def mask_statistics(name: str, values: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """For the log: the share of [B, 1, H, W] that a mask keeps, and the term's mean over those pixels alone."""
    kept = mask.float().mean((1, 2, 3))
    inside = (values.detach() * mask).mean((1, 2, 3)) / kept.clamp(min=1e-9)
    return {f"{name}_kept": kept.mean(), f"{name}_in_mask": inside.mean()}
