"""`--checkpoint-dir` on a real S3 server, on loopback."""

import shutil
import threading

import pytest
import s3fs
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from runs import command, kill
from safetensors.torch import load, load_file
from werkzeug.serving import make_server

from viceroy.storage import checkpoint_store

URL = "s3://bucket/my run"


class Server:
    """`meddle` sees each request first, and may answer it with a status."""

    def __init__(self):
        self.meddle = lambda request: None
        self._app = DomainDispatcherApplication(create_backend_app)

    def __call__(self, request, respond):
        if status := self.meddle(request):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        return self._app(request, respond)


@pytest.fixture
def s3(monkeypatch):
    server = make_server("127.0.0.1", 0, app := Server(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The server needs a core too.
    s3fs.S3FileSystem.clear_instance_cache()
    app.files = s3fs.S3FileSystem(use_listings_cache=False)
    app.files.mkdir("bucket")
    yield app
    app.meddle = lambda request: None
    app.files.rm("bucket", recursive=True)
    server.shutdown()


@pytest.mark.heavy
def test_a_kill_in_mid_upload_and_a_resume_on_an_empty_disk(train, s3, tmp_path):
    # Its 52 MB of state are uploaded in parts.
    toml = "model = 'small'\nexact = true\nseq_len = 8\nglobal_batch = 2\n"
    uploading, killed, writes = threading.Event(), threading.Event(), []

    def meddle(request):
        if request["REQUEST_METHOD"] == "PUT":
            writes.append(request["PATH_INFO"])
        if "partNumber=1" in request["QUERY_STRING"] and not uploading.is_set():
            uploading.draft = request["PATH_INFO"].split("/")[-2]
            uploading.set()
            assert killed.wait(60)

    s3.meddle = meddle
    flags = ["--checkpoint-dir", URL, "--keep-checkpoints", 1]
    run = train(*flags, "--replicas", 2, "--min-replicas", 2, "--steps", 10**6, toml=toml)
    assert uploading.wait(60), run.output
    run.wait_for("commit")
    kill(run.pid("trainer", replica=int(uploading.draft.split("-")[1])))
    other = run.wait_for("failure")
    killed.set()
    assert not checkpoint_store.published(URL)
    run.wait_for("rejoined", lambda event: event["replica"] == other["replica"])
    run.process.terminate()
    run.finish(130)
    last = run.all("commit")[-1]["step"]
    assert [path.name for path in checkpoint_store.published(URL)] == [f"step-{last:09d}"]
    assert [path for path in writes if f"/step-{last:09d}/" in path][-1].endswith("manifest.json")
    assert not s3.files.find(f"{URL}/drafts")
    assert not s3.files.list_multipart_uploads("bucket")
    assert not (run.out / "checkpoints").exists()

    shutil.rmtree(run.out)
    assert "already holds checkpoints" in command("train", "--checkpoint-dir", URL, "--out", run.out).stderr
    errors = ["500 Internal Server Error"] * 3
    s3.meddle = lambda request: errors.pop() if errors else None
    resumed = train("--resume", "--checkpoint-dir", URL, "--steps", last + 2, "--replicas", 1)
    resumed.finish()
    assert [commit["step"] for commit in resumed.all("commit")] == [last + 1, last + 2]
    assert resumed.config.model == "small"
    stored = load(s3.files.cat_file(f"{URL}/model/model.safetensors"))
    torch.testing.assert_close(stored, resumed.weights(), atol=0, rtol=0)
    assert command("export", URL, tmp_path / "exported").returncode == 0
    torch.testing.assert_close(load_file(tmp_path / "exported"), stored, atol=0, rtol=0)


@pytest.mark.slow
def test_what_cannot_be_used_is_refused_at_the_start(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments, cause in [
        (["train", "--out", URL], "Give that as --checkpoint-dir"),
        (["prepare", "--out", URL], "is a URL"),
        (["train", "--checkpoint-dir", "nothing://here"], "Protocol not known"),
        (["train", "--checkpoint-dir", "s3://missing/run", "--replicas", 1], "Cannot use s3://missing/run"),
        (["train", "--checkpoint-every", "soon"], "a time such as 30s"),
    ]:
        refused = command(*arguments)
        assert (refused.returncode, cause in refused.stderr) == (2, True), refused.stderr
    assert not list(tmp_path.glob("s3*"))
