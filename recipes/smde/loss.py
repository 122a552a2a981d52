"""The loss terms that methods share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .resnet import ResNetEncoder

_C1, _C2, _SSIM_SHARE = 0.01**2, 0.03**2, 0.85


class ColourError:
    """0.85 (1 - SSIM) / 2 + 0.15 L1 against one fixed target, whose moments are computed once."""

    def __init__(self, target: Tensor) -> None:
        self.target = target.detach()
        self.mean = _box_mean(self.target)
        self.mean_term = self.mean.square() + _C1
        self.variance_term = _box_mean(self.target.square()) - self.mean.square() + _C2

    def __call__(self, image: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, 1, H, W]. Several batches may be stacked along the first axis."""
        images = image.unflatten(0, (-1, len(self.target)))
        if torch.compiler.is_compiling():
            return self._plainly(images).flatten(0, 1)
        error: Tensor = _ColourError.apply(images, self)
        return error.flatten(0, 1)

    def _plainly(self, image: Tensor) -> Tensor:
        """What `_ColourError` computes, for a compiler to fuse and differentiate."""
        mean = _box_mean(image)
        covariance = 2 * (_box_mean(image * self.target) - mean * self.mean) + _C2
        variance = _box_mean(image.square()) - mean.square() + self.variance_term
        numerator = (2 * mean * self.mean + _C1) * covariance
        ssim = numerator / ((mean.square() + self.mean_term) * variance)

        error = _SSIM_SHARE * (1 - ssim.clamp(-1, 1)) / 2
        return (error + (1 - _SSIM_SHARE) * (image - self.target).abs()).mean(-3, keepdim=True)


class _ColourError(torch.autograd.Function):
    """Autograd would keep a dozen maps for each warped image; the derivative by hand needs four."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, fixed: ColourError) -> Tensor:
        mean = _box_mean(image)
        product, square = mean * fixed.mean, mean.square()
        covariance = _box_mean(image * fixed.target).sub_(product).mul_(2).add_(_C2)
        variance = _box_mean(image.square()).sub_(square).add_(fixed.variance_term)
        numerator = product.mul_(2).add_(_C1).mul_(covariance)
        ssim = numerator.div_(square.add_(fixed.mean_term).mul_(variance))

        ctx.fixed = fixed
        ctx.save_for_backward(image, mean, covariance, variance)
        error = ssim.clamp_(-1, 1).sub_(1).mul_(-_SSIM_SHARE / 2)
        error.add_((image - fixed.target).abs_(), alpha=1 - _SSIM_SHARE)
        return error.mean(-3, keepdim=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # SSIM = a b / (c d). It passes 1 only by round-off, at its peak, so the clamp needs no
        # derivative.
        image, mean, b, d = ctx.saved_tensors
        fixed = ctx.fixed
        a = (mean * fixed.mean).mul_(2).add_(_C1)
        c = torch.addcmul(fixed.mean_term, mean, mean)

        # The gradients at the three local means: of image * target, image ** 2 and the image.
        gradient = gradient / image.shape[-3]
        scale = (gradient * -_SSIM_SHARE) / (c * d)
        by_product = a * scale
        weighted = by_product * b
        by_square = weighted / d
        by_mean = scale.mul_(b).sub_(by_product).mul_(fixed.mean)
        by_mean.addcmul_(mean, by_square - weighted.div_(c))

        result = _box_mean(by_mean, transposed=True)
        result.addcmul_(fixed.target, _box_mean(by_product, transposed=True))
        result.addcmul_(image, _box_mean(by_square, transposed=True), value=-1)
        result.addcmul_((image - fixed.target).sign_(), gradient, value=1 - _SSIM_SHARE)
        return result, None


def _box_mean(values: Tensor, transposed: bool = False) -> Tensor:
    """The 3x3 mean under reflection, or its transpose."""
    if values.is_cpu and not torch.compiler.is_compiling():
        return _box_mean_by_slices(values, transposed)

    planes = values.flatten(0, -4)
    if not transposed:
        return F.avg_pool2d(F.pad(planes, [1] * 4, mode="reflect"), 3, 1).view_as(values)
    spread = F.avg_pool2d(F.pad(planes, [2] * 4), 3, 1)
    folded: Tensor = torch.ops.aten.reflection_pad2d_backward(spread, planes, [1] * 4)
    return folded.view_as(values)


def _box_mean_by_slices(values: Tensor, transposed: bool) -> Tensor:
    """A CPU sums slices faster than it pools. To a GPU they are five times the launches."""
    for axis in (-1, -2):
        last = values.shape[axis] - 1
        before, after = values.narrow(axis, 0, last), values.narrow(axis, 1, last)

        # Each value, its successor and its predecessor.
        total = torch.empty_like(values)
        torch.add(before, after, out=total.narrow(axis, 0, last))
        total.select(axis, last).copy_(values.select(axis, last))
        total.narrow(axis, 1, last).add_(before)

        # An edge's missing neighbour is its inner one again.
        for edge, inner in ((0, 1), (last, last - 1)):
            to, source = (inner, edge) if transposed else (edge, inner)
            total.select(axis, to).add_(values.select(axis, source))
        values = total
    return values.div_(9)


def differentiated(loss: Tensor, inputs: Iterable[Tensor]) -> Tensor:
    """Return `loss` with its gradients at `inputs` worked out now, which frees what is between."""
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not (inputs and loss.requires_grad):
        return loss
    gradients = torch.autograd.grad(loss, inputs)
    pairs = zip(inputs, gradients, strict=True)
    linear = torch.stack([(tensor * gradient).sum() for tensor, gradient in pairs]).sum()
    return loss.detach() + (linear - linear.detach())


def edge_smoothness(inverse_depth: Tensor, image: Tensor, over_all_pixels: bool) -> Tensor:
    """Monodepth2's term for [B, 1, H, W]: steps of the normalised map, forgiven at image edges."""
    values = inverse_depth / (inverse_depth.mean((2, 3), keepdim=True) + 1e-7)
    means = []
    for axis in (2, 3):
        edges = image.diff(dim=axis).abs().mean(1, keepdim=True)
        steps = values.diff(dim=axis).abs() * (-edges).exp()
        means.append(steps.sum() / (values if over_all_pixels else steps).numel())
    return torch.stack(means).sum()


