"""Traces and metrics, as OpenTelemetry's and Prometheus's own code reads them."""

import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import sandboxctl
from conftest import ctl
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families


def within(trace_id, flags):
    context = trace.SpanContext(trace_id, 0xB0B, is_remote=False, trace_flags=trace.TraceFlags(flags))
    return trace.use_span(trace.NonRecordingSpan(context))


def test_spans_follow_the_callers_context_and_hold_no_text_of_a_call(serve, monkeypatch):
    batches = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            batches.append((self.path, self.headers["x-key"], self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    collector = HTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b")
    serve("--otlp", f"http://127.0.0.1:{collector.server_port}")
    with sandboxctl.connect().create() as box:
        with within(0xA11CE, trace.TraceFlags.SAMPLED):
            result = box.call("read", path="private-name")
        with within(0xDEAD, trace.TraceFlags.DEFAULT):
            box.call("ls")
    ctl("stop")
    collector.shutdown()

    assert all(batch[:2] == ("/v1/traces", "a b") and b"private-name" not in batch[2] for batch in batches)
    resources = [ExportTraceServiceRequest.FromString(body).resource_spans[0] for *_, body in batches]
    create, read, remove = (span for resource in resources for span in resource.scope_spans[0].spans)
    assert resources[0].resource.attributes[0].value.string_value == "sandboxctl"
    assert (create.name, create.parent_span_id, len(create.trace_id), remove.name) == ("create", b"", 16, "rm")
    assert (read.trace_id, read.parent_span_id) == ((0xA11CE).to_bytes(16), (0xB0B).to_bytes(8))
    assert read.status.code == read.status.STATUS_CODE_ERROR and read.kind == read.SPAN_KIND_SERVER
    assert create.end_time_unix_nano <= read.start_time_unix_nano < read.end_time_unix_nano
    assert {pair.key: pair.value.string_value for pair in read.attributes}["sandboxctl.call_id"] == result.call_id


def test_the_metrics_parse(serve):
    url = serve()
    with sandboxctl.connect().create() as box:
        box.call("ls"), box.call("ls")
    request = urllib.request.Request(f"{url}/metrics", headers={"authorization": f"Bearer {ctl('token', 'create')}"})
    families = {
        one.name: one for one in text_string_to_metric_families(urllib.request.urlopen(request).read().decode())
    }
    times = families["sandboxctl_call_duration_seconds"]
    buckets = [sample.value for sample in times.samples if sample.labels["tool"] == "ls" and "le" in sample.labels]
    assert (times.type, families["sandboxctl_calls"].type) == ("histogram", "counter")
    assert buckets == sorted(buckets) and buckets[-2:] == [2, 2]
