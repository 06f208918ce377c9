"""The download, against a server on the loopback address."""

import hashlib
import io
import re
import shutil
import socket
import struct
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import soundfile as sf
from conftest import (
    DEVICE_DIRECTORY,
    SAMPLE_RATE,
    TINY,
    find_run,
    fit,
    make_wave,
    mark_official,
    posix,
    read_fold,
    read_record,
    run,
    simulate_free_bytes,
    wrap_function,
)

NAME = DEVICE_DIRECTORY.name
linux = pytest.mark.skipif(sys.platform != "linux", reason="a reset may discard unread data")
LOG_SLEEP = "import sys, time; time.sleep = lambda s: print(f'<sleep {s:g}>', file=sys.stderr)\n"


def encode_wav(label, seed):
    buffer = io.BytesIO()
    sf.write(buffer, make_wave(label, seed, seconds=10), SAMPLE_RATE, format="WAV")
    return buffer.getvalue()


HEADER = b"filename\tscene_label\n"
FILES = {
    "meta": {
        "evaluation_setup/fold1_train.csv": HEADER + b"audio/1.wav\tlow\naudio/2.wav\thigh\n",
        "evaluation_setup/fold1_evaluate.csv": HEADER + b"audio/3.wav\tlow\n",
    },
    "audio.1": {"audio/1.wav": encode_wav("low", 1)},
    "audio.2": {"audio/2.wav": encode_wav("high", 2), "audio/3.wav": encode_wav("low", 3)},
}


class ArchiveHandler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True  # a reset would discard delayed data

    def do_GET(self):
        server = self.server
        part = self.path.removeprefix(f"/records/3819968/files/{NAME}.").removesuffix(".zip")
        fault = server.faults.pop(0) if server.faults and part == "audio.1" else None
        offset = 0 if fault == "no range" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        assert self.headers["User-Agent"].startswith("robust-asc")
        server.requests.append((part, offset))
        server.partial_counts.append(len(list(DEVICE_DIRECTORY.rglob("*.part"))))
        body = server.archives[part][offset:]
        if fault == "html":
            body, offset = b"<html>Please wait</html>", 0
        self.send_response(fault if isinstance(fault, int) else 206 if offset else 200)
        self.send_header("Content-Length", len(body))
        if fault == 429:
            self.send_header("Retry-After", 7)
        self.end_headers()
        bodies = {"disconnect": body[:1000], "reset": body[:1000], "corrupt": body[:-1] + b"!"}
        self.wfile.write(bodies.get(fault, body))
        if fault == "reset":  # closing with a zero linger time sends RST
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def log_message(self, *arguments):
        pass


class ArchiveServer(HTTPServer):
    """Serves the archives that `fork` expects. `faults` are the next responses for audio.1."""

    def __init__(self, fork):
        super().__init__(("127.0.0.1", 0), ArchiveHandler)
        self.fork, self.option = fork, f"--base-url=http://127.0.0.1:{self.server_port}"
        self.faults, self.requests, self.partial_counts, self.archives = [], [], [], {}
        self.publish(FILES)

    def publish(self, files):
        lines = ["set,part,bytes,md5"]
        for part, members in files.items():
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                for name, content in members.items():
                    archive.writestr(f"{NAME}/{name}", content)
            self.archives[part] = content = buffer.getvalue()
            lines.append(f"device,{part},{len(content)},{hashlib.md5(content).hexdigest()}")
        (self.fork / "support/archives.csv").write_text("\n".join(lines))

    def run(self, script, *arguments, **keywords):
        return run(script, *arguments, self.option, root=self.fork, **keywords)

    def download(self, *options, setup="", error=None):
        return self.run(
            "tools/download.py", "device", *options, setup=LOG_SLEEP + setup, error=error
        )


