# Written by docs/generate.py, so that editors and type checkers see each class's arguments.
# fmt: off
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from ..options import DynamicScale
from .adapting import adapt as adapt
from .optimizer import TorchOptimizer
from .partition import Partition as Partition
from .schedule_free import ScheduleFree
from .sharing import Shareable

_Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
_Rate: TypeAlias = float | Tensor | Callable[[int], float]
_Betas: TypeAlias = Sequence[_Rate] | Callable[[int], Sequence[float]]

class AdaBelief(TorchOptimizer):
    """AdamW that divides by the gradient's spread around its mean."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-16,
        amsgrad: bool = False, weight_decay: _Rate = 0.0, decoupled_weight_decay: bool = True,
        maximize: bool = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class AdaBound(TorchOptimizer):
    """Adam with rates clamped ever closer to `final_lr`, so that it turns into SGD."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, betas: _Betas = (0.9, 0.999), final_lr: _Rate = 0.1,
        gamma: _Rate = 0.001, eps: _Rate = 1e-08, amsgrad: bool = False, base_lr: float | None = None,
        weight_decay: _Rate = 0.0, decoupled_weight_decay: bool = False, maximize: bool = False,
        clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class Adadelta(TorchOptimizer):
    """Gradient descent that scales each gradient by the ratio of recent updates to recent gradients."""
    def __init__(
        self, params: _Params, lr: _Rate = 1.0, rho: _Rate = 0.9, eps: _Rate = 1e-06, weight_decay: _Rate = 0,
        foreach: bool | None = None, *, capturable: bool | None = False, maximize: bool = False,
        differentiable: bool | None = False, decoupled_weight_decay: bool = False,
        clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, fused: bool | None = None,
    ) -> None: ...

class Adafactor(TorchOptimizer):
    """An optimizer that keeps only the row and column means of a matrix's second moment."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.01, beta2_decay: _Rate = -0.8,
        eps: Sequence[_Rate | None] = (None, 0.001), d: _Rate = 1.0, weight_decay: _Rate = 0.0, *,
        foreach: bool | None = None, maximize: bool = False, decoupled_weight_decay: bool = True,
        clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, fused: bool | None = None, capturable: bool | None = False,
        differentiable: bool | None = False,
    ) -> None: ...

class Adagrad(Shareable):
    """Gradient descent that divides by the root of the sum of all squared gradients so far."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.01, lr_decay: _Rate = 0, weight_decay: _Rate = 0,
        initial_accumulator_value: _Rate = 0, eps: _Rate = 1e-10, foreach: bool | None = None, *,
        maximize: bool = False, differentiable: bool | None = False, fused: bool | None = None,
        eps_root: _Rate = 0.0, decoupled_weight_decay: bool = False, clip_norm: _Rate | None = None,
        clip_value: _Rate | None = None, loss_scale: _Rate | str | DynamicScale | None = None,
        skip_nonfinite: bool = False, state_dtype: Any = None, rounding: str = "compensated", seed: int = 0,
        bounds: Any = None, ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1,
        cautious_decay: bool = False, clip_tensor_norm: _Rate | None = None, capturable: bool | None = False,
    ) -> None: ...

class Adam(TorchOptimizer):
    """Gradient descent with momentum, which divides each element's step by the size of its gradients."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-08,
        weight_decay: _Rate = 0, amsgrad: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool | None = False, differentiable: bool | None = False,
        fused: bool | None = None, decoupled_weight_decay: bool = False, eps_root: _Rate = 0.0,
        clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None,
    ) -> None: ...

class Adamax(TorchOptimizer):
    """Adam with a decaying maximum in place of the second moment."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.002, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-08,
        weight_decay: _Rate = 0, foreach: bool | None = None, *, maximize: bool = False,
        differentiable: bool | None = False, capturable: bool | None = False,
        decoupled_weight_decay: bool = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, fused: bool | None = None,
    ) -> None: ...

