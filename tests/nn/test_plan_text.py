from support import mlp

import thinbit


def test_a_printed_plan_starts_with_one_row_for_each_scheme_and_then_lists_the_layers():
    plan = thinbit.quantize(mlp(32, 32, 32, 32), "int8", skip=["4"])
    summary, layers = ([line.split() for line in part.splitlines()] for part in str(plan).split("\n\n"))
    assert [row[:2] for row in summary] == [["scheme", "layers"], ["int8", "2"], ["float", "1"]]
    assert [row[0] for row in layers] == ["layer", "0", "2", "4"]
