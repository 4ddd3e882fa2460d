"""Rows, parameters and sweeps over several devices give the answer of one."""

import pytest

from benchmarks.drivers import free_port
from tests.support import run_together


@pytest.mark.parametrize("check", ["explicit", "automatic", "shard_map"])
def test_on_two_devices(check):
    assert run_together(["tests.sharding_worker", check]) == [0]


def test_two_hosts_solve_their_own_rows_and_a_failed_write_stops_both(tmp_path):
    port = free_port()
    commands = (["tests.sharding_worker", "two_hosts", port, rank, tmp_path] for rank in (0, 1))
    assert run_together(*commands) == [0, 0]