@pytest.fixture
def server(fork, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ArchiveServer(fork) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def get_delays(result):
    return [float(seconds) for seconds in re.findall("<sleep (.*?)>", result.stderr)]


def assert_complete():
    paths = [path for path in DEVICE_DIRECTORY.rglob("*") if path.is_file()]
    files = {path.relative_to(DEVICE_DIRECTORY).as_posix(): path.read_bytes() for path in paths}
    assert files == FILES["meta"] | FILES["audio.1"] | FILES["audio.2"]


def test_archives_are_fetched_in_order_one_at_a_time_and_once(server):
    assert "non-commercial" in server.download().stderr
    server.download()
    assert_complete()
    assert server.requests == [("meta", 0), ("audio.1", 0), ("audio.2", 0)]
    assert max(server.partial_counts) <= 1


@pytest.mark.parametrize(
    "faults, offsets, delays",
    [
        (["disconnect", "disconnect"], [0, 1000, 2000], [2, 2]),
        (["disconnect", "no range"], [0, 0], [2]),
        (["disconnect", "html"], [0, 1000, 1000], [2, 5]),
        pytest.param(["reset", "reset"], [0, 1000, 2000], [2, 2], marks=linux),
        ([429, 503, 408], [0, 0, 0, 0], [7, 5, 15]),
        (["corrupt"], [0, 0], [2]),
    ],
)
def test_download_resumes_and_retries(server, faults, offsets, delays):
    server.faults = list(faults)
    assert get_delays(server.download()) == delays
    assert_complete()
    assert [offset for part, offset in server.requests if part == "audio.1"] == offsets


@pytest.mark.parametrize(
    "faults, error",
    [([500] * 7, r"\b500\b.*--archives"), (["corrupt"] * 7, "MD5"), ([403], "403.*--archives")],
)
def test_download_fails_and_later_continues(server, faults, error):
    server.faults = list(faults)
    server.download(error=error)
    server.download()
    assert_complete()
    assert server.requests.count(("meta", 0)) == 1


def test_no_member_is_written_outside_the_dataset(server):
    server.publish(FILES | {"audio.2": {"../../outside.txt": b"x"}})
    server.download(error=r"outside\.txt")
    assert not list(Path().rglob("outside.txt"))


@pytest.mark.parametrize(
    "directory, suffix, options",
    [pytest.param("datasets", "?download=1", [], marks=posix), ("mine", "", ["--archives=mine"])],
)
def test_local_archives_are_used_and_kept(server, directory, suffix, options):
    Path(directory).mkdir()
    (archive := Path(directory, f"{NAME}.audio.1.zip{suffix}")).write_bytes(b"half")
    server.download(*options, error=r"audio\.1\.zip")
    archive.write_bytes(server.archives["audio.1"])
    archive.chmod(0o444)
    server.download(*options)
    assert_complete()
    assert archive.exists() and ("audio.1", 0) not in server.requests


def test_local_unpacked_dataset_is_used_in_place(server):
    server.download("--datasets=mine")
    server.requests.clear()
    server.download("--archives=mine")
    assert not server.requests and not any(path.is_symlink() for path in Path().rglob("*"))
    fit("1", "--epochs=1", dataset="device")
    assert read_record(find_run("1"))["dataset"]["root"] == str(Path("mine", NAME).resolve())


def test_disk_space_is_checked_before_any_request(server):
    server.download(setup=simulate_free_bytes(12_000), error="GB")
    assert not server.requests


def test_mount_without_a_size_is_not_full(server):
    usage = "shutil.disk_usage('.')._make([0, 0, 0])"
    server.download(setup=f"import shutil; shutil.disk_usage = lambda path, usage={usage}: usage")


def test_damaged_clips_are_named_after_one_pass_and_fetched_again(server, fork):
    server.download()
    paths = [DEVICE_DIRECTORY / f"audio/{number}.wav" for number in (2, 3)]
    for path in paths:
        path.write_bytes(path.read_bytes()[:9000])
    wrap_function(fork / "support/audio.py", "read_blocks", "print(args[0]) or original(*args)")
    error = r"delete them.*tools/download\.py device.*2\.wav.*3\.wav"
    result = server.run("tools/sweep.py", "R", *TINY, error=error)
    assert result.stdout.count("1.wav") == 1 and "ffmpeg" not in result.stderr
    for path in paths:
        path.unlink()
    server.download()
    assert_complete()


def test_bad_certificate_is_not_retried(server):
    setup = """
import ssl, urllib.error, urllib.request
def urlopen(*arguments, **options):
    raise urllib.error.URLError(ssl.SSLCertVerificationError("self-signed"))
urllib.request.urlopen = urlopen
"""
    assert not get_delays(server.download(setup=setup, error="--archives"))


def test_missing_clip_is_fetched_with_little_disk_space(server):
    server.download()
    server.requests.clear()
    (DEVICE_DIRECTORY / "audio/1.wav").unlink()
    server.download(setup=simulate_free_bytes(3_000_000))  # a complete download needs 4.9 MB
    assert_complete()
    assert ("audio.2", 0) not in server.requests


def test_full_width_training_on_a_cpu_is_refused_before_the_download(server):
    server.run("tools/sweep.py", "E", error="--device[ =]cpu")
    assert not server.requests


def test_sweep_downloads_only_for_a_missing_feature(server, fork):
    def run_sweep_without_audio(*systems):
        server.requests.clear()
        shutil.rmtree("datasets", ignore_errors=True)
        return server.run("tools/sweep.py", *systems, *TINY)

    server.run("train.py", "--system=R", "--prepare")
    assert [path.name for path in Path("datasets").iterdir()] == [NAME]
    mark_official(fork, "device", read_fold(DEVICE_DIRECTORY))
    run_sweep_without_audio("R")
    assert not server.requests
    run_sweep_without_audio("R", "A")
    assert server.requests
    for shard in Path("cache").glob("*.f16"):
        shard.unlink()
    lines = run_sweep_without_audio("R", "A").stdout.splitlines()  # both runs are finished
    assert not server.requests
    assert [line[0] for line in lines if line.startswith(("R ", "A "))] == ["R", "A"]


def test_features_of_other_code_never_trigger_a_download(server):
    server.run("train.py", "--system=R", "--prepare")
    shutil.rmtree("datasets")
    next(Path("cache").glob("scalogram*.json")).unlink()  # as in a cache of release 2.0.0
    shard = next(Path("cache").glob("*.f16"))
    shard.rename(shard.with_name(shard.name[:-22] + "0123456789abcdef-0.f16"))
    server.requests.clear()
    server.run("tools/sweep.py", "R", *TINY, error="--keep")
    server.run("tools/sweep.py", "R", *TINY, "--keep")
    assert not server.requests


FAILING_READ = """
import errno, http.client
errors = [OSError(errno.{name}, "failed")]
def read_or_fail(response, size, read1=http.client.HTTPResponse.read1):
    if errors:
        raise errors.pop()
    return read1(response, size)
http.client.HTTPResponse.read1 = read_or_fail
"""


def test_network_error_during_a_read_is_retried_but_a_full_disk_is_not(server):
    server.download(setup=FAILING_READ.format(name="ENOSPC"), error="disk is full")
    assert get_delays(server.download(setup=FAILING_READ.format(name="EHOSTUNREACH"))) == [2]
    assert_complete()


@pytest.mark.parametrize(
    "name, options, error",
    [
        (f"datasets/{NAME}.audio.1/{NAME}", [], r"audio\.1; .*one directory"),
        (f"datasets/{NAME} 2/audio", [], "development 2; .*one directory"),
        (f"mine/{NAME}.audio.2 (1).zip", ["--archives=mine"], r"\(1\)\.zip; .*audio\.2\.zip"),
        ("mine/unrelated", ["--archives=mine"], "--archives=mine has no"),
    ],
)
def test_unusable_local_copy_is_refused_before_any_request(server, name, options, error):
    Path(name).mkdir(parents=True)
    server.download(*options, error=error)
    assert not server.requests
