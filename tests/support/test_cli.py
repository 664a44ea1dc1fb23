"""What a script says of its surroundings: odd arguments, closed streams, network faults and an unused GPU."""

import io
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import evaluate
import sample
import sft
from experiments import pipeline
from support import cli
from support.training import ranks
from tests.fixtures.helpers import demonstrations, flags, refusal
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl

LATIN1 = os.fsdecode(b"caf\xe9")  # as Python reads it from a command line
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows any bytes in a file's name")


@pytest.mark.parametrize(
    ("script", "name", "value"),
    [
        (sft, "template", LATIN1 + " {problem}"),
        (sft, "system", LATIN1),
        (sft, "model", LATIN1),
        (sft, "data", ["gsm8k", LATIN1]),
        (sample, "prompt", LATIN1),
        (evaluate, "verifier", LATIN1 + ":check"),
        (pipeline, "set", ["sft.steps=1", f"sft.template={LATIN1}"]),
    ],
    ids=lambda value: ascii(getattr(value, "__name__", value)),
)
def test_an_argument_that_is_not_utf8_is_refused_by_name(base, tmp_path, capsys, script, name, value):
    given = {"config": ROOT / "recipes" / "toy.toml"} if script is pipeline else {"model": base}
    line = refusal(script, capsys, **given | {"out": tmp_path / "out", name: value})
    assert f"--{name} is not UTF-8: " in line and "caf\\udce9" in line and not os.listdir(tmp_path)


@on_linux
def test_files_may_have_names_that_are_not_utf8(base, tmp_path):
    data, out = demonstrations(tmp_path / f"{LATIN1}.jsonl"), tmp_path / LATIN1
    sft.main(flags(model=base, data=data, out=out, steps=1))
    assert len(read_jsonl(out / "metrics.jsonl")) == 1 and (out / "model" / "model.safetensors").exists()


@on_linux
def test_a_model_folder_whose_name_is_not_utf8_gets_one_line(base, tmp_path, capsys):
    folder = shutil.copytree(base, tmp_path / LATIN1)
    assert "caf\\udce9" in refusal(sample, capsys, model=folder, prompt="1+1?")


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_text_that_a_stream_cannot_encode_is_spelt_out(encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print(LATIN1, "π", file=cli.Unfailing(stream))
    assert stream.buffer.getvalue().decode().split() == [
        "caf\\udce9",
        "π" if encoding == "utf-8" else "\\u03c0",
    ]


def in_shell(redirection, *words):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_stream_is_silent_and_no_file_takes_its_place(tmp_path, closed):
    program = f"""
import os, sys
from support import cli
from support.training import ranks
with cli.one_line_failures("script"), open({str(tmp_path / "file")!r}, "w") as file:
    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
        print("from Python", stream.isatty(), file=stream)
        os.write(number, b"from a library")
    raise cli.UserError("a mistake")
"""
    done = in_shell(closed, "-c", program)
    assert done.returncode == 2 and (tmp_path / "file").read_text() == ""
    assert done.stderr.endswith("script: error: a mistake\n") == (closed == ">&-")


def test_a_script_does_its_work_with_every_stream_closed(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"answer": "1", "response": "\\boxed{1}"}])
    assert (
        in_shell("<&- >&- 2>&-", "evaluate.py", "--responses", rows, "--out", tmp_path / "o").returncode == 0
    )
    assert read_jsonl(tmp_path / "o" / "responses.jsonl")[0]["correct"]


@pytest.mark.parametrize(
    ("error", "cause", "lost"),
    [
        (
            dist.DistBackendError,
            "NCCL error: unhandled system error\nLast error:\nNo space left in /dev/shm",
            False,
        ),
        (dist.DistBackendError, "NCCL error: internal error\nLast error:\nno socket interface found", False),
        (RuntimeError, "[enforce fail at gloo/device.cc:84] ifa != nullptr. Unable to find address", False),
        (dist.DistBackendError, "NCCL error: remote process exited or there was a network error", True),
        (RuntimeError, "[gloo/transport/tcp/pair.cc:547] Connection closed by peer", True),
        (dist.DistStoreError, "Timed out after 1801 seconds waiting for clients", True),
    ],
)
def test_only_a_lost_rank_is_reported_as_one(monkeypatch, capsys, error, cause, lost):
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(SystemExit, match="1"), cli.one_line_failures("script"):
        raise error(f"{cause}\nException raised from check at Utils.cpp:1\nframe #0")
    (line,) = capsys.readouterr().err.splitlines()
    assert ("another rank has died" in line, "NCCL_DEBUG" in line) == (lost, not lost)
    assert cause.rpartition("\n")[2] in line and "frame" not in line


def test_apples_gpu_is_said_to_be_unused(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    ranks.warn_of_unused_gpu.__wrapped__()
    assert "does not use Apple's GPU. Running on the CPU" in capsys.readouterr().err


def test_a_python_like_that_of_windows_gets_one_line():
    lack = "import signal, sys; sys.modules['fcntl'] = sys.modules['resource'] = None; del signal.SIGALRM"
    done = subprocess.run(
        [sys.executable, "-c", f"{lack}; import support.cli"], cwd=ROOT, capture_output=True
    )
    assert (done.returncode, done.stderr) == (2, b"nanosatori: error: this needs Linux, macOS or WSL\n")


def test_a_failure_to_compile_is_one_line(capsys):
    from torch._inductor.exc import InductorError

    with pytest.raises(SystemExit, match="1"), cli.one_line_failures("script"):
        raise InductorError(RuntimeError("No working C++ compiler"), None)
    (line,) = capsys.readouterr().err.splitlines()
    assert "--compile failed" in line and "No working C++ compiler" in line
