"""A real kube-apiserver and etcd on loopback. There is no controller or node, so nothing that is created runs."""

import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import yaml

from tests.e2e.deploy.tools import CHART, run, tool
from tests.support.api import PATIENCE, wait_for
from tests.support.roles import free_port

_GROUPS = {
    "deployments": "apps/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "httproutes": "gateway.networking.k8s.io/v1",
    "ingresses": "networking.k8s.io/v1",
    "leaderworkersets": "leaderworkerset.x-k8s.io/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "poddisruptionbudgets": "policy/v1",
    "podmonitors": "monitoring.coreos.com/v1",
    "prometheusrules": "monitoring.coreos.com/v1",
}


def _having(**fields):
    return {"type": "object", "properties": fields}


def _one_of(*choices):
    return {"type": "string", "enum": choices}


_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_NUMBER, _NUMBER_OR_PERCENT = {"type": "integer"}, {"x-kubernetes-int-or-string": True}
# Only what the chart sets. The server keeps no other field, so a misspelt one is missed by the test that reads it.
_LEADER_WORKER_SET = _having(
    spec=_having(
        replicas=_NUMBER | {"default": 1},
        startupPolicy=_one_of("LeaderCreated", "LeaderReady"),
        rolloutStrategy=_having(
            type=_one_of("RollingUpdate"),
            rollingUpdateConfiguration=_having(maxSurge=_NUMBER_OR_PERCENT, maxUnavailable=_NUMBER_OR_PERCENT),
        ),
        leaderWorkerTemplate=_having(
            size=_NUMBER,
            restartPolicy=_one_of("RecreateGroupOnPodRestart", "None"),
            leaderTemplate=_ANYTHING,
            workerTemplate=_ANYTHING,
        ),
    )
)
_STAND_INS = {"PodMonitor": _ANYTHING, "PrometheusRule": _ANYTHING, "LeaderWorkerSet": _LEADER_WORKER_SET}
_STAND_INS["HTTPRoute"] = _ANYTHING


class Release:
    """A release named baton, in a namespace of its own that enforces a pod security profile."""

    def __init__(self, server, namespace, profile):
        self.namespace = namespace
        self._server = server
        labels = {"pod-security.kubernetes.io/enforce": profile}
        server.create("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})

    def helm(self, *arguments, **options):
        return run("helm", "--kubeconfig", self._server.kubeconfig, "-n", self.namespace, *arguments, **options)

    def apply(self, *arguments, **values):
        """Install or upgrade, and return the notes."""
        command = ["upgrade", "--install", "baton", CHART, "--disable-openapi-validation", *arguments, "--values=-"]
        return self.helm(*command, input=json.dumps(values))

    def objects(self, plural):
        items = self._server.http.get(self._path(plural)).raise_for_status().json()["items"]
        return {item["metadata"]["name"]: item for item in items}

    def scale(self, deployment, replicas):
        """Do as an autoscaler does, which then owns the count."""
        path, headers = (
            f"{self._path('deployments')}/{deployment}/scale",
            {"content-type": "application/merge-patch+json"},
        )
        body = {"spec": {"replicas": replicas}}
        self._server.http.patch(path, json=body, headers=headers, params={"fieldManager": "hpa"}).raise_for_status()

    def test_pod(self):
        (pod,) = filter(None, yaml.safe_load_all(self.helm("get", "hooks", "baton")))
        return pod

    def refusal_of(self, pod):
        """Why the server would not admit a pod, if it would not. It does not judge a Deployment's template so."""
        body = {"metadata": {"generateName": "trial-"}, "spec": pod["spec"]}
        reply = self._server.http.post(self._path("pods"), json=body, params={"dryRun": "All"})
        return None if reply.is_success else reply.json()["message"]

    def _path(self, plural):
        return f"{f'/apis/{_GROUPS[plural]}' if plural in _GROUPS else '/api/v1'}/namespaces/{self.namespace}/{plural}"


class ApiServer:
    def __init__(self, folder, url, token):
        self.kubeconfig = folder / "kubeconfig"
        trust = ssl.create_default_context(cafile=folder / "certificate")
        headers = {"authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=url, headers=headers, verify=trust, trust_env=False, timeout=PATIENCE)
        config = {
            "clusters": [{"name": "it", "cluster": {"server": url, "certificate-authority": "certificate"}}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def create(self, path, body):
        reply = self.http.post(path, json=body)
        assert reply.is_success, reply.text

    def define(self, kind, schema):
        """A stand-in for another project's kind."""
        plural = f"{kind.lower()}s"
        group, version = _GROUPS[plural].split("/")
        versions = [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}]
        spec = {"group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": kind}, "versions": versions}
        unapproved = {"api-approved.kubernetes.io": "unapproved"}  # A group under k8s.io must say so.
        definition = {"metadata": {"name": f"{plural}.{group}", "annotations": unapproved}, "spec": spec}
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        wait_for(lambda: self.http.get(f"/apis/{group}/{version}/{plural}").is_success, f"{kind} to be served")


@contextmanager
def api_server(folder):
    token, port = secrets.token_hex(16), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    certificate = "-x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test"
    run("openssl", "req", *certificate.split(), "-addext", "subjectAltName=IP:127.0.0.1", cwd=folder)
    flags = {
        "etcd": f"""--data-dir=store --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}""",
        "kube-apiserver": f"""--etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
            --tls-cert-file=certificate --tls-private-key-file=key --token-auth-file=tokens --anonymous-auth=false
            --service-account-issuer=test --service-account-key-file=key --service-account-signing-key-file=key
            --enable-priority-and-fairness=false --watch-cache=false""",
    }
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for name in flags:
            processes.append(subprocess.Popen([*tool(name), *flags[name].split()], cwd=folder, stdout=log, stderr=log))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        server = ApiServer(folder, f"https://127.0.0.1:{port}", token)

        def is_ready():
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()[-4000:]
            return server.is_ready()

        wait_for(is_ready, "kube-apiserver")
        for kind, schema in _STAND_INS.items():
            server.define(kind, schema)
        yield server
