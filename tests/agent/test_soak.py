import pytest

from benchmarks.chaos import chaos
from benchmarks.soak import soak


async def test_a_small_soak_ends_every_run_and_span_properly():
    report = await soak(runs=400, at_once=50, seed=7)
    # About one run in a hundred ends in a ModelError, so there may be none.
    assert report.outcomes.keys() - {"ModelError"} == {"answered", "cancelled"} and report.outcomes.total() == 400
    assert report.spans > 5000 and not report.problems


@pytest.mark.integration
def test_durable_runs_under_kills_and_outages_pay_once_and_lose_no_span(tmp_path):
    figures, problems = chaos(600, tmp_path)
    assert not problems and figures["outcomes"]["paid"] > 500 and figures["faults"]
