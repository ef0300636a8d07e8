import http.server
import json
import threading

import pytest

pytestmark = pytest.mark.slow

PIPELINE = """
from viceroy import inspection

class Leaf(Actor):
    def __init__(self):
        self.both = asyncio.Barrier(2)

    @concurrent_endpoint
    async def meet(self):
        await self.both.wait()

    @endpoint(instrument=False)
    async def quiet(self):
        pass

class Relay(Actor):
    @endpoint
    def forward(self, leaf):
        for call in [leaf.meet.call_one(), leaf.meet.call_one()]:
            call.get()
        raise KeyError

hosts = attach_to_workers(ca="trust_all_connections", workers=sys.argv[1:]) if sys.argv[1:] else this_host()
"""


def test_a_trace_links_calls_across_hosts_and_holds_only_its_block(program, workers, tmp_path):
    text = """
relay = hosts.slice(hosts=0).spawn_procs(name="near").spawn("relay", Relay)
relay.initialized.get()
with inspection.trace("trace.json"):
    far = hosts.slice(hosts=1).spawn_procs(name="far")
    leaf = far.spawn("leaf.", Leaf)  # As training ends its names.
    relay.forward.call_one(leaf).exception()
    leaf.quiet.call_one().get()
relay.forward.call_one(leaf).exception()
"""
    main = program(PIPELINE + text, *workers)
    assert main.wait(120) == 0, main.stderr.read()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    procs = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = {(e["tid"], e["ts"]): e for e in events if e["ph"] == "X"}
    calls = [e for e in slices.values() if e["cat"] == "call"]
    assert [(procs[e["pid"]], e["name"], e["args"]) for e in calls] == [
        ("near[0]", "relay.forward()", {"caller": "client[0]", "error": "KeyError"}),
        *[("far[0]", "leaf.meet()", {"caller": "near[0]"})] * 2,
    ]
    assert calls[1]["tid"] != calls[2]["tid"]  # They overlap.
    ends = [slices[e["tid"], e["ts"]]["name"] for e in events if e["ph"] in "sf"]
    assert ends == ["send relay.forward()", "relay.forward()", *["send leaf.meet()", "leaf.meet()"] * 2]


def test_a_running_program_is_traced_from_outside(program, viceroy, tmp_path):
    text = """
leaf = hosts.spawn_procs().spawn("leaf", Leaf)
print("ready")
while True:
    for call in [leaf.meet.call_one(), leaf.meet.call_one()]:
        call.get()
    threading.Event().wait(0.01)
"""
    assert program(PIPELINE + text).stdout.readline() == "ready\n"
    for seconds in (0.2, 2, 20):  # A loaded machine may make no call in the first.
        assert "Wrote" in viceroy("trace", "seen", "--seconds", seconds)
        if '"leaf.meet()"' in (tmp_path / "trace.json").read_text():
            return
    pytest.fail("the trace has no call")


def test_a_trace_ends_with_the_command_that_asked_for_it(program, start, tmp_path):
    text = """
from viceroy.inspection import _recorder
switch = _recorder._switch
_recorder._switch = lambda to: [switch(to), print("on" if to else "off")][0]
hosts.spawn_procs().spawn("leaf", Leaf).initialized.get()
print("ready")
input()
"""
    main = program(PIPELINE + text)
    assert main.stdout.readline() == "ready\n"
    tracer = start("-m", "viceroy", "trace", "seen", "--seconds", 600)
    assert main.stdout.readline() == "on\n"
    tracer.terminate()
    assert main.stdout.readline() == "off\n"


def test_spans_and_metrics_of_every_proc_reach_the_collector_that_is_named(program, tmp_path):
    traces = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    metrics = pytest.importorskip("opentelemetry.proto.collector.metrics.v1.metrics_service_pb2")
    posts = {
        "/v1/traces": traces.ExportTraceServiceRequest(),
        "/v1/metrics": metrics.ExportMetricsServiceRequest(),
    }

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts[self.path].MergeFromString(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    text = """
        import logging, viceroy
        from viceroy import inspection
        from viceroy._src.actor.telemetry import TracingForwarder

        class Counter(Actor):
            @endpoint
            @traced(name="outer")
            async def count(self):
                logging.getLogger().addHandler(TracingForwarder())
                with span("inner"):
                    logging.warning("noted")
                    get_meter().create_counter("things").add(1 + current_rank().rank)

        viceroy.configure(process_exit_timeout="60s")
        procs = this_host().spawn_procs({"gpus": 2})
        with inspection.trace("trace.json"):
            procs.spawn("counter", Counter).count.call().get()
        procs.stop().get()
    """
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        where = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        main = program(text, **where)
        assert main.wait(120) == 0, main.stderr.read()
        server.shutdown()
    spans = [s for each in posts["/v1/traces"].resource_spans for s in each.scope_spans[0].spans]
    outer = {s.span_id: s for s in spans if s.name == "outer"}
    inner = [s for s in spans if s.name == "inner"]
    assert sorted(outer[s.parent_span_id].attributes[1].value.int_value for s in inner) == [0, 1]
    assert all(s.events[0].name.endswith("noted") for s in inner)
    things = [each.scope_metrics[0].metrics[0] for each in posts["/v1/metrics"].resource_metrics]
    assert {thing.sum.data_points[0].as_int for thing in things} == {1, 2}
    assert (tmp_path / "trace.json").read_text().count('"inner"') == 2
