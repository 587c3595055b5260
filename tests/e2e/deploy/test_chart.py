"""The chart, against a real API server."""

import json
import os
import re
from functools import partial

import pytest
import yaml

from baton.cli.options import parse
from tests.e2e.deploy.kubernetes import Release
from tests.e2e.deploy.pods import environment_of, every_pod, expanded, port_of, reaching, selects
from tests.e2e.deploy.queries import ALERTS, DASHBOARD, selectors
from tests.e2e.deploy.tools import CHART, run
from tests.support import hub

pytestmark = pytest.mark.slow

ROLES = ["router", "prefill", "decode"]
GPU_EXAMPLE = f"--values={CHART}/examples/gpu-rdma.yaml"


def pods_of(release):
    deployments = release.objects("deployments")
    return {role: deployments[f"baton-{role}"]["spec"]["template"] for role in ROLES}


def rendered(*arguments, name="baton", **values):
    text = run("helm", "template", name, CHART, *arguments, "--values=-", input=json.dumps(values))
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def options_of(pod, secrets, monkeypatch):
    """As Baton itself reads the pod's arguments and environment."""
    environment = environment_of("pod", pod, secrets)
    with monkeypatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        return parse([expanded(word, environment) for word in pod["spec"]["containers"][0]["args"]])


@pytest.mark.parametrize(
    "example", [None, *sorted((CHART / "examples").iterdir())], ids=lambda path: path and path.name
)
def test_lint(example):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, *([f"--values={example}"] if example else []))


def test_install_upgrade_rollback_and_uninstall(kubernetes):
    release = Release(kubernetes, "cycle", "restricted")

    def state():
        replicas = release.objects("deployments")["baton-decode"]["spec"]["replicas"]
        return replicas, pods_of(release), release.objects("secrets")["baton"]["data"]

    assert "port-forward service/baton 8000:8000" in release.apply()
    installed = _, pods, made = state()
    assert made.keys() == {"api-keys", "cluster-secret"}
    assert [release.refusal_of(pod) for pod in (*pods.values(), release.test_pod())] == [None] * 4

    release.apply(model="org/other", decode={"replicas": 3})
    replicas, upgraded, kept = state()
    assert (replicas, kept, upgraded["router"]) == (3, made, pods["router"])
    for role in ("prefill", "decode"):
        assert environment_of(role, upgraded[role], release.objects("secrets"))["BATON_MODEL"] == "org/other"

    release.helm("rollback", "baton", "1")
    assert state() == installed

    release.apply(apiKeys={"values": ["one", "two"]})
    _, rekeyed, secrets = state()
    assert [role for role in ROLES if rekeyed[role] != pods[role]] == ["router"]
    assert secrets == made | {"api-keys": "b25lLHR3bw=="}

    release.helm("uninstall", "baton")
    assert not any(map(release.objects, ["deployments", "services", "secrets", "networkpolicies"]))


def test_a_second_model_is_added_without_touching_the_firsts_workers(kubernetes):
    release = Release(kubernetes, "models", "restricted")

    def workers():
        deployments = release.objects("deployments")
        del deployments["baton-router"]
        return {name: (each["metadata"]["uid"], each["spec"]) for name, each in deployments.items()}

    release.apply(model="org/a")
    first = workers()
    notes = release.apply(models=[{"name": "b", "model": "org/b"}, {"model": "org/a"}])
    both = workers()
    assert "deployment/baton-b-decode" in notes
    for added in ("baton-b-prefill", "baton-b-decode"):
        assert release.refusal_of(both.pop(added)[1]["template"]) is None
    assert both == first


@pytest.fixture(scope="module")
def everything(kubernetes):
    """The GPU example, which turns on every option."""
    release = Release(kubernetes, "gpu", "restricted")
    release.apply(
        GPU_EXAMPLE,
        ingress={"enabled": True},
        router={"autoscaling": {"enabled": True}},
        alerts={"disabled": ["BatonPoolsFull"]},
    )
    return release


