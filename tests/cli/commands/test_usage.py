"""`usage` on stored resources. tests/operator/integration/test_usage.py has a real API server."""

import csv
import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from typer.testing import CliRunner

from llm_cli.cluster.usage import build_usage_report
from llm_cli.main import app
from llm_core.errors import SettingError
from llm_core.usage.counts import Series, UsageCounts
from llm_core.usage.ledger import UsageFormatError, UsageLedger
from llm_core.usage.periods import format_hour
from tests.support.paths import REPOSITORY_ROOT

VERSION_1 = json.loads((REPOSITORY_ROOT / "tests/core/usage/formats/1.json").read_text())
FIRST_WEEK = "--since=2027-01-01", "--until=2027-01-09"


@pytest.fixture
def run_usage(monkeypatch):
    def run(*arguments, data=VERSION_1, namespaces=("team",)):
        async def fetch_report(_options, _name, since, until):
            resources = [
                {"metadata": {"namespace": namespace, "name": "chat"}, "data": data}
                for namespace in namespaces
            ]
            return build_usage_report(resources, since, until)

        monkeypatch.setattr("llm_cli.cluster.usage.fetch_usage_report", fetch_report)
        return CliRunner().invoke(app, ["usage", *arguments], catch_exceptions=False)

    return run


def build_recent_data(tables_by_age_in_days):
    now = datetime.now(UTC)
    batch = {
        format_hour((now - timedelta(days=age)).timestamp()): table
        for age, table in tables_by_age_in_days.items()
    }
    return msgspec.to_builtins(UsageLedger().add_batch(batch, "writer", now))


def test_table_is_sorted_by_tokens_and_ends_with_the_total(run_usage):
    result = run_usage(*FIRST_WEEK)
    assert result.stderr == "Usage from 2027-01-01T00:00:00Z to 2027-01-09T00:00:00Z:\n"
    assert result.stdout.splitlines() == [
        "SERVICE   KEY     MODEL   REQUESTS   PROMPT TOKENS   COMPLETION TOKENS   TOTAL TOKENS",
        "chat      batch   sql     30         3,000           600                 3,600",
        "chat      web     qwen    22         214             56                  270",
        "chat      web     sql     1          7               3                   10",
        "TOTAL                     53         3,221           659                 3,880",
    ]


def test_json_states_the_range_that_the_stored_periods_cover(run_usage):
    arguments = "--since=2026-10-20", "--until=2027-01-02T20:00+08:00", "--by=model", "-ojson"
    report = json.loads(run_usage(*arguments).stdout)
    assert (report["since"], report["until"]) == ("2026-10-01T00:00:00Z", "2027-01-03T00:00:00Z")
    assert report["usage"][0] == {
        "model": "qwen",
        "requests": 1020,
        "prompt_tokens": 90_200,
        "completion_tokens": 20_050,
        "total_tokens": 110_250,
    }


def test_range_excludes_adjacent_periods(run_usage):
    result = run_usage("--since=2027-01-03", "--until=2027-01-08T07:00")
    assert (result.stdout, result.stderr.split()[:2]) == ("", ["No", "usage"])


@pytest.mark.parametrize(
    ("arguments", "expected"), [((), 2), (("--since=24h",), 1), (("--since=2w",), 3)]
)
def test_duration_counts_back_from_now(run_usage, arguments, expected):
    table = {Series("web", "qwen"): UsageCounts(1)}
    result = run_usage(
        *arguments, "-ojson", data=build_recent_data(dict.fromkeys((0, 6, 9), table))
    )
    assert json.loads(result.stdout)["usage"][0]["requests"] == expected


def test_services_of_one_name_in_two_namespaces_stay_separate(run_usage):
    result = run_usage(*FIRST_WEEK, "-A", "--by=service", "-ocsv", namespaces="ab")
    assert result.stdout.splitlines() == [
        "namespace,service,requests,prompt_tokens,completion_tokens,total_tokens",
        "a,chat,53,3221,659,3880",
        "b,chat,53,3221,659,3880",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((f"{sign}1", f"'{sign}1") for sign in "=+-@"),
        ("\t=1", "'=1"),
        ('a;"=1', "a;'\"=1"),
        ('团队-a,"b"', '团队-a,"b"'),
    ],
)
def test_csv_cells_are_never_formulas(run_usage, name, expected):
    data = build_recent_data({0: {Series(name, name): UsageCounts(1)}})
    (row,) = csv.DictReader(run_usage("-ocsv", data=data).stdout.splitlines())
    assert (row["key"], row["model"]) == (expected, expected)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--since=7", "--since takes a duration"),
        ("--since=99999999999d", "--since takes a duration"),
        ("--until=01/02/2027", "--until takes a duration"),
        ("--until=8d", "--since=7d must be earlier than 8d"),
        ("--by=user", "--by takes any of namespace, service, key, model, not 'user'"),
    ],
)
def test_invalid_option_is_named(run_usage, argument, message):
    with pytest.raises(SettingError, match=message):
        run_usage(argument)


def test_later_format_version_names_the_resource_and_the_fix(run_usage):
    with pytest.raises(UsageFormatError, match=r"team/chat .* is 2, .* upgrade llmservice"):
        run_usage(data={"formatVersion": 2})
