import ctypes

import pytest

from thinbit.kernels.jit.structs import Struct

CODE = """
struct Arguments : Base {
  short first;  // a comment; with (punctuation) = {
\tconst float* pointer;
    struct State { int hidden; };
    static constexpr int SIZE = 3;
    __device__ void method() const {
    int local;
    if (local) { float other; }
    }
        float factors[COUNT], last;
};
"""


def test_fields_are_packed_as_c_packs_them_however_they_are_indented():
    class Expected(ctypes.Structure):
        _fields_ = (
            ("first", ctypes.c_short),
            ("pointer", ctypes.c_void_p),
            ("factors", ctypes.c_float * 2),
            ("last", ctypes.c_float),
        )

    fields = {"first": 7, "pointer": None, "factors": (1.5, 2.5), "last": -3.0}
    assert Struct("Arguments", CODE, {"COUNT": 2}).pack(fields) == bytes(Expected(**fields))


@pytest.mark.parametrize(("field", "words"), [("float limit = 6.0f", "only a type and a name"), ("bool on", "u32")])
def test_a_field_that_cannot_be_packed_is_refused(field, words):
    with pytest.raises(ValueError, match=words):
        Struct("Arguments", f"struct Arguments {{\n    {field};\n}};", {})
