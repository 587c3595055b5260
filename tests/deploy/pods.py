"""An installed release as a compose project: the part of a kubelet and of cluster DNS that Baton's pods rely on."""

import base64
import math
import re

TEST_POD = "test"


def as_project(release, claims):
    """`claims` gives a folder for each persistent volume claim. Each pod becomes a service of one container."""
    secrets, services = release.objects("secrets"), release.objects("services")
    pods = {
        f"{deployment['spec']['template']['spec']['containers'][0]['name']}-{number}": deployment["spec"]["template"]
        for deployment in release.objects("deployments").values()
        for number in range(deployment["spec"]["replicas"])
    }
    pods[TEST_POD] = release.test_pod()
    project = {name: _service(name, pod, secrets, services, claims) for name, pod in pods.items()}
    project[TEST_POD]["profiles"] = [TEST_POD]
    volumes = {mount["source"] for each in project.values() for mount in each["volumes"] if mount["type"] == "volume"}
    return {"services": project, "volumes": {name: {} for name in volumes}}


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


def port_of(pod, name):
    ports = pod["spec"]["containers"][0].get("ports", [])
    return next((port["containerPort"] for port in ports if port["name"] == name), None)


def environment_of(name, pod, secrets):
    (container,), environment = pod["spec"]["containers"], {}
    for variable in container.get("env", []):
        match variable:
            case {"value": value}:
                value = expanded(value, environment)
            case {"valueFrom": {"secretKeyRef": source}}:
                value = base64.b64decode(secrets[source["name"]]["data"][source["key"]]).decode()
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                value = name
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1"}}}:
                cpu = str(container["resources"]["requests"]["cpu"])
                value = str(math.ceil(float(cpu.replace("m", "e-3"))))
            case _:
                raise NotImplementedError(variable)
        environment[variable["name"]] = value
    return environment


def expanded(text, environment):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: environment.get(found[1], found[0]) if found[1] else "$", text)


def _service(name, pod, secrets, services, claims):
    spec, environment = pod["spec"], environment_of(name, pod, secrets)
    (container,) = spec["containers"]
    names = [known for known, service in services.items() if selects(service["spec"]["selector"], pod)]
    for port in (port for known in names for port in services[known]["spec"]["ports"]):
        assert port["port"] == port_of(pod, port["targetPort"]), "nothing here stands in for kube-proxy"
    if spec.get("enableServiceLinks", True):
        links = {f"{known.upper().replace('-', '_')}_PORT": "tcp://10.96.0.2:8000" for known in services}
        environment = links | environment

    def words(key):
        return [expanded(word, environment).replace("$", "$$") for word in container[key]]

    service = {
        "build": {"target": "cpu"},
        "entrypoint": words("command"),
        "command": words("args"),
        "environment": {key: value.replace("$", "$$") for key, value in environment.items()},
        "user": "{runAsUser}:{runAsGroup}".format(**spec["securityContext"]),
        "read_only": container["securityContext"]["readOnlyRootFilesystem"],
        "cap_drop": container["securityContext"]["capabilities"]["drop"],
        "networks": {"default": {"aliases": names}},
        "tmpfs": [],
        "volumes": [],
    }
    sources = {volume["name"]: volume for volume in spec.get("volumes", [])}
    for mount in container.get("volumeMounts", []):
        source, place = sources[mount["name"]], {"target": mount["mountPath"], "read_only": "readOnly" in mount}
        if "persistentVolumeClaim" in source:
            folder = claims[source["persistentVolumeClaim"]["claimName"]]
            service["volumes"].append({"type": "bind", "source": str(folder), **place})
        elif mount["mountPath"] in ("/tmp", "/dev/shm"):
            service["tmpfs"].append(mount["mountPath"])
        else:
            service["volumes"].append({"type": "volume", "source": f"{name}-{mount['name']}", **place})
    if probes := [container[key]["httpGet"] for key in container if key.endswith("Probe")]:
        urls = [f"http://127.0.0.1:{port_of(pod, probe['port'])}{probe['path']}" for probe in probes]
        command = ["CMD", "curl", "-fsS", "--fail-early", "--noproxy", "*", *urls]
        service["healthcheck"] = {"test": command, "interval": "1s", "start_period": "10m"}
    return service
