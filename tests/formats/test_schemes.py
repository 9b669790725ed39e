import re

import pytest
from support import SCHEMES

from thinbit import ThinbitError
from thinbit.formats.schemes import ALIASES, parse


@pytest.mark.parametrize("text", SCHEMES)
def test_a_scheme_prints_as_it_parses(text):
    assert parse(str(parse(text))) == parse(text.upper())


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("int8wo", "int8:row"),
        ("Int8DQ", "int8+int8"),
        ("int4wo-64", "int4:g64"),
        ("float8wo", "fp8+float"),
        ("float8dq-tensor", "fp8:tensor+fp8:tensor"),
        ("float8dq-row", " fp8 + fp8 "),
        ("int4", "int4:g128"),
        ("int4:sym:g32", "int4:g32:sym"),
    ],
)
def test_aliases_and_defaults(text, same):
    assert parse(text) == parse(same)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mxpf4", "Did you mean 'mxfp4'"),
        ("int4:g46", "Did you mean 'g"),
        ("int8:tensr", "Did you mean 'tensor'"),
        ("", "unknown format"),
        ("int8+", "unknown format"),
        ("int8+int8+int8", "WEIGHTS+ACTIVATIONS"),
        ("mxfp4:row", "no option 'row'"),
        ("int8:ceil", "no option 'ceil'"),
        ("int8+int8:fast", "no option 'fast'"),
        ("fp8:fast", "activation side"),
        ("fp8+fp8:2of4", "weight side"),
        ("int4:g32:g64", "exclude each other"),
        ("int8wo+int8", "whole scheme"),
        (8, "expected a string"),
    ],
)
def test_mistakes_are_explained(text, message):
    with pytest.raises(ThinbitError, match=re.escape(message)):
        parse(text)


@pytest.mark.parametrize("name", [name.upper() for name in ALIASES if "wo" not in name and "dq" not in name])
def test_llm_compressors_names_mean_what_its_presets_do(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    preset, scheme = preset_name_to_scheme(name, ["Linear"]), parse(name)
    for theirs, ours in ((preset.weights, scheme.weights), (preset.input_activations, scheme.activations)):
        assert (theirs is None) == ours.is_float
        if theirs is not None:
            group = theirs.block_structure[1] if theirs.block_structure else theirs.group_size
            expected = (theirs.num_bits, theirs.type == "int", group, not theirs.symmetric)
            assert (ours.element.bits, ours.element.is_integer, ours.group, ours.zero_point) == expected
