import pytest
import torch
from support import SCHEMES

from thinbit.formats import elements
from thinbit.formats.encoding import encode, encode_weight
from thinbit.formats.schemes import FORMATS, parse

NAMES = [name for name in SCHEMES if "+" not in name and "float" not in name and "floor" not in name] + ["int4:block"]


@pytest.mark.parametrize("element", list(dict.fromkeys(f.element for f in FORMATS.values() if f.element)))
def test_snap_gives_the_value_of_the_code(element):
    """The codes themselves are checked against gfloat and ml_dtypes."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16).float().nan_to_num()
    snapped = elements.round_to_grid(x.clone(), element, torch.zeros(()) if element.unsigned else None)
    assert torch.equal(snapped, elements.from_codes(elements.to_codes(x, element), element))


@pytest.mark.parametrize("name", NAMES)
def test_search_stores_the_same_tensors_and_loses_no_more(name):
    x = torch.randn(200, 300)
    plain, searched = encode(x, name), encode_weight(x, parse(name).weights, search=True)
    assert [(p.shape, p.dtype) for p in plain.parts.values()] == [(p.shape, p.dtype) for p in searched.parts.values()]
    ratio = (searched.decode() - x).square().sum() / (plain.decode() - x).square().sum()
    assert ratio < {"nvfp4": 0.8, "int4": 0.97, "int4:g32": 0.95, "mxfp4": 0.97, "fp8": 0.97}.get(name, 1.002)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [0, 2.0**-100, 2.0**100])
def test_search_does_not_depend_on_the_weights_size(name, size):
    x, spec = torch.randn(9, 70), parse(name).weights
    assert torch.equal(
        encode_weight(x * size, spec, search=True).decode(), encode_weight(x, spec, search=True).decode() * size
    )
