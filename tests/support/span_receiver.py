"""An OTLP/HTTP receiver that decodes spans with OpenTelemetry's own protobuf types."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def parse_attributes(attributes):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in attributes}


class _ExportHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.payload += self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()


class SpanReceiver(HTTPServer):
    payload = b""  # concatenated protobuf messages parse as one

    @property
    def environ(self):
        endpoint = f"http://127.0.0.1:{self.server_port}"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "100"}

    def find_spans(self, service_name):
        return [
            span
            for batch in ExportTraceServiceRequest.FromString(self.payload).resource_spans
            if parse_attributes(batch.resource.attributes)["service.name"] == service_name
            for span in batch.scope_spans[0].spans
        ]


@contextlib.contextmanager
def run_span_receiver():
    with SpanReceiver(("127.0.0.1", 0), _ExportHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