def test_rdma_adds_only_its_card_and_ipc_lock(everything, monkeypatch):
    pods = pods_of(everything)
    secrets = everything.objects("secrets") | {"hub": {"data": {"hub-token": ""}}}
    assert everything.refusal_of(pods["router"]) is None
    assert [pods[role]["spec"]["containers"][0]["image"].split("-")[-1] for role in ROLES] == ["cpu", "cuda", "cuda"]
    for role in ("prefill", "decode"):
        (container,), options = pods[role]["spec"]["containers"], options_of(pods[role], secrets, monkeypatch)
        assert (options.transport.transport, options.transport.mooncake_protocol) == ("mooncake", "rdma")
        assert options.engine.device == "cuda"
        assert container["resources"]["limits"].keys() == {"memory", "nvidia.com/gpu", "rdma/hca_shared_devices_a"}
        assert "IPC_LOCK" in everything.refusal_of(pods[role])
        assert container["securityContext"]["capabilities"].pop("add") == ["IPC_LOCK"]
        assert everything.refusal_of(pods[role]) is None


def test_only_peers_reach_a_workers_link_and_mooncake(everything):
    pods = pods_of(everything) | {"test": everything.test_pod(), "stranger": {"metadata": {"labels": {}}}}
    callers = partial(reaching, everything.objects("networkpolicies"), pods)
    assert callers("router", 8000) == {"test"}
    assert callers("prefill", 8100) == callers("decode", 8200) == {"router", "prefill", "decode"}
    for port in (15000, 15999):
        assert callers("prefill", port) == callers("decode", port) == {"prefill", "decode"}
    assert callers("prefill", 8300) == callers("decode", 29501) == set()


def test_the_disk_cache_is_mounted_in_every_worker_with_a_folder_for_each_model(kubernetes, monkeypatch):
    release, models = Release(kubernetes, "disk", "restricted"), [{"model": "org/a"}, {"name": "b", "model": "org/b"}]
    release.apply(models=models, diskCache={"existingClaim": "kv", "tokens": 5_000_000_000})
    pods = {name: each["spec"]["template"] for name, each in release.objects("deployments").items()}
    assert "disk-cache" not in json.dumps(pods.pop("baton-router"))
    for name, pod in pods.items():
        worker = options_of(pod, release.objects("secrets"), monkeypatch).worker
        assert worker.disk_cache_dir == ("/disk-cache/b" if "-b-" in name else "/disk-cache")
        assert worker.disk_cache_tokens == 5_000_000_000 and release.refusal_of(pod) is None
        assert {"name": "disk-cache", "mountPath": "/disk-cache"} in pod["spec"]["containers"][0]["volumeMounts"]
        assert {"name": "disk-cache", "persistentVolumeClaim": {"claimName": "kv"}} in pod["spec"]["volumes"]
    assert "disk-cache" not in json.dumps(list(rendered().values())).lower().replace("_", "-")


def test_each_role_has_its_own_autoscaler_and_budget(everything):
    pods, scalers = pods_of(everything), everything.objects("horizontalpodautoscalers")
    for name, budget in everything.objects("poddisruptionbudgets").items():
        labels = budget["spec"]["selector"]["matchLabels"]
        assert [f"baton-{role}" for role in ROLES if selects(labels, pods[role])] == [name]
    targets = {each["spec"]["scaleTargetRef"]["name"]: each["spec"]["metrics"][0] for each in scalers.values()}
    assert targets.pop("baton-router")["resource"]["name"] == "cpu"
    assert {
        name: (m["pods"]["metric"]["name"], m["pods"]["target"]["averageValue"]) for name, m in targets.items()
    } == {
        "baton-prefill": ("baton_queued_tokens", "16384"),
        "baton-decode": ("baton_kv_cache_usage_perc", "700m"),
    }
    # Or each upgrade would undo the autoscaler's work.
    assert "\n  replicas:" not in everything.helm("get", "manifest", "baton")


