"""The chart's list of models, and its file of keys."""

import pytest

from tests.e2e.deploy.pods import reaching, selects
from tests.e2e.deploy.test_chart import options_of, rendered
from tests.e2e.deploy.tools import CHART, run

EXAMPLE = f"--values={CHART}/examples/models.yaml"
SECRETS = {"clusterSecret": {"value": "sixteen-characters"}, "apiKeys": {"values": ["key"]}}


def pods_in(objects):
    deployments = {name: each for (kind, name), each in objects.items() if kind == "Deployment"}
    return {name.removeprefix("baton-"): each["spec"]["template"] for name, each in deployments.items()}


def options_in(objects, monkeypatch):
    secrets = {"baton": objects["Secret", "baton"]}
    return {name: options_of(pod, secrets, monkeypatch) for name, pod in pods_in(objects).items()}


def test_moving_a_model_into_the_list_changes_nothing_that_runs():
    shared = SECRETS | {"decode": {"replicas": 3}}
    before = rendered(model="org/a", revision="v1", **shared)
    after = rendered(models=[{"model": "org/a", "revision": "v1"}], **shared)
    del before["Pod", "baton-test"], after["Pod", "baton-test"]
    assert before == after


def test_an_entry_overrides_the_top_level_values_for_its_own_workers_only(monkeypatch):
    own = {"replicas": 0, "tensorParallelSize": 2, "args": [], "disruptionBudget": {"enabled": False}}
    models = [{"name": "a", "model": "org/a", "revision": "v1", "decode": own}, {"name": "b", "model": "org/b"}]
    objects = rendered(models=models, blockSize=32, decode={"replicas": 3, "args": ["--max-num-seqs=9"]})
    options = options_in(objects, monkeypatch)

    def settings(name):
        worker, engine, ranks = options[name].worker, options[name].engine, options[name].ranks
        replicas = objects["Deployment", f"baton-{name}"]["spec"]["replicas"]
        budget = ("PodDisruptionBudget", f"baton-{name}") in objects
        return worker.model, worker.revision, engine.max_num_seqs, ranks.tp_size("decode"), replicas, budget

    assert settings("a-decode") == ("org/a", "v1", None, 2, 0, False)
    assert settings("b-decode") == ("org/b", None, 9, 1, 3, True)
    assert options["a-prefill"].engine.block_size == options["b-decode"].engine.block_size == 32
    addresses = [f"baton-{name}-{role}" for name in "ab" for role in ("prefill:8100", "decode:8200")]
    assert list(options["router"].router.workers) == addresses


def test_each_object_selects_one_workload_and_only_peers_reach_it():
    objects = rendered(EXAMPLE)
    pods = pods_in(objects)
    for (kind, name), each in objects.items():
        if kind in ("Deployment", "PodDisruptionBudget", "Service") and name != "baton":
            selector = each["spec"]["selector"]
            labels = selector.get("matchLabels", selector)
            assert [f"baton-{pod}" for pod in pods if selects(labels, pods[pod])] == [name]
    scaler = objects["HorizontalPodAutoscaler", "baton-large-decode"]["spec"]
    assert (scaler["scaleTargetRef"]["name"], scaler["minReplicas"]) == ("baton-large-decode", 2)
    policies = {name: each for (kind, name), each in objects.items() if kind == "NetworkPolicy"}
    workers = {"prefill", "decode", "large-prefill", "large-decode"}
    assert reaching(policies, pods, "large-prefill", 8100) == {"router", *workers}
    assert reaching(policies, pods, "large-decode", 8200) == {"router", *workers}
    assert reaching(policies, pods, "large-decode", 15000) == workers
    checked = objects["Pod", "baton-test"]["spec"]["containers"][0]["args"][1:]
    assert checked == ["--model-without-prefill=small", "--model=large"]


def test_each_model_that_spans_nodes_has_a_group_of_its_own():
    models = [{"name": "x" * 40 + name, "model": f"org/{name}"} for name in "ab"]
    objects = rendered(models=models, decode={"nodes": 2, "tensorParallelSize": 2})
    groups = [name for kind, name in objects if kind == "LeaderWorkerSet"]
    assert [len(f"{name}-9999-0123456789") <= 63 for name in groups] == [True, True]


def test_workers_get_their_names_and_the_router_its_default(monkeypatch):
    options = options_in(rendered(EXAMPLE), monkeypatch)
    router = options["router"].router
    assert (router.default_model, router.served_model_name) == ("small", ())
    for name, served in [("decode", ("small",)), ("large-prefill", ("large", "chat"))]:
        values = {flag.name: value for flag, value in options[name].flag_values().items()}
        assert values["served-model-name"] == served


def test_the_file_of_keys_is_a_whole_folder_on_routers_only():
    pods = pods_in(rendered(apiKeys={"fileSecret": "teams", "fileSecretKey": "all.toml"}))
    volume = {"name": "api-keys", "secret": {"secretName": "teams"}}
    assert [name for name, pod in pods.items() if volume in pod["spec"]["volumes"]] == ["router"]
    (router,) = pods["router"]["spec"]["containers"]
    assert {"name": "api-keys", "mountPath": "/api-keys", "readOnly": True} in router["volumeMounts"]
    assert {"name": "BATON_API_KEY_FILE", "value": "/api-keys/all.toml"} in router["env"]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("models[0].name=a", "model"),
        ("models[0].model=a,models[0].decode.replica=2", "replica"),
        ("models[0].model=a,models[1].model=b", "a name of its own"),
        (f"models[0].model=a,models[0].name={'x' * 50}", "too long"),
        ("models[0].model=a,revision=v1", "move them into its entry"),
        ("models[0].model=a,defaultModel=b", "defaultModel must be one of a"),
        ("models[0].model=a,models[0].name=a,models[0].decode.nodes=2", "a-decode.nodes (2) must divide"),
        ("models[0].model=a,router.args={--served-model-name=b}", "see servedModelName"),
        ("apiKeys.enabled=false,apiKeys.fileSecret=teams", "needs apiKeys.enabled"),
    ],
)
def test_a_mistake_in_the_list_is_refused(settings, complaint):
    assert complaint in run("helm", "template", "baton", CHART, "--set", settings, fails=True)
