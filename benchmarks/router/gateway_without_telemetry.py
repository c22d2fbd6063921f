"""`llmservice` without request ids and the request log: the baseline for their cost."""

import contextlib
from unittest import mock

from llm_cli.main import main
from llm_core.telemetry.record import RequestRecord, current_record

if __name__ == "__main__":
    current_record.set(RequestRecord(0))  # shared, so that no request allocates one
    with mock.patch(
        "llm_gateway.server.runner.add_telemetry", lambda app, _: contextlib.nullcontext(app)
    ):
        main()