class AdamW(TorchOptimizer):
    """Adam with decoupled weight decay. It is the usual first choice."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-08,
        weight_decay: _Rate = 0.01, amsgrad: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, capturable: bool | None = False, differentiable: bool | None = False,
        fused: bool | None = None, eps_root: _Rate = 0.0, decoupled_weight_decay: bool = True,
        clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None,
    ) -> None: ...

class Adan(TorchOptimizer):
    """Adam with a further moment, of the change from one gradient to the next."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, betas: _Betas = (0.98, 0.92, 0.99), eps: _Rate = 1e-08,
        no_prox: bool = False, weight_decay: _Rate = 0.0, decoupled_weight_decay: bool = True,
        maximize: bool = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class AdEMAMix(TorchOptimizer):
    """AdamW with a further, much slower average of the gradients."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, betas: _Betas = (0.9, 0.999, 0.9999), alpha: _Rate = 5.0,
        eps: _Rate = 1e-08, eps_root: _Rate = 0.0, weight_decay: _Rate = 0.0,
        decoupled_weight_decay: bool = True, maximize: bool = False, clip_norm: _Rate | None = None,
        clip_value: _Rate | None = None, loss_scale: _Rate | str | DynamicScale | None = None,
        skip_nonfinite: bool = False, state_dtype: Any = None, rounding: str = "compensated", seed: int = 0,
        bounds: Any = None, ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1,
        cautious_decay: bool = False, clip_tensor_norm: _Rate | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class ADOPT(TorchOptimizer):
    """Adam that divides by the second moment as it was before this gradient."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, betas: _Betas = (0.9, 0.9999), eps: _Rate = 1e-06,
        clip_exp: _Rate | None = 0.333, weight_decay: _Rate = 0.0, decoupled_weight_decay: bool = False,
        maximize: bool = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class ASGD(TorchOptimizer):
    """SGD that keeps the mean of the weights from step `t0` on. Use the mean through `averaged`."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.01, lambd: _Rate = 0.0001, alpha: _Rate = 0.75,
        t0: _Rate = 1000000.0, weight_decay: _Rate = 0, foreach: bool | None = None, maximize: bool = False,
        differentiable: bool | None = False, capturable: bool | None = False, *,
        decoupled_weight_decay: bool = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, fused: bool | None = None,
    ) -> None: ...

class CautiousAdamW(TorchOptimizer):
    """AdamW that moves only the elements whose momentum agrees with their gradient."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-08,
        amsgrad: bool = False, weight_decay: _Rate = 0.01, decoupled_weight_decay: bool = True,
        maximize: bool = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class LAMB(TorchOptimizer):
    """Adam with each tensor's update scaled to that tensor's norm, for large batches."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-06,
        eps_root: _Rate = 0.0, adapt_without_decay: bool = True, weight_decay: _Rate = 0.0,
        decoupled_weight_decay: bool = True, maximize: bool = False, clip_norm: _Rate | None = None,
        clip_value: _Rate | None = None, loss_scale: _Rate | str | DynamicScale | None = None,
        skip_nonfinite: bool = False, state_dtype: Any = None, rounding: str = "compensated", seed: int = 0,
        bounds: Any = None, ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1,
        cautious_decay: bool = False, clip_tensor_norm: _Rate | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class LARS(TorchOptimizer):
    """SGD with each tensor's gradient scaled to that tensor's norm, for large batches."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, momentum: _Rate = 0.9, nesterov: bool = False,
        trust_coefficient: _Rate = 0.001, eps: _Rate = 0.0, weight_decay: _Rate = 0.0,
        decoupled_weight_decay: bool = False, maximize: bool = False, clip_norm: _Rate | None = None,
        clip_value: _Rate | None = None, loss_scale: _Rate | str | DynamicScale | None = None,
        skip_nonfinite: bool = False, state_dtype: Any = None, rounding: str = "compensated", seed: int = 0,
        bounds: Any = None, ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1,
        cautious_decay: bool = False, clip_tensor_norm: _Rate | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class Lion(TorchOptimizer):
    """An optimizer that steps by the sign of a blend of momentum and gradient, with half Adam's state."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.0001, *, betas: _Betas = (0.9, 0.99), weight_decay: _Rate = 0.0,
        decoupled_weight_decay: bool = True, maximize: bool = False, clip_norm: _Rate | None = None,
        clip_value: _Rate | None = None, loss_scale: _Rate | str | DynamicScale | None = None,
        skip_nonfinite: bool = False, state_dtype: Any = None, rounding: str = "compensated", seed: int = 0,
        bounds: Any = None, ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1,
        cautious_decay: bool = False, clip_tensor_norm: _Rate | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class Muon(TorchOptimizer):
    """An optimizer that steps each matrix by its orthogonalised momentum."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, weight_decay: _Rate = 0.1, momentum: _Rate = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[_Rate] | Sequence[Sequence[float]] | str = (3.4445, -4.775, 2.0315),
        eps: _Rate = 1e-07, ns_steps: int = 5, adjust_lr_fn: str | None = None, *,
        stack_axes: int | None = None, ns_dtype: Any = None, decoupled_weight_decay: bool = True,
        maximize: bool = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class NAdam(TorchOptimizer):
    """Adam with Nesterov momentum."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.002, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-08,
        weight_decay: _Rate = 0, momentum_decay: _Rate = 0.004, decoupled_weight_decay: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool | None = False,
        differentiable: bool | None = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, fused: bool | None = None,
    ) -> None: ...

class Prodigy(TorchOptimizer):
    """AdamW that finds its own step size, `d`. Leave `lr` at 1, or use a schedule that starts from 1."""
    def __init__(
        self, params: _Params, lr: _Rate = 1.0, *, betas: _Betas = (0.9, 0.999), beta3: _Rate | None = None,
        eps: _Rate = 1e-08, use_bias_correction: bool = False, safeguard_warmup: bool = False,
        d0: float = 1e-06, d_coef: _Rate = 1.0, growth_rate: _Rate = ..., weight_decay: _Rate = 0.0,
        decoupled_weight_decay: bool = True, maximize: bool = False, clip_norm: _Rate | None = None,
        clip_value: _Rate | None = None, loss_scale: _Rate | str | DynamicScale | None = None,
        skip_nonfinite: bool = False, state_dtype: Any = None, rounding: str = "compensated", seed: int = 0,
        bounds: Any = None, ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1,
        cautious_decay: bool = False, clip_tensor_norm: _Rate | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class RAdam(TorchOptimizer):
    """Adam that waits until its second moment can be trusted."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-08,
        weight_decay: _Rate = 0, decoupled_weight_decay: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool | None = False, differentiable: bool | None = False,
        clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, fused: bool | None = None,
    ) -> None: ...

