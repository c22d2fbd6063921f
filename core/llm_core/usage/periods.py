"""The UTC hours, days and months for which usage is stored.

A period is identified by its ISO 8601 name: `2027-01-08T07`, `2027-01-08` or `2027-01`.
"""

from datetime import UTC, datetime, timedelta

_DAY_NAME_LENGTH, _MONTH_NAME_LENGTH = len("2027-01-08"), len("2027-01")
# Each is measured from the end of the enclosing day or month. At most 48 + 66 + 13 periods remain.
_HOURLY_RETENTION = timedelta(days=1)
_DAILY_RETENTION = timedelta(days=35)
_MONTHLY_RETENTION = timedelta(days=366)


def format_hour(timestamp: float) -> str:
    """Return the name of the hour that contains the Unix time `timestamp`."""
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H")


def parse_period(period: str) -> tuple[datetime, datetime]:
    """Return the inclusive start and the exclusive end of `period`."""
    if len(period) == _MONTH_NAME_LENGTH:
        start = datetime.fromisoformat(f"{period}-01").replace(tzinfo=UTC)
        return start, (start + timedelta(days=31)).replace(day=1)
    start = datetime.fromisoformat(period).replace(tzinfo=UTC)
    return start, start + timedelta(hours=24 if len(period) == _DAY_NAME_LENGTH else 1)


def downsample_period(period: str, now: datetime) -> str | None:
    """Return the period that holds the usage of `period` at `now`, or None if it has expired."""
    day, month = period[:_DAY_NAME_LENGTH], period[:_MONTH_NAME_LENGTH]
    _, month_end = parse_period(month)
    if now - month_end >= _MONTHLY_RETENTION:
        return None
    if now - month_end >= _DAILY_RETENTION:
        return month
    _, day_end = parse_period(day)
    return day if now - day_end >= _HOURLY_RETENTION else period
