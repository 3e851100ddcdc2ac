"""Print each admitted release of Triton: first the one that a fresh install gets, then the others."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def requirement_on(name: str, lines: list[str]) -> Requirement:
    return next(each for each in map(Requirement, lines) if each.name == name)


ours = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
admitted = requirement_on("triton", ours).specifier

# A fresh install gets the Triton that its torch pins.
dry_run = ["install", "--quiet", "--dry-run", "--ignore-installed", "--no-deps", "--report", "-"]
report = subprocess.check_output([sys.executable, "-m", "pip", *dry_run, str(requirement_on("torch", ours))])
pinned = requirement_on("triton", json.loads(report)["install"][0]["metadata"]["requires_dist"]).specifier

pinned_minor = int(next(iter(pinned)).version.split(".")[1])
minors = [minor for minor in range(100) if f"3.{minor}.0" in admitted]
if pinned_minor not in minors:
    sys.exit(f"torch's bounds admit a release that pins triton{pinned}, and labkit's own are triton{admitted}")
for minor in sorted(minors, key=lambda minor: minor != pinned_minor):
    print(f"3.{minor}")
