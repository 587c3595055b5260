"""What compose and the chart render, running: on a Docker engine if there is one, else in network namespaces."""

import itertools
import json
import re
import secrets
import shutil
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.deploy.kubernetes import Release
from tests.e2e.deploy.pods import TEST_POD, as_project, environment_of, every_pod, reaching
from tests.e2e.deploy.queries import ALERTS, DASHBOARD, PANEL_QUERIES, grouping, selectors
from tests.e2e.deploy.tools import CHART, compose_config, run
from tests.e2e.deploy.with_engine import Engine, engine_is_here
from tests.e2e.deploy.without_engine import Namespaces
from tests.support import lan
from tests.support.api import Api, wait_for
from tests.support.needs import lacking
from tests.support.roles import Roles, free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]  # an engine may have an image to build

MODEL = "/models/tiny"
CONNECTED, LISTENING = "01", "0A"


class Compose:
    service = "{}".format

    def __init__(self, folder, models):
        self.key = secrets.token_hex(8)
        settings = {"BATON_MODEL": MODEL, "BATON_MODELS_DIR": models, "BATON_THREADS": 1}
        self._project = compose_config(folder, settings=settings, BATON_API_KEY=self.key)

    def project(self, decode):
        services = self._project["services"]
        return self._project | {"services": services | {"decode": services["decode"] | {"scale": decode}}}


class Chart:
    service = "{}-0".format

    def __init__(self, kubernetes, models):
        self.release = Release(kubernetes, "running", "restricted")
        self._models = models

    def project(self, decode):
        volume = {"existingClaim": "models", "readOnly": True}
        prefill = {"tensorParallelSize": 2, "nodes": 2}
        self.release.apply(model=MODEL, modelVolume=volume, prefill=prefill, decode={"replicas": decode})
        return as_project(self.release, {"models": self._models})

    @property
    def key(self):
        return environment_of(TEST_POD, self.release.test_pod(), self.release.objects("secrets"))["BATON_API_KEY"]


class Deployed:
    def __init__(self, source, runtime):
        self.source, self.runtime = source, runtime
        self.scale(1)
        self._key = source.key

    def scale(self, decode):
        self.project, self._decode = self.source.project(decode), decode
        self.runtime.up(self.project)

    @contextmanager
    def api(self):
        """Once every worker is ready and paired."""
        with self.runtime.url(self.source.service("router"), 8000) as url:
            api = Api(url, self._key)
            wait_for(lambda: len(api.view()["workers"]) == 1 + self._decode, "the router to find the workers")
            api.wait_ready(*(worker["id"] for worker in api.view()["workers"]))
            yield api

    def metrics(self, role):
        port = 8000 if role == "router" else 9100
        return self.runtime.fetch(self.source.service(role), f"http://127.0.0.1:{port}/metrics")


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny, folder / "tiny")
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)  # the containers' user is not this one
    return folder


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    kernels = tmp_path_factory.mktemp("kernels")

    @contextmanager
    def running(source):
        folder = tmp_path_factory.mktemp("running")
        with ExitStack() as stack:
            if engine_is_here():
                runtime = stack.enter_context(Engine(folder, {source.service("router"): 8000}))
            elif lan.POSSIBLE:
                runtime = Namespaces(stack.enter_context(lan.Lan(folder)), folder, kernels)
            else:
                lacking(f"there is no Docker engine, and {lan.WHY_NOT}")
            stack.callback(lambda: print(runtime.logs()))
            yield Deployed(source, runtime)
            assert "Traceback" not in runtime.logs()

    return running


@pytest.fixture(scope="module")
def compose(deploy, models, tmp_path_factory):
    with deploy(Compose(tmp_path_factory.mktemp("compose"), models)) as deployed:
        yield deployed


@pytest.fixture(scope="module")
def chart(deploy, models, kubernetes):
    with deploy(Chart(kubernetes, models)) as deployed:
        yield deployed


def chat_through_a_handoff(api):
    """Return the decode worker that answered."""
    before = api.total("kv_bytes_received")
    messages = [{"role": "user", "content": secrets.token_hex(200)}]  # a token a character, and in no cache
    reply = api.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 4, "ignore_eos": True})
    assert reply.status_code == 200, reply.text
    assert reply.json()["usage"]["completion_tokens"] == 4
    assert api.worker(reply.headers["x-baton-prefill"])["role"] == "prefill"
    wait_for(lambda: api.total("kv_bytes_received") > before, "the KV to be counted")
    return reply.headers["x-baton-decode"]


