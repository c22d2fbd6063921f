"""One log format for every server and engine process."""

import logging


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("llm_runtime", "llm_gateway", "llm_playground", "llm_core"):
        logging.getLogger(package).setLevel(logging.INFO)
