"""What `docker compose config` makes of the compose files."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from baton.cli.commands import COMMANDS
from baton.cli.options import parse
from tests.e2e.deploy.tools import compose_config, run
from tests.e2e.deploy.with_engine import Engine

WORKERS = ["prefill", "decode"]


def published(project):
    services = project["services"].items()
    return {name: f"{p['host_ip']}:{p['published']}" for name, service in services for p in service.get("ports", [])}


def test_only_the_router_is_published_and_on_loopback_unless_told(tmp_path):
    project = compose_config(tmp_path)
    assert project["services"].keys() == {"secret", "router", *WORKERS}
    assert published(project) == {"router": "127.0.0.1:8000"}
    told = compose_config(tmp_path, BATON_PUBLISH_HOST="0.0.0.0", BATON_PUBLISH_PORT="80")
    assert published(told) == {"router": "0.0.0.0:80"}


def test_a_key_is_set_only_when_given(tmp_path):
    def key(**given):
        return compose_config(tmp_path, **given)["services"]["router"]["environment"]["BATON_API_KEY"]

    assert [key(), key(BATON_API_KEY="shell"), key(settings={"BATON_API_KEY": "file"})] == [None, "shell", "file"]


def test_a_revision_reaches_both_workers(tmp_path):
    services = compose_config(tmp_path, BATON_REVISION="v1")["services"]
    assert [services[role]["environment"]["BATON_REVISION"] for role in WORKERS] == ["v1", "v1"]


def test_the_disk_cache_is_off_until_asked_for_and_is_one_volume_for_all_workers(tmp_path):
    def given(**variables):
        services = compose_config(tmp_path, **variables)["services"]
        mounts = [each for role in WORKERS for each in services[role]["volumes"] if each["target"] == "/disk-cache"]
        folders = {services[role]["environment"]["BATON_DISK_CACHE_DIR"] for role in WORKERS}
        return folders, [each["source"] for each in mounts if not each.get("read_only")]

    assert given() == ({None}, ["disk-cache"] * 2)
    asked = given(BATON_DISK_CACHE_DIR="/disk-cache", BATON_DISK_CACHE_MOUNT="/mnt/kv")
    assert asked == ({"/disk-cache"}, ["/mnt/kv"] * 2)


def test_a_stop_waits_for_the_drain(tmp_path):
    services = compose_config(tmp_path)["services"]
    drains = {role: parse([role]).worker.drain_timeout for role in WORKERS}
    drains["router"] = parse(["router"]).router.router_drain_timeout
    for role, drain in drains.items():
        minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", services[role]["stop_grace_period"]).groups(0)
        assert 60 * int(minutes) + int(seconds) > drain + 1


def test_the_cluster_secret_is_random_private_and_made_once(tmp_path):
    service = compose_config(tmp_path)["services"]["secret"]

    def secret_in(folder):
        folder.mkdir(exist_ok=True)
        script = service["command"][0].replace("/secrets/", "")
        subprocess.run([*service["entrypoint"], script], cwd=folder, check=True)
        assert (folder / "cluster-secret").stat().st_mode & 0o777 == 0o600
        return (folder / "cluster-secret").read_text()

    assert secret_in(tmp_path / "one") == secret_in(tmp_path / "one") != secret_in(tmp_path / "two")


def test_the_overrides_give_each_worker_a_gpu_and_rdma(tmp_path):
    project = compose_config(tmp_path, *(f"--file=compose{kind}.yaml" for kind in ("", ".gpu", ".rdma")))
    assert published(project) == {"router": "127.0.0.1:8000"}
    assert project["services"]["router"]["build"]["target"] == "cpu"
    for gpu, role in enumerate(WORKERS):
        service = project["services"][role]
        assert (service["build"]["target"], service["image"]) == ("cuda", f"baton-{role}:cuda")
        assert service["environment"]["CUDA_VISIBLE_DEVICES"] == str(gpu)
        assert (service["devices"][0]["source"], service["ulimits"]) == ("/dev/infiniband", {"memlock": -1})
        flags = {flag.variable: flag for flag in COMMANDS[role].flags()}
        for name in ("BATON_DEVICE", "BATON_TRANSPORT", "BATON_MOONCAKE_PROTOCOL"):
            assert flags[name].parse(service["environment"][name]) in ("cuda", "mooncake", "rdma")


def test_gpu_workers_share_namespaces_and_cards_with_each_other_and_not_with_the_host(tmp_path):
    services = compose_config(tmp_path, "--file=compose.yaml", "--file=compose.gpu.yaml")["services"]
    holder = services["namespaces"]
    assert (holder["ipc"], holder["network_mode"], holder["cap_drop"]) == ("shareable", "none", ["ALL"])
    assert holder.keys().isdisjoint({"pid", "volumes"}) and services["router"].keys().isdisjoint({"ipc", "pid"})
    for role in WORKERS:
        assert services[role]["ipc"] == services[role]["pid"] == "service:namespaces"
        assert services[role]["depends_on"].keys() == {"secret", "namespaces"}
        assert services[role]["deploy"]["resources"]["reservations"]["devices"][0]["count"] == -1  # all of them


def test_a_role_takes_a_width_and_that_many_gpus(tmp_path, monkeypatch):
    settings = {"BATON_DECODE_TP": 2, "BATON_DECODE_GPU": "1,2"}
    services = compose_config(tmp_path, "--file=compose.yaml", "--file=compose.gpu.yaml", settings=settings)["services"]
    for role, gpus in [("prefill", ["0"]), ("decode", ["1", "2"])]:
        assert services[role]["environment"]["CUDA_VISIBLE_DEVICES"].split(",") == gpus
        monkeypatch.setenv("BATON_DECODE_TP", services[role]["environment"]["BATON_DECODE_TP"])
        assert parse([role]).ranks.tp_size(role) == len(gpus)


def test_the_monitoring_profile_scrapes_every_role(tmp_path):
    project = compose_config(tmp_path, "--profile=monitoring")
    services = project["services"]
    assert {address.split(":")[0] for address in published(project).values()} == {"127.0.0.1"}
    mounts = [mount for name in ("prometheus", "grafana") for mount in services[name]["volumes"]]
    for mount in filter(lambda mount: mount["type"] == "bind", mounts):
        inside = tmp_path / mount["target"].lstrip("/")
        inside.parent.mkdir(parents=True, exist_ok=True)
        inside.write_bytes(Path(mount["source"]).read_bytes())
    config = tmp_path / "etc/prometheus/prometheus.yml"
    assert "1 rule files found" in run("promtool", "check", "config", config)
    (job,) = yaml.safe_load(config.read_text())["scrape_configs"]
    scraped = {name: lookup["port"] for lookup in job["dns_sd_configs"] for name in lookup["names"]}
    assert scraped == {"router": 8000} | {r: int(services[r]["environment"]["BATON_METRICS_PORT"]) for r in WORKERS}
    assert (tmp_path / services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"][1:]).is_file()


def test_the_copy_for_an_engine_shares_nothing_with_a_real_cluster(tmp_path):
    project = Engine(tmp_path, {"router": 8000}).own_copy(compose_config(tmp_path))
    checked = json.loads(run("docker-compose", "--file=-", "config", "--format=json", input=json.dumps(project)))
    things = [*checked["volumes"].values(), *checked["networks"].values()]
    assert all(thing["name"].startswith("baton-test-") for thing in things)
    assert "published" not in checked["services"]["router"]["ports"][0]


def test_the_flex_override_leaves_only_flex_workers_and_passes_the_targets_on(tmp_path):
    files = [f"--file=compose{kind}.yaml" for kind in ("", ".gpu", ".flex")]
    services = compose_config(tmp_path, *files, BATON_TARGET_ITL="80")["services"]
    assert "prefill" not in services and (services["decode"]["command"], services["decode"]["scale"]) == (["flex"], 2)
    router = services["router"]["environment"]
    assert (router["BATON_WORKERS"], router["BATON_TARGET_ITL"]) == (f"decode:{parse(['flex']).listen.port}", "80")
