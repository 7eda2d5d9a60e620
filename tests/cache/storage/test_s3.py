"""S3 storage, against moto's server on loopback behind middleware that injects faults."""

import logging
import multiprocessing
import threading
import traceback
import uuid

import boto3
import numpy as np
import pytest
import torch
from moto.server import create_backend_app
from torch.utils.data import DataLoader, default_collate
from werkzeug import Request, Response
from werkzeug.serving import make_server

from attncache import (
    AttncacheError,
    CacheDataset,
    cache_info,
    convert_cache,
    extract_cache,
    open_cache,
    repair_cache,
    train_student,
    verify_cache,
)
from attncache.cache.storage import s3
from attncache.cache.storage.factory import open_store
from attncache.cache.storage.stream import RowRequest, stream_rows
from tests.ranks import run_train_ranks
from tests.support import FORMATS, read_all_files

KEY, SECRET = "AKIATESTKEY000000000", "a-secret-that-must-not-leak"
TIMEOUT_SECONDS = 1.0


def make_error_fault(status, code):
    text = f"<Error><Code>{code}</Code><Message>{KEY} {SECRET}</Message></Error>"
    return lambda get_response: Response(text, status)


def truncate_stream(get_response):
    response = get_response()
    body = response.get_data()
    headers = {"Content-Length": len(body), "Connection": "close"}
    return Response(iter([body[: len(body) // 2]]), response.status, headers)


def shorten_body(get_response):
    response = get_response()
    return Response(response.get_data()[:-7], response.status)


def stall_response(get_response):
    threading.Event().wait(1.5 * TIMEOUT_SECONDS)
    return Response(status=500)


def drop_response(get_response):
    get_response()
    return Response(status=500)


FAULTS = {
    "throttled": make_error_fault(503, "SlowDown"),
    "server error": make_error_fault(500, "InternalError"),
    "truncated": truncate_stream,
    "short body": shorten_body,
    "stalled": stall_response,
}


class FaultInjectingServer:
    def __init__(self):
        self.app, self.lock = create_backend_app("s3"), threading.Lock()
        self.inject_fault(None, "", "", 0)

    def inject_fault(self, fault, method, suffix, count):
        """Apply `fault` to the next `count` requests with `method` whose path ends in `suffix`."""
        self.fault, self.match, self.remaining_count, self.fault_count = (
            fault,
            (method, suffix),
            count,
            0,
        )

    def __call__(self, environ, start_response):
        request = Request(environ)

        def get_response():
            with self.lock:
                return Response.from_app(self.app, environ, buffered=True)

        with self.lock:
            method, suffix = self.match
            is_faulty = (
                self.remaining_count and request.method == method and request.path.endswith(suffix)
            )
            if is_faulty:
                self.remaining_count, self.fault_count = (
                    self.remaining_count - 1,
                    self.fault_count + 1,
                )
        return (self.fault(get_response) if is_faulty else get_response())(environ, start_response)


@pytest.fixture(scope="module")
def server():
    middleware = FaultInjectingServer()
    http = make_server("127.0.0.1", 0, middleware, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    middleware.url = f"http://127.0.0.1:{http.port}"
    yield middleware
    http.shutdown()


@pytest.fixture
def url(server, monkeypatch, tmp_path):
    """An empty prefix in a new bucket. All requests go to `server`."""
    variables = {
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ENDPOINT_URL_S3": server.url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setattr(s3, "INITIAL_BACKOFF_SECONDS", 0.001)
    server.inject_fault(None, "", "", 0)
    bucket = f"b-{uuid.uuid4().hex}"
    boto3.client("s3").create_bucket(Bucket=bucket)
    return f"s3://{bucket}/my caches/one"


def read_objects(url):
    client, (bucket, prefix) = boto3.client("s3"), url.removeprefix("s3://").split("/", 1)
    keys = [entry["Key"] for entry in client.list_objects_v2(Bucket=bucket)["Contents"]]
    bodies = (client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys)
    return {key.removeprefix(prefix + "/"): body for key, body in zip(keys, bodies, strict=True)}


def read_samples(cache):
    requests = [RowRequest(row, ("image", "sam")) for row in (5, 0, 3, 4, 6, 1, 2)]
    return [[bytes(chunk) for chunk in row.values()] for row in stream_rows(cache, requests, 4)]


@pytest.mark.parametrize("format", FORMATS)
def test_s3_matches_local_disk_in_extract_train_repair(images, url, tmp_path, format):
    options = {"recipe": "tiny", "teachers": ["dino", "crops"], "shard_size": 4, "format": format}
    local = extract_cache(images, tmp_path / "local", **options)
    for part in ("1/2", "2/2"):
        extract_cache(images, url + "/", part=part, **options)
    assert read_objects(url) == read_all_files(local.path)
    assert cache_info(url).bytes == cache_info(local.path).bytes

    locations = {
        "disk": (local.path, None),
        "remote": (url, None),
        "staged": (url, tmp_path / "stage"),
    }
    for name, (location, stage) in locations.items():
        train_student(location, tmp_path / name, source="blur", stage=stage)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in locations}) == 1
    assert len(list(tmp_path.glob("stage/*/*/shard"))) == 6

    key = local.get_shard_ref(local.get_field("dino"), 1).key
    for corrupt_key in (key, "manifest.json"):
        open_store(url).write_bytes(corrupt_key, b"", replace=True)
    assert {item.file for item in verify_cache(url).damage} == {key, "manifest.json"}
    repair_cache(url, images)
    assert read_objects(url) == read_all_files(local.path)


def test_first_of_two_writers_wins(url):
    store = open_store(url)
    writers = [store.open_writer("file") for _ in range(2)]
    for writer, content in zip(writers, (b"first", b"second"), strict=True):
        writer.write(content)
    assert store.list_directory().files == {}
    assert [writer.commit_file(replace=False) for writer in writers] == [True, False]
    assert store.read_bytes("file") == b"first"


@pytest.mark.parametrize("fault", FAULTS)
def test_read_retries_up_to_max_attempts(cache, server, url, monkeypatch, fault):
    convert_cache(cache.path, url, teachers=["sam"])
    monkeypatch.setattr(s3, "REQUEST_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(s3, "MAX_ATTEMPTS", 3)
    remote = open_cache(url)
    server.inject_fault(FAULTS[fault], "GET", "sam/c.1.0.0", 2)
    assert read_samples(remote) == read_samples(cache)
    assert server.fault_count == 2

    server.inject_fault(FAULTS[fault], "GET", "sam/c.2.0.0", 1000)
    with pytest.raises(AttncacheError, match=r"sam/c\.2\.0\.0: 3 "):
        read_samples(remote)
    assert server.fault_count <= 3


@pytest.mark.parametrize("fault", [FAULTS["throttled"], drop_response])
def test_write_faults_lose_no_shard(images, server, url, tmp_path, fault):
    options = {"recipe": "tiny", "teachers": ["dino"], "shard_size": 3}
    server.inject_fault(FAULTS["server error"], "PUT", "dino/c.1.0.0", 1000)
    with pytest.raises(AttncacheError, match=r"write .*dino/c\.1\.0\.0"):
        extract_cache(images, url, **options)
    assert not cache_info(url).complete
    server.inject_fault(fault, "PUT", ".0", 3)
    extract_cache(images, url, **options)
    assert read_objects(url) == read_all_files(
        extract_cache(images, tmp_path / "local", **options).path
    )


def test_persistent_fault_terminates_every_rank(cache, server, url, tmp_path):
    remote = convert_cache(cache.path, url, teachers=["dino", "crops", "sam"])
    # Each rank opens the shard with two reads. Only the rank that gets its one image reads more.
    initial_faults = iter([lambda get_response: get_response()] * 4)
    denied = make_error_fault(403, "AccessDenied")
    server.inject_fault(
        lambda get_response: next(initial_faults, denied)(get_response), "GET", "sam/c.2.0.0", 1000
    )
    assert run_train_ranks(remote, tmp_path / "run", "--batch-size", 7, ranks=2) == [1, 1]
    assert (tmp_path / "run/recipe.json").exists()
    assert not (tmp_path / "run/summary.json").exists()


def test_failed_listing_raises(cache, server, url):
    convert_cache(cache.path, url, teachers=["sam"])
    server.inject_fault(FAULTS["throttled"], "GET", url.split("/")[2], 1000)
    with pytest.raises(AttncacheError, match=rf"list {url}.*SlowDown"):
        open_cache(url)


def test_credentials_are_absent_from_errors_logs_and_objects(cache, server, url, caplog):
    caplog.set_level(logging.INFO)
    convert_cache(cache.path, url, teachers=["sam"])
    texts = [str(read_objects(url))]
    urls = [f"s3://{KEY}:{SECRET}@bucket/cache", f"s3://bucket/cache?key={SECRET}", url, url]
    faults = [None, None, make_error_fault(403, "InvalidAccessKeyId"), FAULTS["throttled"]]
    for cache_url, fault in zip(urls, faults, strict=True):
        server.inject_fault(fault, "GET", "manifest.json", 1000 if fault else 0)
        with pytest.raises(AttncacheError) as error:
            open_cache(cache_url)
        texts += traceback.format_exception(error.value)
    assert "(InvalidAccessKeyId)" in "".join(texts)
    assert not any(secret in text for secret in (KEY, SECRET) for text in [*texts, caplog.text])


def test_missing_bucket_error_names_url(cache, url):
    with pytest.raises(AttncacheError, match=r"bucket.* s3://absent/c "):
        convert_cache(cache.path, "s3://absent/c")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_read_after_parent(cache_in_each_format, url, method):
    remote = convert_cache(cache_in_each_format.path, url, teachers=["sam"])
    expected = [remote.read("sam", image_id) for image_id in remote.ids]
    context = multiprocessing.get_context(method)
    with context.Pool(2) as pool:
        actual = pool.starmap_async(remote.read, [("sam", i) for i in remote.ids]).get(120)
    np.testing.assert_array_equal(actual, expected)

    inherited = context.Process(target=remote.read, args=("sam", remote.ids[0]), daemon=True)
    inherited.start()
    inherited.join(120)
    assert inherited.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_match_local_disk(cache, url, method):
    convert_cache(cache.path, url, teachers=["dino", "crops", "sam"])
    local, remote = (CacheDataset(location, source="sam") for location in (cache.path, url))
    options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
    (batch,) = DataLoader(remote, len(remote), **options)
    expected = default_collate([local[index] for index in range(len(local))])
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)
