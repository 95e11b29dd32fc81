"""Argo CD's health checks, in Lua 5.1 and with only the libraries that Argo CD opens."""

from pathlib import Path

import pytest
import yaml
from lupa.lua51 import LuaRuntime

CHECKS = yaml.safe_load((Path(__file__).parents[2] / "integrations/argocd-health.yaml").read_text())["data"]
KINDS = [key.split("_")[1] for key in CHECKS]


def health(kind, status, spec=None):
    lua = LuaRuntime()
    lua.execute("string, math, io, os = nil")
    resource = {"metadata": {"generation": 2}, "spec": spec or {}} | ({"status": status} if status else {})
    lua.globals().obj = lua.table_from(resource, recursive=True)
    result = lua.execute(CHECKS[f"resource.customizations.health.gleaner.dev_{kind}"])
    assert result.message
    return result.status


def status_with(conditions, generation=2):
    """Reads conditions that are written as `Ready=True/Serving`."""
    parts = [condition.replace("=", "/").split("/") for condition in conditions.split()]
    listed = [{"type": kind, "status": holds, "reason": reason, "message": "why"} for kind, holds, reason in parts]
    return {"observedGeneration": generation, "conditions": listed}


@pytest.mark.parametrize(
    ("kind", "conditions", "expected"),
    [
        ("OnlineInference", "Ready=True/Serving Available=True/Serving", "Healthy"),
        ("OnlineInference", "Ready=True/ScaledToZero Available=False/ScaledToZero", "Healthy"),
        ("OnlineInference", "Ready=Unknown/RollingOut Reconciling=True/RollingOut", "Progressing"),
        ("OnlineInference", "Ready=False/NoSurplus Reconciling=True/RollingOut", "Progressing"),
        ("OnlineInference", "Ready=False/RolloutFailed Stalled=True/ReplicaFailed Available=True/Serving", "Degraded"),
        ("OnlineInference", "Ready=False/NoSurplus", "Degraded"),
        ("OnlineInference", "Ready=False/NotEnforcing Reconciling=True/RollingOut", "Suspended"),
        ("OfflineInference", "Complete=False/Running", "Progressing"),
        ("OfflineInference", "Complete=True/Succeeded", "Healthy"),
        ("OfflineInference", "Complete=False/Failed Failed=True/WorkerFailed", "Degraded"),
        ("OfflineInference", "Complete=False/CannotCreate", "Degraded"),
        ("ScheduledInference", "Ready=True/Scheduled LastJobSucceeded=True/Completed", "Healthy"),
        ("ScheduledInference", "Ready=True/Scheduled LastJobSucceeded=False/Failed", "Degraded"),
        ("ScheduledInference", "Ready=False/InvalidSchedule", "Degraded"),
        ("ScheduledInference", "Ready=True/Suspended", "Suspended"),
        ("TrainingJob", "Lending=False/WarmingUp Complete=False/Running", "Healthy"),
        ("TrainingJob", "Lending=False/InvalidSelector", "Degraded"),
        ("TrainingJob", "Lending=False/NoPods Complete=False/Failed Failed=True/WorkerFailed", "Degraded"),
    ],
)
def test_conditions_give_the_health(kind, conditions, expected):
    assert health(kind, status_with(conditions)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_an_unseen_spec_is_progressing_and_an_unreadable_one_is_degraded(kind):
    stale = status_with("Ready=True/Serving Lending=True/Surplus Complete=False/Running", generation=1)
    assert [health(kind, status) for status in [None, {"observedGeneration": -1}, stale]] == ["Progressing"] * 3
    assert health(kind, status_with("Readable=False/Undecodable", generation=1)) == "Degraded"


def test_a_suspended_job_is_suspended():
    assert health("OfflineInference", status_with("Complete=False/Suspended"), {"suspend": True}) == "Suspended"