class RMSprop(TorchOptimizer):
    """Gradient descent that divides by the root of a moving average of squared gradients."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.01, alpha: _Rate = 0.99, eps: _Rate = 1e-08,
        weight_decay: _Rate = 0, momentum: _Rate = 0, centered: bool = False, capturable: bool | None = False,
        foreach: bool | None = None, maximize: bool = False, differentiable: bool | None = False, *,
        eps_root: _Rate = 0.0, initial_square_avg: _Rate = 0.0, decoupled_weight_decay: bool = False,
        clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, fused: bool | None = None,
    ) -> None: ...

class Rprop(TorchOptimizer):
    """An optimizer for full batches that steps by the gradient's sign."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.01, etas: Sequence[_Rate] = (0.5, 1.2),
        step_sizes: Sequence[_Rate] = (1e-06, 50), *, capturable: bool | None = False,
        foreach: bool | None = None, maximize: bool = False, differentiable: bool | None = False,
        weight_decay: _Rate = 0.0, decoupled_weight_decay: bool = False, clip_norm: _Rate | None = None,
        clip_value: _Rate | None = None, loss_scale: _Rate | str | DynamicScale | None = None,
        skip_nonfinite: bool = False, state_dtype: Any = None, rounding: str = "compensated", seed: int = 0,
        bounds: Any = None, ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1,
        cautious_decay: bool = False, clip_tensor_norm: _Rate | None = None, fused: bool | None = None,
    ) -> None: ...

class ScheduleFreeAdamW(ScheduleFree):
    """AdamW that averages the weights instead of decaying its learning rate."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.0025, *, betas: _Betas = (0.9, 0.999), eps: _Rate = 1e-08,
        warmup_steps: _Rate = 0, r: _Rate = 0.0, weight_lr_power: _Rate = 2.0, weight_decay: _Rate = 0.0,
        decoupled_weight_decay: bool = True, maximize: bool = False, clip_norm: _Rate | None = None,
        clip_value: _Rate | None = None, loss_scale: _Rate | str | DynamicScale | None = None,
        skip_nonfinite: bool = False, state_dtype: Any = None, rounding: str = "compensated", seed: int = 0,
        bounds: Any = None, ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1,
        cautious_decay: bool = False, clip_tensor_norm: _Rate | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...

class SGD(TorchOptimizer):
    """Gradient descent, with plain or Nesterov momentum."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, momentum: _Rate = 0, dampening: _Rate = 0,
        weight_decay: _Rate = 0, nesterov: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, differentiable: bool | None = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False, clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, capturable: bool | None = False,
    ) -> None: ...

class StableAdamW(TorchOptimizer):
    """AdamW that lowers a tensor's rate while its second moment lags behind its gradient."""
    def __init__(
        self, params: _Params, lr: _Rate = 0.001, *, betas: _Betas = (0.9, 0.99), eps: _Rate = 1e-06,
        weight_decay: _Rate = 0.01, decoupled_weight_decay: bool = True, maximize: bool = False,
        clip_norm: _Rate | None = None, clip_value: _Rate | None = None,
        loss_scale: _Rate | str | DynamicScale | None = None, skip_nonfinite: bool = False,
        state_dtype: Any = None, rounding: str = "compensated", seed: int = 0, bounds: Any = None,
        ema: _Rate | None = None, accumulate: int | Callable[[int], int] = 1, cautious_decay: bool = False,
        clip_tensor_norm: _Rate | None = None, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool | None = False, differentiable: bool | None = False,
    ) -> None: ...
