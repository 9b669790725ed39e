from concurrent.futures import ThreadPoolExecutor

from support import python


def test_two_ranks_by_column_and_by_row_agree_with_one(tmp_path):
    code = "import parallel_ranks; parallel_ranks.main(int(sys.argv[1]), sys.argv[2])"
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda rank: python(code, rank, tmp_path / "meeting", timeout=200), range(2)))
    assert [output.split()[-1] for output in outputs] == ["agreed", "agreed"]