def test_the_ingress_publishes_only_the_api(everything):
    (rule,) = everything.objects("ingresses")["baton"]["spec"]["rules"]
    assert [path["path"] for path in rule["http"]["paths"]] == ["/v1", "/tokenize", "/detokenize"]
    # As prefixes, these take in /v1/messages and /v1/messages/count_tokens.
    assert {path["pathType"] for path in rule["http"]["paths"]} == {"Prefix"}
    assert {path["backend"]["service"]["name"] for path in rule["http"]["paths"]} == {"baton"}


def test_the_http_route_publishes_only_the_api_and_cuts_no_stream(everything):
    route = everything.objects("httproutes")["baton"]["spec"]
    (rule,) = route["rules"]
    assert [match["path"]["value"] for match in rule["matches"]] == ["/v1", "/tokenize", "/detokenize"]
    assert (rule["backendRefs"], rule["timeouts"]) == ([{"name": "baton", "port": 8000}], {"request": "0s"})
    assert route["parentRefs"] == [{"name": "public", "namespace": "gateway"}]
    reused = rendered(httpRoute={"enabled": True, "parentRefs": [{"name": "a"}], "paths": None, "timeout": None})
    assert reused["HTTPRoute", "baton"]["spec"]["rules"] == [rule]
    assert "needs httpRoute.parentRefs" in run("helm", "template", CHART, "--set=httpRoute.enabled=true", fails=True)


def test_turning_autoscaling_on_keeps_the_live_count(kubernetes):
    release = Release(kubernetes, "scaling", "restricted")
    release.apply(decode={"replicas": 3})
    for live, least in ((3, 1), (2, 1), (1, 2)):
        release.scale("baton-decode", live)
        release.apply(decode={"autoscaling": {"enabled": True, "minReplicas": least}})
        assert release.objects("deployments")["baton-decode"]["spec"]["replicas"] == live


def test_the_router_is_given_as_long_to_start_as_the_slowest_worker():
    objects = rendered(decode={"startupSeconds": 3000})
    assert [objects["Deployment", f"baton-{role}"]["spec"]["progressDeadlineSeconds"] for role in ROLES] == [
        3600,
        2400,
        3600,
    ]


@pytest.mark.parametrize("kind", ["mig-3g.40gb", "gpu.shared"])
def test_slices_of_a_card_are_refused_as_ranks(kind):
    values = {"decode": {"tensorParallelSize": 2, "resources": {"limits": {f"nvidia.com/{kind}": 2}}}}
    assert "needs whole GPUs" in run("helm", "template", CHART, "--values=-", input=json.dumps(values), fails=True)


@pytest.mark.parametrize("flag", ["-tp", "--tp-size=2", "--tensor_parallel_size=2"])
def test_a_flag_that_the_chart_owns_is_refused_in_any_spelling(flag):
    assert "see tensorParallelSize" in run("helm", "template", CHART, f"--set=decode.args[0]={flag}", fails=True)


def test_the_docs_give_an_inference_gateway_gauges_that_a_router_has(roles):
    docs = (CHART.parents[2] / "docs/deploy.md").read_text().partition("### An inference gateway")[2]
    (engine,) = yaml.safe_load(docs.split("```")[1].removeprefix("yaml"))[0]["parameters"]["engineConfigs"]
    metrics = roles.router(roles.worker("decode-0")).api.http.get("/metrics").text
    assert [metrics.count(f"\n{gauge}{{") for key, gauge in engine.items() if key.endswith("Spec")] == [1, 1, 1]


def test_a_download_into_a_volume_that_fs_group_did_not_reach_names_the_cure(tiny, tmp_path):
    tmp_path.chmod(0o555)
    unprivileged = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    with hub.serving({path.name: path.read_bytes() for path in tiny.iterdir()}, tmp_path) as server:
        assert re.search(r"may not write to .*fsGroup does not reach .*chown", server.find(under=unprivileged))


def test_gpus_with_the_cpu_sized_requests_get_a_warning_and_the_docs_example_none(kubernetes):
    release = Release(kubernetes, "requests", "restricted")
    assert "asks for only 1 CPU" in release.apply(decode={"resources": {"limits": {"nvidia.com/gpu": 1}}})
    docs = (CHART.parents[2] / "docs/deploy.md").read_text().partition("### Workers of several GPUs or nodes")[2]
    assert "asks for only" not in release.apply(**yaml.safe_load(docs.split("```")[1].removeprefix("yaml")))


