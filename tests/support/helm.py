"""Render the Helm chart. No command contacts a cluster."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from support.prometheus import REPOSITORY_ROOT

CHART_DIRECTORY = REPOSITORY_ROOT / "deploy" / "helm" / "trimtab"
requires_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs Helm")


class HelmError(Exception):
    pass


def run_helm(*arguments, values=None):
    """Return the standard output. `values` is the standard input, as JSON."""
    result = subprocess.run(
        ["helm", *map(str, arguments)],
        input=json.dumps(values or {}),
        env=os.environ | {"KUBECONFIG": os.devnull},
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise HelmError(result.stdout + result.stderr)
    return result.stdout


def render_chart(*arguments, chart=CHART_DIRECTORY, release="trimtab", **values):
    """Return {(kind, component): manifest}, including the hooks. `values` override the files in `arguments`."""
    output = run_helm("template", release, chart, "--namespace", "ml", *arguments, "--values", "-", values=values)
    return {
        (manifest["kind"], manifest["metadata"]["labels"]["app.kubernetes.io/component"]): manifest
        for manifest in yaml.load_all(output, yaml.CSafeLoader)
    }


def get_pod_templates(manifests):
    """Return {component: pod template}."""
    return {
        component: manifest["spec"]["template"]
        for (kind, component), manifest in manifests.items()
        if kind in ("Deployment", "Job")
    }
