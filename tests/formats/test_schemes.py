import re

import pytest
from support import SCHEMES

from thinbit import ThinbitError
from thinbit.formats.schemes import parse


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
