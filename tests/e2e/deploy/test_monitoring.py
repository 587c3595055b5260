"""The alerts and the dashboard, through promtool. test_running.py checks their metrics against live ones."""

import json

import pytest

from tests.e2e.deploy.queries import ALERTS, ALERTS_FILE, PANEL_QUERIES, selectors
from tests.e2e.deploy.tools import run

DECODE = 'role="decode", worker="d"'
# Each series, by the minute: "1x60" stays at 1, and "0+5x60" grows by 5.
WELL = {
    'workers{role="decode", state="ready"}': "2x60",
    'workers{role="prefill", state="ready"}': "1x60",
    'workers{role="decode", state="incompatible"}': "0x50 1x10",
    'requests_total{outcome="finished"}': "0+600x60",
    'requests_total{outcome="failed"}': "0+1x60",
    f'handoffs_total{{{DECODE}, outcome="done"}}': "0+600x60",
    f'handoffs_total{{{DECODE}, outcome="failed"}}': "0+1x60",
    f"checksum_failures_total{{{DECODE}}}": "3x60",
    f"failed_releases_total{{{DECODE}}}": "0x60",
    f'pages{{{DECODE}, state="quarantined"}}': "0x55 8x5",
    f"kv_cache_usage_perc{{{DECODE}}}": "0.6x60",
    'failovers_total{role="router"}': "0x50 9x10",
    'model_workers{model="large", role="decode", version="old"}': "1x30",
    'model_workers{model="large", role="decode", version="new"}': "_x28 1x32",
    'time_to_first_token_seconds_bucket{le="1"}': "0+600x60",
    'time_to_first_token_seconds_bucket{le="60"}': "0+600x60",
    'time_to_first_token_seconds_bucket{le="+Inf"}': "0+600x60",
}
CAUSES = {
    "BatonNoRouter": {series: "1x20" for series in WELL if series.startswith("workers")},
    "BatonNoDecodeWorker": {'workers{role="decode", state="ready"}': "2x50 0x10"},
    "BatonModelGone": {'model_workers{model="small", role="decode"}': "1x40"},
    "BatonPrefillWorkersGone": {'workers{role="prefill", state="ready"}': "1x50 0x10"},
    "BatonWorkersUnusable": {'workers{role="decode", state="incompatible"}': "1x60"},
    "BatonRequestsFailing": {'requests_total{outcome="failed"}': "0+60x60"},
    "BatonHandoffsFailing": {f'handoffs_total{{{DECODE}, outcome="failed"}}': "0+60x60"},
    "BatonChecksumFailures": {f"checksum_failures_total{{{DECODE}}}": "3x55 4x5"},
    "BatonReleasesFailing": {f"failed_releases_total{{{DECODE}}}": "0x55 1x5"},
    "BatonPagesQuarantined": {f'pages{{{DECODE}, state="quarantined"}}': "8x60"},
    "BatonPoolsFull": {f"kv_cache_usage_perc{{{DECODE}}}": "0.97x60"},
    "BatonStreamsFailingOver": {'failovers_total{role="router"}': "0+1x60"},
    "BatonSlowFirstToken": {'time_to_first_token_seconds_bucket{le="1"}': "0+300x60"},
}


def story(changes, *firing):
    series = [
        {"series": "baton_" + name.replace("{", '{job="baton", '), "values": values}
        for name, values in (WELL | changes).items()
    ]
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "1h", "exp_samples": expected}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_the_rules_pass_promtool():
    assert f"SUCCESS: {len(ALERTS)} rules found" in run("promtool", "check", "rules", ALERTS_FILE)


def test_each_alert_fires_alone_for_its_cause_and_none_for_a_well_cluster(tmp_path):
    assert CAUSES.keys() == {alert["alert"] for alert in ALERTS}
    never_had_prefill = {'workers{role="prefill", state="ready"}': "0x60"}
    stories = [story({}), story(never_had_prefill), *(story(changes, name) for name, changes in CAUSES.items())]
    (tmp_path / "stories").write_text(json.dumps({"rule_files": [str(ALERTS_FILE)], "tests": stories}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "stories")


def test_every_panel_is_valid_promql(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in PANEL_QUERIES]
    rules = [{"record": f"panel:query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"SUCCESS: {len(queries)} rules found" in run("promtool", "check", "rules", tmp_path / "rules")


@pytest.mark.parametrize(("queries", "job"), [(PANEL_QUERIES, "$job"), ([alert["expr"] for alert in ALERTS], "baton")])
def test_no_query_mixes_clusters(queries, job):
    assert {tuple(matched.get("job", ())) for query in queries for _, matched in selectors(query)} == {(job,)}
