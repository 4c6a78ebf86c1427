"""One script runs every case, because a cluster takes many seconds to start."""

import json
import tempfile

import pytest

from tests.prepare.support import contents, read_all, skipped_in, start_script, strays

pytest.importorskip("ray")

SCRIPT = """
    import json, os, threading, time
    import ray
    from ray.cluster_utils import Cluster
    import headrace

    def error_of(call, *arguments, **options):
        try:
            call(*arguments, executor="ray", **options)
        except headrace.HeadraceError as error:
            return str(error)

    def first_time(name):
        try:
            os.mkdir(name)
        except FileExistsError:
            return False
        return True

    here = os.getcwd()
    errors = {}
    cluster = Cluster()
    cluster.add_node(num_cpus=1, include_dashboard=False, no_monitor=True)
    second = cluster.add_node(num_cpus=1)
    ray.init(address=cluster.address)

    def fn(number):
        node = ray.get_runtime_context().get_node_id()
        first_time(f"{here}/node-{node}")
        while number > 10 and len([name for name in os.listdir(here) if name.startswith("node-")]) < 2:
            time.sleep(0.05)
        if number == 100 and first_time(f"{here}/died"):
            os._exit(1)
        yield from (number, -number)

    headrace.optimize(fn, iter(range(300)), "two nodes", executor="ray")
    with_death = lambda number: os._exit(1) if number == 1 else number
    errors["fatal"] = error_of(headrace.optimize, with_death, range(3), "skipped", on_error="skip", num_workers=1)
    errors["raised"] = error_of(headrace.optimize, lambda number: 1 / number, [1, 0], "raised", num_workers=1)

    def lose_node():
        while not os.path.exists("stuck"):
            time.sleep(0.05)
        cluster.remove_node(second)

    def write(number, folder, doomed=second.node_id):
        if ray.get_runtime_context().get_node_id() == doomed:
            first_time(f"{here}/stuck")
            time.sleep(3600)
        while not os.path.exists(f"{here}/stuck"):
            time.sleep(0.05)
        (folder / str(number)).write_text(str(number))

    threading.Thread(target=lose_node, daemon=True).start()
    headrace.map(write, range(100), "files", executor="ray")

    def until_two_nodes(number):
        first_time(f"{here}/busy")
        first_time(f"{here}/grown-{ray.get_runtime_context().get_node_id()}")
        while len([name for name in os.listdir(here) if name.startswith("grown-")]) < 2:
            time.sleep(0.05)
        return number

    headrace.prepare.running.ray._SECONDS_BETWEEN_GROWTHS = 0.5
    job = threading.Thread(target=lambda: headrace.optimize(until_two_nodes, range(20), "grown", executor="ray"))
    job.start()
    # As Ray's autoscaler does, add a node once an actor is waiting for one.
    while not (os.path.exists("busy") and ray._private.state.actors(actor_state_name="PENDING_CREATION")):
        time.sleep(0.1)
    cluster.add_node(num_cpus=1)
    job.join()
    with open("errors.json", "w") as file:
        json.dump(errors, file)
    ray.shutdown()
    cluster.shutdown()
"""


@pytest.mark.timeout(420)
def test_a_cluster_of_two_nodes(tmp_path):
    # Without this file, Ray asks the clouds' metadata servers where it is, even with its usage reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with tempfile.TemporaryDirectory(prefix="ray") as short:  # The paths of its sockets must be short.
        variables = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
            "RAY_ADDRESS": "",
            "RAY_health_check_period_ms": "500",
        }
        variables |= dict.fromkeys(["TPU_NAME", "TPU_WORKER_ID", "TPU_TOPOLOGY"], "0")
        process = start_script(tmp_path, SCRIPT, **variables)
        try:
            stderr = process.communicate(timeout=200)[1]
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    assert read_all(tmp_path / "two nodes") == [sample for number in range(300) for sample in (number, -number)]
    assert read_all(tmp_path / "grown") == list(range(20))
    assert strays(tmp_path / "two nodes") == []
    assert (len(list(tmp_path.glob("node-*"))), (tmp_path / "died").exists()) == (2, True)
    assert contents(tmp_path / "files") == {str(number): str(number).encode() for number in range(100)}
    assert (read_all(tmp_path / "skipped"), skipped_in(tmp_path / "skipped")[0]["number"]) == ([0, 2], 1)
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert "Input 1, 0, failed" in errors["raised"]
    assert errors["fatal"] is None
