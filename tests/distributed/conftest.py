import pytest

from tests.distributed.pool import BACKEND, MOST_RANKS, SIZES, Pool


@pytest.fixture(scope="session")
def pools():
    """Gives the `Pool` of a number of ranks, and skips the test if there cannot be so many."""
    made = {}

    def pool_of(size):
        if size > MOST_RANKS:
            pytest.skip(f"needs {size} GPUs")
        return made.setdefault(size, Pool(size))

    yield pool_of
    for pool in made.values():
        pool.close()


@pytest.fixture(params=SIZES, ids="{}-ranks".format)
def pool(request, pools):
    """Two ranks, then three."""
    return pools(request.param)


@pytest.fixture
def largest(pools):
    """Three ranks, for a test that two would add nothing to."""
    return pools(SIZES[-1])


@pytest.fixture
def mortal(pools):
    """Three ranks, of which one may be killed."""
    if BACKEND == "nccl":
        pytest.skip("NCCL learns of a death from torchrun or from its timeout")
    return pools(3)
