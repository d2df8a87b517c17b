"""Cases from the folder named by NERV_JAX_CONFORMANCE, which holds files of the original tools."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(os.environ["NERV_JAX_CONFORMANCE"]) if os.environ.get("NERV_JAX_CONFORMANCE") else None


def folder(name):
    if ROOT is None or not (ROOT / name).is_dir():
        pytest.skip(f"NERV_JAX_CONFORMANCE has no {name}")
    return (ROOT / name).resolve()


def cases(name, section=None, where=lambda case: True):
    """Pytest parameters for the manifest of folder `name`; none when the folder is absent."""
    if ROOT is None or not (ROOT / name / "manifest.json").exists():
        return []
    manifest = json.loads((ROOT / name / "manifest.json").read_text())
    return [
        pytest.param(case, id=case["name"], marks=pytest.mark.conformance)
        for case in (manifest[section] if section else manifest)
        if where(case)
    ]