def test_alerts_watch_what_the_pod_monitor_scrapes(everything, tmp_path):
    monitor, rules = (everything.objects(kind)["baton"]["spec"] for kind in ("podmonitors", "prometheusrules"))
    for role, pod in pods_of(everything).items():
        assert selects(monitor["selector"]["matchLabels"], pod)
        ports = {port_of(pod, endpoint["port"]) for endpoint in monitor["podMetricsEndpoints"]}
        assert ports - {None} == {8000 if role == "router" else 9100}
    jobs = {endpoint["relabelings"][0]["replacement"] for endpoint in monitor["podMetricsEndpoints"]}
    watched = {matched["job"][0] for rule in rules["groups"][0]["rules"] for _, matched in selectors(rule["expr"])}
    assert jobs == watched == {"gpu/baton"}
    (tmp_path / "rules").write_text(json.dumps(rules))
    assert f"{len(ALERTS) - 1} rules found" in run("promtool", "check", "rules", tmp_path / "rules")
    assert json.loads(everything.objects("configmaps")["baton-grafana"]["data"]["baton.json"]) == DASHBOARD


@pytest.fixture(scope="module")
def spanning(kubernetes):
    """The example whose prefill workers are four ranks in a pod, and whose decode workers are eight in two."""
    release = Release(kubernetes, "spanning", "restricted")
    notes = release.apply(
        f"--values={CHART}/examples/gpu-multinode.yaml",
        rdma={"ipcLock": False},
        podMonitor={"enabled": True},
        router={"replicas": 1},
        prefill={"replicas": 1},
        decode={"autoscaling": {"enabled": True}},
    )
    assert "leaderworkerset/baton-decode-group" in notes
    return release


def test_a_worker_that_spans_nodes_is_a_group_that_restarts_whole(spanning):
    assert spanning.objects("deployments").keys() == {"baton-router", "baton-prefill"}
    ((name, workload),) = spanning.objects("leaderworkersets").items()
    assert name not in spanning.objects("services")  # the controller makes one of that name
    spec, group = workload["spec"], workload["spec"]["leaderWorkerTemplate"]
    assert (spec["startupPolicy"], group["restartPolicy"]) == ("LeaderCreated", "RecreateGroupOnPodRestart")
    assert spec["rolloutStrategy"]["rollingUpdateConfiguration"] == {"maxSurge": 0, "maxUnavailable": 1}
    target = spanning.objects("horizontalpodautoscalers")["baton-decode"]["spec"]["scaleTargetRef"]
    assert target == {"apiVersion": workload["apiVersion"], "kind": workload["kind"], "name": name}
    for only_the_leaders in ("ports", "startupProbe", "readinessProbe", "livenessProbe"):
        del group["leaderTemplate"]["spec"]["containers"][0][only_the_leaders]
    assert group["leaderTemplate"] == group["workerTemplate"]


def test_each_node_is_admitted_and_told_its_place(spanning, monkeypatch):
    pods, secrets = every_pod(spanning), spanning.objects("secrets") | {"hub": {"data": {"hub-token": ""}}}
    leader, places = "baton-decode-group-0.baton-decode-group.spanning", {}
    for name in pods.keys() - {"router-0"}:
        spec, options = pods[name]["spec"], options_of(pods[name], secrets, monkeypatch)
        assert spanning.refusal_of(pods[name]) is None
        assert spec["terminationGracePeriodSeconds"] > options.worker.drain_timeout + 5
        assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}} in spec["volumes"]
        ranks = options.ranks
        places[name] = [ranks.tensor_parallel_size, ranks.nnodes, ranks.node_rank, ranks.master_addr]
    assert places == {"prefill-0": [4, 1, 0, None], "decode-0": [8, 2, 0, leader], "decode-0-1": [8, 2, 1, leader]}


