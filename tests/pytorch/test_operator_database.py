"""A seeded sample of PyTorch's operator database. Whatever is not refused is right, and few are refused."""

import random

import pytest

from tests.pytorch.operator_database import CASES, TYPES, judge


@pytest.mark.parametrize("key", TYPES)
def test_a_sample_of_the_ops(key):
    cases = random.Random(key).sample([case for case in CASES if case[1] == key], 80)
    verdicts = {case: judge(case) for case in cases}
    assert {case: seen for case, (verdict, seen) in verdicts.items() if verdict == "wrong"} == {}
    counted = [verdict for verdict, _ in verdicts.values() if verdict != "not exported"]
    assert counted.count("passed") >= 0.9 * len(counted) > 60
