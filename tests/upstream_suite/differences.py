"""A pytest plugin that holds upstream's tests to ``intended.py``: those listed must fail, and in the stated way."""

import re

import pytest
from intended import DIFFERENCES, SEED_DEPENDENT
from stable_baselines3.common.utils import set_random_seed


def difference_of(item):
    for difference in DIFFERENCES:
        if any(re.fullmatch(re.escape(test).replace(r"\*", ".*"), item.nodeid) for test in difference.tests):
            return difference
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: as in sb3-contrib's own settings")


def pytest_collection_modifyitems(items):
    for item in items:
        if difference := difference_of(item):
            item.add_marker(pytest.mark.xfail(reason=difference.reason, strict=True))
        elif item.nodeid in SEED_DEPENDENT:
            item.add_marker(pytest.mark.xfail(reason="Depends on the seed", raises=AssertionError, strict=False))


@pytest.fixture(autouse=True)
def seeded():
    """Some of upstream's tests draw unseeded numbers, and now and then fail on upstream's own classes."""
    set_random_seed(1)  # under 0, test_save_load[CrossQ] draws the very integer that it means to change


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    difference = difference_of(item)
    if difference and hasattr(report, "wasxfail") and not re.search(difference.failure, call.excinfo.exconly(), re.S):
        report.outcome = "failed"
        del report.wasxfail
    return report
