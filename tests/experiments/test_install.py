"""The wheel, and the launcher that it installs."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from experiments import launcher
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the wheel's files, as site-packages would."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "copy", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=folder / "copy", check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def python(site, cwd, *words):
    env = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.xdist_group("wheel")
def test_the_wheel_holds_every_file_that_a_script_needs_under_one_name(site):
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["nanosatori"]
    needed = [
        *ROOT.glob("*.py"),
        *ROOT.glob("examples/*.py"),  # which recipes name
        *(p for name in ("support", "experiments", "recipes") for p in (ROOT / name).rglob("*.*")),
    ]
    for path in needed:
        if path.suffix != ".pyc" and "launcher" not in path.parts:
            assert (site / "nanosatori" / "source" / path.relative_to(ROOT)).is_file()
    assert "nanosatori = nanosatori:main" in next(site.glob("*/entry_points.txt")).read_text()


@pytest.mark.xdist_group("wheel")
def test_it_runs_from_a_folder_whose_files_have_our_names(site, base, tmp_path):
    (tmp_path / "model.py").write_text("raise SystemExit('the wrong model.py')")
    (tmp_path / "mine.toml").write_text(
        "[toy]\nsteps = 1\ntrain_problems = 2\ntest_problems = 2\n[evaluate]\nmax_new_tokens = 2"
    )
    shown = python(site, tmp_path, "-m", "nanosatori", "pipeline", "--config", "mine.toml", "--out", "a")
    assert "$ nanosatori toy --steps 1" in shown and (tmp_path / "a" / "report.html").exists()
    write_jsonl(tmp_path / "rows.jsonl", [{"problem": "1+1?", "response": "2"}] * 2)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "-m", "nanosatori"]
    python(
        site,
        tmp_path,
        *torchrun,
        "sft",
        "--config",
        "toy",
        "--model",
        base,
        "--data",
        "rows.jsonl",
        "--steps",
        1,
        "--out",
        "b",
    )
    assert len(read_jsonl(tmp_path / "b" / "metrics.jsonl")) == 1
    assert json.loads((tmp_path / "b" / "settings.json").read_text())["lr"] == 1.5e-3  # from our recipe


def test_a_users_recipe_beats_ours_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours = str(ROOT / "recipes" / "toy.toml")
    for name in ("toy", "toy.toml", "recipes/toy.toml"):
        assert launcher.with_recipes([f"--config={name}", "--out", name]) == ["--config", ours, "--out", name]
    (tmp_path / "toy.toml").touch()
    assert launcher.with_recipes(["--config", "toy.toml"]) == ["--config", "toy.toml"]


def test_every_script_can_be_launched_and_a_typo_is_named(capsys):
    assert {"ppo": "ppo", "export": "experiments.export"}.items() <= launcher.MODULES.items()
    files = [*ROOT.glob("*.py"), *(ROOT / "experiments").glob("*.py")]
    assert set(launcher.MODULES) >= {path.stem for path in files if '"__main__"' in path.read_text()}
    with pytest.raises(SystemExit) as stopped:
        launcher.main(["pop"])
    assert stopped.value.code == 2 and "did you mean ppo?" in capsys.readouterr().err