def test_only_a_leader_is_discovered_scraped_and_counted(spanning):
    pods, monitor = every_pod(spanning), spanning.objects("podmonitors")["baton"]["spec"]
    service, budget = (spanning.objects(kind)["baton-decode"]["spec"] for kind in ("services", "poddisruptionbudgets"))
    for labels in (service["selector"], budget["selector"]["matchLabels"]):
        assert [name for name in pods if selects(labels, pods[name])] == ["decode-0"]
    scraped = {name for name in pods for each in monitor["podMetricsEndpoints"] if port_of(pods[name], each["port"])}
    assert scraped == {"router-0", "prefill-0", "decode-0"}


def test_only_workers_reach_a_workers_ranks_and_only_a_groups_own_role_any_port(spanning):
    callers = partial(reaching, spanning.objects("networkpolicies"), every_pod(spanning))
    decode = {"decode-0", "decode-0-1"}
    workers = {"prefill-0", *decode}
    assert [callers("prefill-0", port) for port in (8299, 8300, 8303, 8304)] == [set(), workers, workers, set()]
    assert callers("decode-0-1", 8300) == workers
    for pod in decode:
        assert callers(pod, 29501) == callers(pod, 50000) == decode


def test_settings_reach_baton_as_they_were_given(monkeypatch):
    text = 'a "name": $(BATON_HOST) $$ {{ .Release.Name }} #'
    objects = rendered(
        model=text,
        servedModelName=text,
        maxModelLen=10_000_000,
        shmSize="1.5Gi",
        blockSize=32,
        workerArgs=["--max-num-seqs=7"],
        clusterSecret={"value": "$(sixteen):characters"},
        router={"drainSeconds": 600},
        securityContext=None,
        prefill={"drainSeconds": 0, "resources": None, "env": [{"name": "BATON_THREADS", "value": "5"}]},
        decode={
            "drainSeconds": 90,
            "args": ["--max-num-seqs=9"],
            "tensorParallelSize": 3,
            "resources": {"requests": {"cpu": "2500m"}, "limits": {"nvidia.com/gpu": "3", "nvidia.com/hostdev": 1}},
        },
    )
    pods = {role: objects["Deployment", f"baton-{role}"]["spec"]["template"] for role in ROLES}
    router, prefill, decode = (options_of(pods[r], {"baton": objects["Secret", "baton"]}, monkeypatch) for r in ROLES)
    assert (router.router.served_model_name, router.router.router_drain_timeout) == ((text,), 600)
    for each in (prefill, decode):
        assert (each.worker.model, each.engine.max_model_len, each.engine.block_size) == (text, 10_000_000, 32)
        assert each.links.cluster_secret == router.links.cluster_secret == "$(sixteen):characters"
    own = [(each.engine.max_num_seqs, each.worker.threads, each.worker.drain_timeout) for each in (prefill, decode)]
    assert own == [(7, 5, 0), (9, 3, 90)]
    assert [pods[role]["spec"]["terminationGracePeriodSeconds"] for role in ROLES] == [615, 10, 100]
    shm = [volume for role in ROLES for volume in pods[role]["spec"]["volumes"] if volume["name"] == "shm"]
    assert [volume["emptyDir"]["sizeLimit"] for volume in shm] == ["1.5Gi", "4.5Gi"]


def test_existing_secrets_leave_the_chart_with_none_and_reach_only_their_roles():
    names = ("apiKeys", "clusterSecret", "hubToken")
    objects = rendered(**{name: {"existingSecret": name.lower(), "existingSecretKey": "k"} for name in names})
    assert "Secret" not in {kind for kind, _ in objects}
    for role, own in [("router", "apikeys"), ("prefill", "hubtoken"), ("decode", "hubtoken")]:
        variables = objects["Deployment", f"baton-{role}"]["spec"]["template"]["spec"]["containers"][0]["env"]
        sources = [variable.get("valueFrom", {}).get("secretKeyRef") for variable in variables]
        assert {(source["name"], source["key"]) for source in sources if source} == {(own, "k"), ("clustersecret", "k")}


