"""Run a rendered pod's container as a local process, isolated by bubblewrap."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import trimtab
from support.deployment import TRIMTAB_COMMAND, assert_no_warnings, wait_until
from support.helm import get_pod_templates

_SOURCE_DIRECTORY = Path(trimtab.__file__).parents[1]
# These replace the image.
_IMAGE_PATHS = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache", sys.base_prefix, sys.prefix, _SOURCE_DIRECTORY)


class LocalPod:
    """It has the manifest's arguments, environment, user and mounts, and shares this machine's network.

    As in a container, the command is process 1. All paths but the writable mounts and /dev are read-only.
    `secrets` is {name: {key: value}}.
    """

    def __init__(self, manifests, component, secrets, parent_directory):
        self._spec = get_pod_templates(manifests)[component]["spec"]
        (self._container,) = self._spec["containers"]
        self._manifests, self._secrets = manifests, secrets
        self.directory = Path(mkdtemp(prefix=component, dir=parent_directory))
        self._log_path = self.directory / "log"

    @contextmanager
    def start_container(self):
        security, info_path = self._spec["securityContext"], self.directory / "info.json"
        command = ["bwrap", "--unshare-user", "--uid", security["runAsUser"], "--gid", security["runAsGroup"]]
        command += ["--unshare-pid", "--as-pid-1", "--die-with-parent", "--dev", "/dev", "--proc", "/proc"]
        command += self._create_mounts()
        command += [argument for path in _IMAGE_PATHS for argument in ("--ro-bind-try", path, path)]
        with self._log_path.open("wb") as log, info_path.open("wb") as info:
            command += ["--remount-ro", "/", "--chdir", "/", "--info-fd", info.fileno()]
            self._process = subprocess.Popen(
                list(map(str, [*command, *TRIMTAB_COMMAND, *self._container["args"]])),
                env=self._build_environment(),
                stdout=log,
                stderr=log,
                pass_fds=[info.fileno()],
            )
        try:
            yield self
        finally:
            self._process.kill()
            self._process.wait()
            print(self.read_log())
        assert_no_warnings(self.read_log())

    def _create_mounts(self):
        volumes, arguments = {volume["name"]: volume for volume in self._spec["volumes"]}, []
        config_maps = {
            manifest["metadata"]["name"]: manifest["data"]
            for (kind, _), manifest in self._manifests.items()
            if kind == "ConfigMap"
        }
        for mount in self._container["volumeMounts"]:
            (directory := self.directory / mount["name"]).mkdir()
            if config_map := volumes[mount["name"]].get("configMap"):
                (directory / "..data").mkdir()  # The kubelet's layout, in which each file is a symbolic link.
                for name, text in config_maps[config_map["name"]].items():
                    (directory / "..data" / name).write_bytes(text.encode())
                    (directory / name).symlink_to(f"..data/{name}")
            arguments += ["--ro-bind" if mount.get("readOnly") else "--bind", directory, mount["mountPath"]]
        return arguments

    def _build_environment(self):
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(_SOURCE_DIRECTORY), "PYTHONUNBUFFERED": "1"}
        for variable in self._container["env"]:
            key = variable.get("valueFrom", {}).get("secretKeyRef")
            environment[variable["name"]] = self._secrets[key["name"]][key["key"]] if key else variable["value"]
        return environment

    def read_log(self):
        return self._log_path.read_text()

    def wait_for_exit(self):
        return self._process.wait(150)

    def terminate_container(self):
        """Return the exit code, which must come within the pod's grace period."""
        os.kill(json.loads((self.directory / "info.json").read_text())["child-pid"], signal.SIGTERM)
        return self._process.wait(self._spec["terminationGracePeriodSeconds"])

    def send_request(self, port_name, path, body=None, token=None):
        """Return the status and the text of the response."""
        (port,) = [port["containerPort"] for port in self._container["ports"] if port["name"] == port_name]
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        request = Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode(), headers)
        try:
            response = build_opener(ProxyHandler({})).open(request, timeout=60)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def wait_for_probes(self):
        def passes_probe(probe):
            assert self._process.poll() is None, self.read_log()
            with suppress(URLError):
                return self.send_request(probe["port"], probe["path"])[0] == 200

        for name in ("startupProbe", "readinessProbe", "livenessProbe"):
            wait_until(lambda name=name: passes_probe(self._container[name]["httpGet"]), 180)
