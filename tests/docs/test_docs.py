"""The manual against the code: its names, links, defaults and edits."""

import importlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from support import settings
from tests.fixtures.helpers import flags, with_diff
from tests.fixtures.tiny import ROOT, read_jsonl, write_jsonl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = "|".join(path.stem for path in ROOT.glob("*.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_every_function_named_exists(page):
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```", "", text, flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        assert (target := page.parent / file if file else page).exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for module, name in re.findall(rf"`({MODULES})\.(?!py`|json|toml)(\w+)`", text):
        found = importlib.import_module(module)
        assert hasattr(found, name) or hasattr(found.Settings, name), f"{module}.{name}"


def test_the_defaults_in_the_reference_are_the_scripts():
    rows = re.findall(r"^\| `(\w+)\.py` \| (`--.*) \|$", (ROOT / "docs" / "training.md").read_text(), re.M)
    assert len(rows) == 7
    for script, listed in rows:
        kind = importlib.import_module(script).Settings
        assert settings.parse(kind, script, listed.replace("`", "").split()) == kind()


def test_the_lessons_edits_apply_and_its_commands_parse():
    page = (ROOT / "docs" / "lesson.md").read_text(encoding="utf-8")
    edits = re.findall(r"`(\w+\.py)`:\s*```diff\n(.*?)```", page, re.S)
    assert len(edits) == page.count("```diff") > 0
    sources = {name: (ROOT / name).read_text(encoding="utf-8") for name, _ in edits}
    for name, diff in edits:
        sources[name] = with_diff(sources[name], diff)
        compile(sources[name], name, "exec")
    commands = re.findall(r"python (\w+)\.py (.*)", page.replace("\\\n", "").replace('"$@" &&', ""))
    assert len(commands) >= 4
    for script, words in commands:
        words = words.replace("recipes/", f"{ROOT}/recipes/").split()
        assert settings.parse(importlib.import_module(script).Settings, script, words).out


def test_the_edits_in_the_manual_work_as_written(base, tmp_path):
    shutil.copytree(ROOT / "support", tmp_path / "support")
    sources = {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("*.py")}
    edits = re.findall(
        r"in `(\w+\.py)`[^`]*```diff\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.S
    )
    assert [name for name, _ in edits] == ["reward.py", "coat.py"]
    for name, diff in edits:
        sources[name] = with_diff(sources[name], diff)
    for name, source in sources.items():
        (tmp_path / name).write_text(source, encoding="utf-8")

    def run(script, **values):
        subprocess.run(
            [sys.executable, script, *flags(**values)],
            cwd=tmp_path,
            check=True,
            env=os.environ | {"PYTHONPATH": ""},
        )

    data = write_jsonl(
        tmp_path / "rows.jsonl", [{"problem": "?", "answer": "1", "response": "a<|conclude|>b"}]
    )
    run("sft.py", model=base, data=data, out="sft", steps=40, batch_size=1, lr=1e-2)
    run(
        "ppo.py",
        model="sft",
        data=data,
        out="ppo",
        steps=1,
        rollout_size=4,
        max_new_tokens=8,
        temperature=0.1,
    )
    (row,) = read_jsonl(tmp_path / "ppo" / "metrics.jsonl")
    assert (row["actions_conclude"], row["mean_tokens"]) == (1, 4)
    assert (row["reward_length"], row["reward"]) == pytest.approx((-0.04, -1.04))
