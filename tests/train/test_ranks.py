from concurrent.futures import ThreadPoolExecutor

import pytest
from support import mlp, python

import thinbit


def test_ddp_and_fsdp_match_one_process_and_fsdp_gathers_a_byte_a_weight(tmp_path):
    code = "import training_ranks; training_ranks.main(int(sys.argv[1]), sys.argv[2])"
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda rank: python(code, rank, tmp_path / "meeting", timeout=200), range(2)))
    assert [output.split()[-1] for output in outputs] == ["same", "same"]


def test_shard_needs_a_process_group():
    with pytest.raises(thinbit.ThinbitError, match="torchrun"):
        thinbit.train.shard(mlp(8, 8))
