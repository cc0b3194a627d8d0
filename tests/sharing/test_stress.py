from support import ROOT, python


def stress(*arguments):
    result = python(ROOT / "tests/stress.py", *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_killing_random_members_loses_no_byte_and_leaves_nothing():
    assert stress("chaos", 4).startswith("4 kills")


def test_threads_share_and_close_their_own_pools():
    assert stress("threads", 2).startswith("8 threads")
