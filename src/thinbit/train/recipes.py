"""The formats that each recipe quantizes the operands of a training step's GEMMs to."""

from dataclasses import dataclass

from thinbit.errors import ThinbitError, suggestion

PLAIN = "bf16"
FP8_MIN_FEATURES = 512
"""An H100 saves about 4 fs of GEMM time for each weight and token, and spends 1.6 ps to quantize each feature."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    values: str
    """The format of weights and activations."""
    gradients: str
    stochastic: bool = False
    """Whether gradients are rounded stochastically."""
    cuda_graphs: bool = True
    """Whether fused blocks may replay them."""
    float_if_faster: bool = False
    """Whether a layer outside a fused block computes in float when a call is too small for FP8 to pay."""

    @property
    def is_fp8(self) -> bool:
        return self.values.startswith("fp8")

    @property
    def is_by_tensor(self) -> bool:
        return self.values == "fp8:tensor"


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(name="fp8", values="fp8:tensor", gradients="fp8_e5m2:tensor"),
        Recipe(name="fp8:row", values="fp8", gradients="fp8"),
        *(Recipe(name=name, values=f"{name}:ceil", gradients=f"{name}:ceil") for name in ("mxfp8", "mxfp6", "mxfp4")),
    )
}
ALIASES = {"fp8:tensor": "fp8", "tensorwise": "fp8", "rowwise": "fp8:row", "float": PLAIN}


def recipe_named(name: str) -> Recipe | None:
    """None for "bf16", which quantizes nothing."""
    known = [*RECIPES, PLAIN]
    if not isinstance(name, str):
        raise ThinbitError(f"recipe: expected a string such as 'fp8', got {type(name).__name__}.")
    key = name.lower().replace(" ", "")
    key = ALIASES.get(key, key)
    if key not in known:
        raise ThinbitError(f"recipe '{name}': unknown.{suggestion(key, known)} The recipes are {', '.join(known)}.")
    return RECIPES.get(key)