@pytest.mark.parametrize("source", ["compose", "chart"])
def test_it_answers_through_a_handoff_and_picks_up_an_added_decode_worker(request, source):
    deployed = request.getfixturevalue(source)
    with deployed.api() as api:
        first = chat_through_a_handoff(api)
        assert Api(api.url).post("no key").status_code == 401
    deployed.scale(2)
    with deployed.api() as api:
        wait_for(lambda: chat_through_a_handoff(api) != first, "the new worker to answer")
        api.assert_clean()
        assert api.view()["unreachable"] == []


def test_helm_test_shows_that_kv_moved(chart):
    assert re.search(r"OK: [1-9]\d* bytes of KV reached decode-\d from prefill-0, by zmq", chart.runtime.run(TEST_POD))


def sockets_of(deployed, pod):
    """Each one's address and port, its peer's address, and whether it listens."""
    for line in deployed.runtime.fetch(pod, "file:///proc/net/tcp").splitlines()[1:]:
        _, address, port, peer, _, state, *_ = line.replace(":", " ").split()
        if state in (CONNECTED, LISTENING):
            yield address, int(port, 16), peer, state == LISTENING


def test_the_network_policies_allow_each_connection_that_the_workers_accept(chart):
    with chart.api() as api:
        chat_through_a_handoff(api)
        assert len(api.worker("prefill-0")["rank_pids"]) == 2
    pods, policies = every_pod(chart.source.release), chart.source.release.objects("networkpolicies")
    sockets = {pod: list(sockets_of(chart, pod)) for pod in pods}
    pod_at = {address: pod for pod in pods for address, _, _, listens in sockets[pod] if not listens}
    calls = set()
    for pod in pods.keys() - {"router-0"}:
        listening = {port for _, port, _, listens in sockets[pod] if listens}
        calls |= {
            (pod_at[peer], pod, port)
            for address, port, peer, listens in sockets[pod]
            if not listens and port in listening and peer != address
        }
    assert calls >= {("decode-0", "prefill-0-1", 8300), ("prefill-0-1", "prefill-0", 29501)}
    assert [
        (caller, pod, port) for caller, pod, port in calls if caller not in reaching(policies, pods, pod, port)
    ] == []


def test_an_engine_would_take_the_charts_pods(chart, tmp_path):
    project = Engine(tmp_path, {"router-0": 8000}).own_copy(chart.project)
    names = run("docker-compose", "--file=-", "--profile=*", "config", "--services", input=json.dumps(project))
    assert set(names.split()) >= {"router-0", "prefill-0", "prefill-0-1", "decode-0", TEST_POD}


@pytest.mark.parametrize("role", ["router", "prefill", "decode"])
def test_live_metrics_pass_promtool(compose, role):
    with compose.api() as api:
        chat_through_a_handoff(api)
    metrics = compose.metrics(role)
    assert "\nbaton_kv_cache_usage_perc{" in metrics
    run("promtool", "check", "metrics", input=metrics)


def test_every_metric_and_label_that_is_named_exists(compose, tiny, tmp_path):
    with compose.api() as api:
        chat_through_a_handoff(api)
    with Roles(tiny, tmp_path) as roles:
        port = free_port()
        router = roles.router(roles.worker("flex-0", metrics_port=port))
        texts = [
            httpx.get(f"{url}/metrics", trust_env=False).text for url in (router.api.url, f"http://127.0.0.1:{port}")
        ]
    texts += map(compose.metrics, ["router", "prefill", "decode"])
    samples = [sample for text in texts for family in text_string_to_metric_families(text) for sample in family.samples]
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    scaled_on = re.findall(r"baton_\w+", (CHART / "templates/autoscalers.yaml").read_text())
    assert scaled_on
    for query in [*PANEL_QUERIES, *(alert["expr"] for alert in ALERTS), *variables, *scaled_on]:
        for name, matched in selectors(query):
            matched.pop("job", None)  # Prometheus adds it
            for values in itertools.product(*matched.values()):
                wanted = dict(zip(matched, values, strict=True)).items()
                found = [sample for sample in samples if sample.name == name and wanted <= sample.labels.items()]
                assert found, f"no {name} has {dict(wanted)}"
                assert grouping(query) - {"job"} <= found[0].labels.keys(), query
