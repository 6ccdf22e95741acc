"""One call of `quantized_rmsnorm`."""

from __future__ import annotations

from ..norm.subject import Norm
from ..trial import Tensors
from . import quantization


class QuantizedNorm(Norm):
    BATCHED = ("x", "z", "out", "scales")  # type: ignore[assignment]

    def invoke(self) -> Tensors:
        options = self.spec.settings._asdict()
        del options["is_rms_norm"]
        values, scales = self.trial.bundle.quantized_rmsnorm(
            **{"weight": None, "bias": None, **self.tensors}, **options
        )
        return {"out": values.float(), "scales": scales.contiguous()}

    def judge(self, results: Tensors) -> None:
        """The plain norm must be within its bounds, and these must be its correctly rounded values and scales."""
        normed = super().invoke()
        super().judge(normed)
        spec = quantization.Spec(self.spec.dtype, *normed["out"].shape)
        quantization.Quantized(self.trial, spec, {"x": normed["out"]}).judge(results)