def test_an_awkward_release_name_gives_valid_names(kubernetes):
    release = Release(kubernetes, "names", "restricted")
    name, spanning = "8b.llama-" + "x" * 44, "--set=prefill.nodes=2,prefill.tensorParallelSize=2"
    release.helm("install", name, CHART, "--disable-openapi-validation", spanning)
    assert len(release.objects("services")) == 3
    (group,) = release.objects("leaderworkersets")
    assert len(f"{group}-9999-0123456789") <= 63  # a StatefulSet labels its pods so
    (other,) = [known for kind, known in rendered(spanning, name=f"{name[:20]}{'x' * 20}") if kind == "LeaderWorkerSet"]
    assert other != group


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("decode.replica=2", "replica"),
        ("prefill.replicas=-1", "replicas"),
        ("service.port=99999", "port"),
        ("transport=shm", "transport"),
        ("transport=cuda-ipc", "transport"),
        ("decode.autoscaling.target=700", "target"),
        ("clusterSecret.value=short", "clusterSecret"),
        ("rdma.enabled=true,transport=zmq", "cannot go with"),
        ("modelVolume.existingClaim=a,modelVolume.claim.create=true", "choose one"),
        ("modelVolume.readOnly=true", "already holds the model"),
        ("hubToken.value=a,hubToken.existingSecret=b", "both a value and"),
        ("apiKeys.enabled=false,apiKeys.values={a}", "would be open"),
        ("alerts.enabled=true", "needs podMonitor"),
        ("alerts.enabled=true,podMonitor.enabled=true,alerts.disabled={Typo}", "not an alert"),
        ("decode.args={--block-size=32}", "see blockSize"),
        ("decode.autoscaling.enabled=true,decode.autoscaling.minReplicas=9", "above maxReplicas"),
        ("decode.nodes=0", "nodes"),
        ("decode.tensorParallelSize=3,decode.nodes=2", "decode.nodes (2) must divide decode.tensorParallelSize (3)"),
        (r"decode.tensorParallelSize=8,decode.nodes=2,decode.resources.limits.nvidia\.com/gpu=8", "but it needs 4"),
        (r"prefill.tensorParallelSize=2,prefill.resources.limits.nvidia\.com/gpu=1", "but it needs 2"),
        ("diskCache.tokens=1000", "needs a volume"),
        ("diskCache.existingClaim=kv,diskCache.source.hostPath.path=/kv", "choose one of diskCache"),
        ("workerArgs={--tensor-parallel-size=2}", "see tensorParallelSize"),
    ],
)
def test_a_mistake_in_the_values_is_refused(settings, complaint):
    assert complaint in run("helm", "template", "baton", CHART, "--set", settings, fails=True)


def test_flex_workers_are_found_reached_and_scaled_by_the_share_that_misses_the_targets(kubernetes, monkeypatch):
    assert not any("flex" in name for _, name in rendered())
    assert rendered(flex=None).keys() == rendered().keys(), "as after `helm upgrade --reuse-values`"
    release = Release(kubernetes, "flex", "restricted")
    assert "rollout status deployment/baton-flex" in release.apply(f"--values={CHART}/examples/flex.yaml")
    deployments, secrets = release.objects("deployments"), release.objects("secrets")
    router, flex = (deployments[f"baton-{role}"]["spec"]["template"] for role in ("router", "flex"))
    assert options_of(flex, secrets, monkeypatch).name == "flex" and release.refusal_of(flex) is None
    settings = options_of(router, secrets, monkeypatch).router
    assert (settings.target_ttft, settings.target_itl) == (2000, 200) and "baton-flex:8200" in settings.workers
    (scaler,) = release.objects("horizontalpodautoscalers").values()
    metric = scaler["spec"]["metrics"][0]["pods"]
    assert (metric["metric"]["name"], metric["target"]["averageValue"]) == ("baton_targets_missed_ratio", "50m")
    assert scaler["spec"]["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 600
    for role in ("prefill", "decode", "flex"):
        peers = release.objects("networkpolicies")[f"baton-{role}"]["spec"]["ingress"][0]["from"]
        assert any(selects(peer["podSelector"]["matchLabels"], flex) for peer in peers)
    assert "--no-prefill-workers" in release.test_pod()["spec"]["containers"][0]["args"]