def disparity_smoothness(
    disparity: Tensor, image: Tensor, forgiveness: float = 2, weights: Tensor | None = None
) -> Tensor:
    """FAL-Net's term for [B, 1, H, W]: steps to both sides, forgiven where the grey curves."""
    grey = 0.299 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:]
    parts = []
    for axis, padding in ((2, (0, 0, 1, 1)), (3, (1, 1, 0, 0))):
        size = disparity.shape[axis]
        steps = F.pad(disparity, padding, mode="replicate").diff(dim=axis).abs()
        both_sides = steps.narrow(axis, 0, size) + steps.narrow(axis, 1, size)
        curvature = F.pad(grey, padding, mode="replicate").diff(n=2, dim=axis).abs()
        if weights is not None:
            both_sides = both_sides * weights
        parts.append((both_sides * (-forgiveness * curvature).exp()).mean())
    return parts[0] + parts[1]


class Perceptual(nn.Module):
    """Frozen VGG-19 up to its third pooling, under torchvision's names. It is not exported."""

    TERMS = ("perceptual_1", "perceptual_2", "perceptual_3")

    def __init__(self) -> None:
        super().__init__()
        from torchvision.models.vgg import cfgs, make_layers

        layers = make_layers(cfgs["E"][:11]).requires_grad_(False)
        self.features = layers.to(memory_format=torch.channels_last)

    def forward(self, image: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Two of [B, 3, H, W], unnormalised as in the original -> the three terms."""
        wanted = self._pooled(target.detach())
        return {
            n: F.mse_loss(a, b)
            for n, a, b in zip(self.TERMS, self._pooled(image), wanted, strict=True)
        }

    def _pooled(self, image: Tensor) -> list[Tensor]:
        values = image.contiguous(memory_format=torch.channels_last)
        pooled = []
        for layer in self.features:
            values = layer(values)
            if isinstance(layer, nn.MaxPool2d):
                pooled.append(values)
        return pooled


class ResNetPerceptual(ResNetEncoder):
    """A frozen ResNet-18 up to stride 8. It normalises each batch by that batch's statistics."""

    def __init__(self) -> None:
        super().__init__("resnet18", stages=2)
        self.requires_grad_(False)

    def forward(self, image: Tensor, target: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        """Two of [B, 3, H, W] -> the terms of `Perceptual`."""
        found = super().forward(image.contiguous(memory_format=torch.channels_last))
        wanted = super().forward(target.detach().contiguous(memory_format=torch.channels_last))
        pairs = zip(Perceptual.TERMS, found, wanted, strict=True)
        return {name: F.mse_loss(own, other) for name, own, other in pairs}


def with_noise(error: Tensor, deviation: float) -> Tensor:
    """Return an error with noise that breaks its ties with others."""
    if not deviation:
        return error
    return error.add(torch.randn_like(error), alpha=deviation)


def weighted(terms: dict[str, Tensor], weights: Mapping[str, float]) -> dict[str, Tensor]:
    """Return the terms and their weighted sum as `loss`. A term without a weight is only logged."""
    parts = [weights[name] * terms[name] for name in terms if name in weights]
    return {"loss": torch.stack(parts).sum(), **terms}


def mask_statistics(name: str, values: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """For the log: the fraction of [B, 1, H, W] that a mask keeps, and the term's mean there."""
    kept = mask.float().mean((1, 2, 3))
    inside = (values.detach() * mask).mean((1, 2, 3)) / kept.clamp(min=1e-9)
    return {f"{name}_kept": kept.mean(), f"{name}_in_mask": inside.mean()}
