"""The report, on tiny real runs and on copies of their rows with chosen values. Figures are read as XML."""

import html
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import coat
import evaluate
from experiments import compare, report
from experiments.pages import answers, charts, versus
from experiments.pages.charts import Point
from support.outputs import atomic
from tests.fixtures.faults import SCRIPTS
from tests.fixtures.helpers import flags as to_flags
from tests.fixtures.tiny import write_jsonl
from tests.programs import kills

HOSTILE = "<script>x</script>\"'><img src=x onerror=y>&lt;"
SEARCH = r"\boxed{1}<|reflect|>No.<|explore|>Try 2.<|continue|>\boxed{2}"
TAGS = "html head meta title style body h1 h2 h3 p b i u br div span table tr th td"
TAGS += " svg g defs text rect path use clippath clipPath details summary"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.texts = path.read_text(encoding="utf-8"), [], []
        self.feed(self.source)
        self.headings = re.findall("<h2>(.*?)</h2>", self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def chart(self, title):
        found = map(ElementTree.fromstring, re.findall("<svg.*?</svg>", self.source, re.S))
        return next(svg for svg in found if svg.find("{*}title").text == title)


REAL = {}  # the folder of each script's real run


@pytest.fixture(scope="module", autouse=True)
def real_runs(tmp_path_factory):
    """PPO has two data files, of which one holds restart states, and validates on two."""
    folder = tmp_path_factory.mktemp("real")
    given = kills.write_inputs(folder)
    states = [
        {"problem": "b" * n, "answer": "a", "prefix": "a<|reflect|>", "reflect_status": (-1) ** n}
        for n in range(1, 5)
    ]
    atomic.write_jsonl(folder / "mine.jsonl", states)
    files = [folder / "problems.jsonl", folder / "mine.jsonl"]
    given["ppo"] |= {"data": files, "eval_data": files, "rollout_size": 11, "lr": 0.02}
    for name, script in SCRIPTS.items():
        REAL[name] = folder / name
        script.main(to_flags(**given[name], steps=2, out=REAL[name]))


def real_row(script, log="metrics.jsonl", **values):
    """The last row that the script wrote, with other values for some of its keys. No key can be invented."""
    *_, row = atomic.read_log(REAL[script] / log)
    assert values.keys() <= row.keys()
    return row | values


def start(folder, script, **settings):
    folder.mkdir(parents=True)
    atomic.write_json(folder / "settings.json", {"script": script, **settings})
    return folder


def evaluation(folder, right=3, text="", data="sums", levels=(1, 2), temperature=1.0):
    """Four graded answers, through evaluate.py itself so that the format is the real one."""
    rows = [
        {"problem": f"Q{i}{text}", "answer": "2", "response": text + (SEARCH if i < right else r"\boxed{3}")}
        | {"tokens": 10 + i, "data": data}
        | ({"level": levels[i % 2]} if levels else {})
        for i in range(4)
    ]
    folder.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_jsonl(source := atomic.beside(folder, ".jsonl"), rows)
    evaluate.main(["--responses", str(source), "--out", str(folder)])
    atomic.write_json(folder / "settings.json", {"script": "evaluate", "temperature": temperature})
    return folder


def training(folder, steps=3, **more):
    script = "reward" if more else "sft"
    rows = (real_row(script, step=step, loss=1 / step, **more) for step in range(1, steps + 1))
    atomic.write_jsonl(start(folder, folder.name) / "metrics.jsonl", rows)
    return folder


def rollout(step=1, text="", status=-1):
    """With no tokens, so that the page shows its steps."""
    values = {
        **{"step": step, "problem": f"Q{text}", "answer": f"2{text}", "tokens": 9, "correct": True},
        **{"prefix": f"given{text}<|reflect|>", "response": f"own{text}<|explore|>Try 2.", "pieces": []},
        **{"reflect_status": status, "reward": 1.25, "reward_parts": {f"orm{text}": 0.75, "bonus": 0.5}},
    }
    return real_row("ppo", "samples.jsonl", **values)


def ppo(folder, steps=3, text=""):
    row = real_row("ppo", reward=0, mean_tokens=0, val_mean_tokens=None)
    rows = (row | {"step": s, "reward": s, "mean_tokens": 10 * s * s} for s in range(1, steps + 1))
    atomic.write_jsonl(start(folder, "ppo") / "metrics.jsonl", rows)
    atomic.write_jsonl(folder / "samples.jsonl", [rollout(text=text)])
    return folder


def pipeline(folder, text=""):
    for name, right in (("base", 1), ("sft", 2), ("sft_greedy", 4), ("ppo", 3)):
        evaluation(folder / "evaluate" / name, right, text, data=f"sums{text}", levels=(f"{text}1", "2"))
    training(folder / "sft")
    training(folder / "reward", rm_at_k=0.9, random_at_k=0.5)
    ppo(folder / "ppo", text=text)
    start(folder / "synth", "synth")
    training(folder / "round2_sft")
    repair = f"draft{text}<|reflect|>remark{text}<|explore|>hint{text}<|continue|>finish{text}"
    atomic.write_jsonl(
        folder / "synth" / "demonstrations.jsonl",
        [
            {"problem": "Another", "answer": "2", "response": "a<|reflect|>b<|explore|>c", "type": "III-I"},
            {"problem": f"Q{text}", "answer": f"2{text}", "response": repair, "type": "III-I"},
        ],
    )
    attempts = {"<|continue|>right": True, "less": False, f"<|continue|>dropped{text}": False}
    atomic.write_jsonl(
        start(folder / "sample", "sample") / "responses.jsonl",
        (
            {"problem": f"Q{text}", "response": f"given{text}{end}", "finished": True, "correct": correct}
            for end, correct in attempts.items()
        ),
    )
    atomic.write_json(folder / "stages.json", {"sft": {"command": f"python sft.py {text}", "seconds": 2}})
    return folder


def y_values(svg):
    """A function from a height in the drawing to the value that the axis labels give it."""
    ticks = [
        (float(tick.find(".//{*}path").get("d").split()[2]), float(label.rstrip("%")))
        for tick in svg.iterfind(".//{*}g")
        if tick.get("id", "").startswith("ytick") and (label := tick.findtext(".//{*}text"))
    ]
    return np.poly1d(np.polyfit(*zip(*ticks, strict=True), 1))


def drawn(svg, kind):
    """The corners of each line, bar or interval of a kind, as matplotlib names it. Only data is clipped."""
    groups = svg.iterfind(".//{*}g[@id='axes_1']/{*}g")
    paths = [p for g in groups if g.get("id").startswith(kind) for p in g.iterfind("{*}path[@clip-path]")]
    return [
        np.reshape(re.findall(r"[-\d.]+", path.get("d")), (-1, 2)).astype(float).tolist() for path in paths
    ]


def line(svg):
    return drawn(svg, "line2d")[0]


def test_every_curve_that_the_pages_ask_for_is_one_that_a_real_run_logs(monkeypatch):
    asked = set(versus.MAIN | versus.SUPERVISED | versus.HEALTH)
    monkeypatch.setattr(
        report,
        "curves",
        lambda title, rows, keys, *a, **k: asked.update(keys) or charts.curves(title, rows, keys, *a, **k),
    )
    pages = {name: Page(report.write(folder)) for name, folder in REAL.items()}
    assert "PPO's attempts and checks" in pages["ppo"].texts and "wrong" in pages["reward"].texts
    assert asked <= {key for name in REAL for key in real_row(name)}
    legend = {label.text for label in pages["ppo"].chart("Accuracy by data file").findall(".//{*}text")}
    assert {"problems", "mine", "mine, validation"} <= legend
    assert 'class="token"' in pages["ppo"].source and "RM@k: reward" in pages["reward"].texts


def test_a_pipeline_has_every_section(tmp_path):
    page = Page(report.write(pipeline(tmp_path)))
    assert page.headings == [
        *("Accuracy by stage", "Are the checks real?", "What the tokens buy"),
        *("One problem through the method", "Supervised training"),
        *("Reinforcement learning: ppo", "Rollouts: ppo"),
    ]
    assert {"RM@k: reward", "mine", "greedy", "sampled at temperature 1.0"} <= set(page.texts)


def test_one_problem_is_followed_through_the_stages(tmp_path):
    folder = pipeline(tmp_path)
    plain = rollout(step=2, status=0) | {"problem": "Another", "prefix": ""}
    atomic.append_jsonl(folder / "ppo" / "samples.jsonl", [plain])

    def story():
        texts = Page(report.write(folder)).texts
        words = {"Q ", "Another ", "draft", "remark", "hint", "finish", "given", "cut here", "dropped", "own"}
        shown = texts[texts.index("One problem through the method") : texts.index("Supervised training")]
        return [text.strip() for text in shown if text in words], "here is another" in "".join(shown)

    synthesis = ["draft", "remark", "hint"] * 2 + ["finish"]
    restart, rolled_out = ["given", "cut here", "dropped", "given"], ["Q", "given", "own"]
    assert story() == (["Q", *synthesis, *restart, *rolled_out], False)
    atomic.write_jsonl(folder / "ppo" / "samples.jsonl", [plain | {"problem": "Unseen"}])
    assert story() == (["Another", "own"], True)
    (folder / "ppo" / "samples.jsonl").unlink()
    atomic.write_jsonl(start(folder / "rae", "rae") / "restarts.jsonl", [rollout()])
    assert story() == (["Q", *synthesis, *restart], False)


def test_hostile_text_stays_text_and_nothing_is_loaded(tmp_path):
    folder = pipeline(tmp_path / "<img src=x>&", HOSTILE)
    report.main(["--run", str(folder), "--figure", str(tmp_path / "main.svg")])
    page = Page(folder / "report.html")
    assert {tag for tag, _ in page.tags} <= set(TAGS.split())
    assert not [n for _, names in page.tags for n in names if n.startswith("on") or n in ("src", "href")]
    assert not re.search(r'url\([^#]|href="[^#]|@import|https?:', re.sub(r"xmlns\S*=\S+", "", page.source))
    for place in ("Q", "sums", "given", "own", "draft", "remark", "dropped"):
        assert any(place + HOSTILE in text for text in page.texts), place
    tags = {node.tag.partition("}")[2] for node in ElementTree.parse(tmp_path / "main.svg").iter()}
    assert tags <= set(TAGS.split())


def checked(folder, counts):
    """So many wrong attempts that are rejected, and kept, and then so many right ones."""
    texts = [f"\\boxed{{{n}}}<|reflect|>{then}\\boxed{{2}}" for n in (1, 2) for then in ("<|explore|>", "")]
    rows = [
        {"answer": "2", "response": text} for text, n in zip(texts, counts, strict=True) for _ in range(n)
    ]
    evaluate.main(to_flags(responses=write_jsonl(folder / "sums.jsonl", rows), out=folder / "run"))
    return Page(report.write(folder / "run"))


@pytest.mark.parametrize(
    ("counts", "sentence"),
    [
        ((18, 2, 3, 27), "beat chance (p < 0.001): they reject 90% of wrong attempts, and 10% of right ones"),
        ((12, 8, 18, 12), "cannot be told from chance (p = 0.500)"),
        ((2, 18, 27, 3), "cannot be told from chance"),
        ((1, 0, 0, 1), "cannot be told from chance"),
        ((5, 1, 0, 0), "must have met both right and wrong"),
    ],
)
def test_the_checks_are_a_table_and_a_sentence(tmp_path, counts, sentence):
    texts = checked(tmp_path, counts).texts
    cells = texts[texts.index("kept") + 1 :][:6]
    assert cells == ["wrong", *map(str, counts[:2]), "right", *map(str, counts[2:])]
    assert any(sentence in text for text in texts)


def test_models_are_lines_against_tokens_and_a_search_is_a_point(tmp_path):
    evaluation(
        tmp_path / "evaluate" / "sft", right=2
    )  # the right answers have 10 and 11 tokens, of 13 at most
    evaluation(tmp_path / "search", right=3)
    atomic.write_json(tmp_path / "search" / "settings.json", {"method": "vote", "samples": 4})
    page = Page(report.write(tmp_path))
    svg = page.chart("Accuracy against tokens: sums")
    diamond = svg.findall(".//{*}g[@id='axes_1']//{*}use")[-1]
    curve, point = line(svg), (float(diamond.get("x")), float(diamond.get("y")))
    assert [round(y_values(svg)(y)) for _, y in [*curve[-3:], point]] == [0, 50, 50, 75]
    assert np.interp(np.log(11.5), np.log([8, 12]), [curve[-3][0], curve[-2][0]]) == pytest.approx(point[0])
    assert "vote (4)" in page.texts


def test_an_evaluation_from_before_the_checks_were_counted_opens(tmp_path):
    folder = evaluation(tmp_path / "run", levels=())
    stored = json.loads((folder / "results.json").read_text())["sums"]
    kept = "accuracy interval n mean_tokens pass_at wrong_to_right right_to_wrong cut_off no_box"
    atomic.write_json(
        folder / "results.json", {"sums": {key: stored[key] for key in [*kept.split(), "by_level"]}}
    )
    assert Page(report.write(folder)).headings == ["Accuracy by stage"]


def test_names_stay_text_in_an_ablations_tables(tmp_path):
    row = {"against": "a|b", "seed": 0, "data": "<b>_x_y\n# z", "accuracy": 0.5, "mean_tokens": 9}
    compare.write([row | {"arm": arm} for arm in ("a|b", "`<i>\\", "no_rae")], tmp_path)
    heading, _, *lines = (tmp_path / "results.md").read_text().splitlines()
    assert html.unescape(heading) == "### <b>_x_y # z" and not re.search(r"[<\\]", "".join([heading, *lines]))
    cells = [[html.unescape(cell.strip()) for cell in line.split("|")] for line in lines[2:]]
    assert [(each[1], each[6]) for each in cells] == [(arm, "a|b") for arm in ("a|b", "`<i>\\", "`no_rae`")]


def test_a_chart_shows_any_text_as_it_is_but_for_characters_that_xml_forbids():
    names = [r"$\frac{$", "_first", "数学 & <b>"]
    shown = charts.chart("a\0\ud800", {name: [Point(0, 1)] for name in names}, "x", "y", ["$1 or $2"])
    texts = {text.text for text in ElementTree.fromstring(shown.encode()).iterfind(".//{*}text")}
    assert {"a\ufffd\ufffd", "$1 or $2", *names} <= texts


def test_bars_and_intervals_stand_where_the_axis_says(tmp_path):
    svg = Page(report.write(pipeline(tmp_path))).chart("Accuracy on sums")
    value, bars = y_values(svg), sorted(drawn(svg, "patch"))
    assert [value(bar[2][1]) for bar in bars] == pytest.approx([25, 50, 100, 75], abs=0.1)
    assert [value(bar[0][1]) for bar in bars] == pytest.approx([0] * 4, abs=0.1)
    ends = [value(y) for _, y in drawn(svg, "LineCollection")[0]]
    assert ends == pytest.approx([4.56, 69.94], abs=0.1)  # Wilson, 1 of 4


def test_curves_pass_through_the_logged_values(tmp_path):
    svg = Page(report.write(ppo(tmp_path / "run"))).chart("PPO response length")
    assert [y_values(svg)(y) for _, y in line(svg)] == pytest.approx([10, 40, 90], abs=0.1)
    steps = {label.text: float(label.get("x", 0)) for label in svg.iterfind(".//{*}text")}
    assert [x for x, _ in line(svg)] == pytest.approx([steps["1"], steps["2"], steps["3"]])


def test_a_long_run_is_averaged_and_its_page_stays_small(tmp_path):
    folder = ppo(tmp_path / "run", steps=6000)
    long = rollout(step=6000) | {"response": "x" * 50_000 + "<|reflect|>y" * 2000 + "the end"}
    # A damaged row far from the end is never reached, because only the tail is read.
    atomic.write_text(folder / "samples.jsonl", ["{" * report.TAIL_BYTES + "\n", json.dumps(long) + "\n"])
    page = Page(report.write(folder))
    svg = page.chart("Reward and its parts")
    assert len(line(svg)) == charts.POINTS and "step (means of 100)" in page.texts
    assert y_values(svg)(line(svg)[-1][1]) == pytest.approx(5950.5, rel=0.002)
    assert "ythe end" in page.texts and "x" * 1000 not in page.source


def test_a_rollout_sets_its_prefix_apart_and_gives_the_rewards_parts(tmp_path):
    page = Page(report.write(ppo(tmp_path / "run")))
    assert re.search(
        r'class="prefix">.*given.*</div></div><div class="step"[^>]*><b>reflect</b>own', page.source
    )
    assert {"Reward +1.25: orm +0.75, bonus +0.50", "Step 1, from a wrong prefix"} <= set(page.texts)


@pytest.mark.parametrize("values", [[0.25, 0.5, -1.0], []], ids=["gae", "group"])
def test_a_rollout_shows_each_token_with_its_value_and_advantage(tmp_path, values):
    tokens = {"pieces": [HOSTILE, "<|explore|>", "\n"], "values": values, "advantages": [-2.0, 0.0, 1.5]}
    atomic.write_jsonl(ppo(tmp_path / "run") / "samples.jsonl", [rollout() | tokens])
    page = Page(report.write(tmp_path / "run"))
    shown = page.texts[page.texts.index(HOSTILE) :]
    expected = [HOSTILE, "+0.25", "-2.00", "<|explore|>", "+0.50", "+0.00", "↵", "-1.00", "+1.50"]
    expected = [text for at, text in enumerate(expected) if values or at % 3 != 1]
    assert shown[: len(expected)] == expected and {tag for tag, _ in page.tags} <= set(TAGS.split())
    inks = [names["style"] for _, names in page.tags if names.get("class") == "token"]
    assert answers.LOWERED in inks[0] and "/ 0.00" in inks[1] and answers.RAISED in inks[2]


def test_a_fourth_action_gets_its_own_label_and_colour(tmp_path, monkeypatch):
    monkeypatch.setattr(coat, "ACTIONS", (*coat.ACTIONS, "<|plan|>"))
    monkeypatch.setattr(coat, "ACTION_PATTERN", re.compile(f"({'|'.join(map(re.escape, coat.ACTIONS))})"))
    page = Page(report.write(ppo(tmp_path / "run", text="<|continue|>Go.<|plan|>Think.")))
    inks = {name: ink for ink, name in re.findall(r'--ink:(#\w+)"><b>(\w+)', page.source)}
    assert set(inks) == {"continue", "reflect", "explore", "plan"} and len(set(inks.values())) == 4


@pytest.mark.parametrize(
    ("make", "headings"),
    [
        (training, ["Supervised training"]),
        (lambda folder: training(folder, steps=1, rm_at_k=1.0), ["Supervised training"]),
        (lambda folder: ppo(folder, steps=1), ["Reinforcement learning: run", "Rollouts: run"]),
        (
            lambda f: evaluation(f, levels=()),
            ["Accuracy by stage", "Are the checks real?", "What the tokens buy"],
        ),
        (lambda folder: training(folder, steps=0), []),
        (lambda folder: start(folder, "evaluate"), []),
        (lambda folder: start(folder / "toy", "toy").parent, []),
        (lambda folder: training(folder / "toy").parent, ["Supervised training"]),
    ],
)
def test_each_kind_of_run_finished_or_not(tmp_path, make, headings):
    page = Page(report.write(make(tmp_path / "run")))
    assert page.headings == headings
    assert ("logged nothing yet" in page.source) == (not headings)


def test_torn_last_rows_are_left_out(tmp_path):
    folder = ppo(tmp_path / "run")
    for name in ("metrics.jsonl", "samples.jsonl"):
        (folder / name).write_text((folder / name).read_text() + '{"step": 4, "rew')
    assert len(line(Page(report.write(folder)).chart("PPO response length"))) == 3


def test_the_figure_stands_alone(tmp_path):
    page, figure = tmp_path / "a" / "page.html", tmp_path / "b" / "main.svg"
    report.main(["--run", str(pipeline(tmp_path / "run")), "--out", str(page), "--figure", str(figure)])
    root = ElementTree.parse(figure).getroot()
    titles = [title.text for title in root.findall(".//{*}title")]
    assert titles == ["Accuracy on sums", "PPO accuracy by start state", "PPO response length"]
    assert root[0].attrib == {"width": root.get("width"), "height": root.get("height"), "fill": "#fff"}
    assert page.exists() and not (tmp_path / "run" / "report.html").exists()


def test_watching_follows_the_run_until_interrupted(tmp_path, monkeypatch):
    folder, waits = training(tmp_path / "run", steps=0), []

    def sleep(seconds):
        if waits:
            raise KeyboardInterrupt
        waits.append(seconds)
        atomic.append_jsonl(folder / "metrics.jsonl", [{"step": 1, "loss": 2.0}])

    monkeypatch.setattr(report.time, "sleep", sleep)
    report.main(["--run", str(folder), "--watch", "2"])
    page = Page(folder / "report.html")
    assert waits == [2] and "Loss: run" in page.texts
    assert ("meta", {"http-equiv": "refresh", "content": "2"}) in page.tags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "missing --run"),
        ("--run empty", "holds no run"),
        ("--run absent", "holds no run"),
        ("--run sft/metrics.jsonl", "holds no run"),
        ("--run sft --out empty", "must be a file"),
        ("--run sft --figure main.svg", "has neither"),
        ("--run damaged", "not valid JSON"),
        ("--run sft ./sft", "twice"),
        ("--run sft absent", "holds no run"),
        ("--run sft --out x --figure x", "where the page goes"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    training(tmp_path / "sft")
    (start(tmp_path / "damaged", "sft") / "metrics.jsonl").write_text("{\n")
    with pytest.raises(SystemExit) as stopped:
        report.main(flags.split())
    error = capsys.readouterr().err
    assert stopped.value.code == 2 and message in error and error.count("\n") == 1


@pytest.mark.parametrize("flag", ["--out", "--figure"])
@pytest.mark.parametrize("content", ['{"problem": "?"}\n', "<!doctype html>\n<title>Mine</title>", "<svg/>"])
def test_a_file_that_the_report_did_not_write_is_kept(tmp_path, capsys, flag, content):
    (mine := tmp_path / "keep").write_text(content)
    with pytest.raises(SystemExit) as stopped:
        report.main(["--run", str(ppo(tmp_path / "run")), flag, str(mine)])
    assert stopped.value.code == 2 and "did not write it" in capsys.readouterr().err
    assert mine.read_text() == content


def test_its_own_page_and_figure_are_replaced(tmp_path):
    (tmp_path / "main.svg").write_text(  # as version 0.3.0 began a figure
        '<svg xmlns="http://www.w3.org/2000/svg" width="916" height="266" viewBox="0 0 916 266" '
        'font-family="Helvetica,Arial,sans-serif" font-size="11" fill="#222" role="img">\n</svg>\n'
    )
    settings = report.Settings(run=(str(ppo(tmp_path / "run")),), figure=str(tmp_path / "main.svg"))
    report.report(settings)
    before = (tmp_path / "main.svg").read_text()
    atomic.append_jsonl(tmp_path / "run" / "metrics.jsonl", [{"step": 9, "reward": 0, "mean_tokens": 1}])
    report.report(settings)
    assert (tmp_path / "main.svg").read_text() != before
    assert "logged 4 steps" in (tmp_path / "run" / "report.html").read_text()


def test_an_ablations_curve_is_the_mean_of_the_seeds_inside_a_band_of_their_range(tmp_path):
    def row(seed, level, steps):
        curve = [[step, level + 0.1 * (step % 2)] for step in range(1, steps + 1)]
        figures = {"accuracy": 0.5, "mean_tokens": 9, "curves": {"accuracy_plain": curve}}
        return {"arm": "full", "against": "", "seed": seed, "data": "d"} | figures

    rows = [row(0, 0.15, 40), row(1, 0.25, 40), row(2, 0.65, 30)]  # windows of 2 steps, up to step 30
    compare.write(rows, tmp_path)
    svg = ElementTree.parse(tmp_path / "curves.svg").getroot()
    assert [y_values(svg)(y) for _, y in line(svg)] == pytest.approx([40] * 15, abs=0.01)
    band = svg.find(".//{*}g[@id='FillBetweenPolyCollection_1']")
    shift = float(band.find(".//{*}use").get("y"))
    heights = re.findall(r"[-\d.]+", band.find(".//{*}path").get("d"))[1::2]
    assert {round(y_values(svg)(shift + float(y))) for y in heights} == {20, 70}


# Several runs


def test_runs_share_their_plots_and_show_the_settings_that_differ(tmp_path):
    a, b = ppo(tmp_path / "a" / "ppo"), ppo(tmp_path / HOSTILE.replace("/", "") / "ppo", steps=2)
    for folder, lr, content in ((a, 0.5, "x"), (b, HOSTILE, "y")):
        stored = {
            "script": "ppo",
            "out": str(folder),
            "lr": lr,
            "seed": 1,
            "data": "d",
            "inputs": {"data": content},
        }
        atomic.write_json(folder / "settings.json", stored)
    report.main(["--run", str(a), str(b), "--figure", str(tmp_path / "main.svg")])
    page = Page(a / "comparison.html")
    assert page.headings == ["Settings that differ", "Training: ppo"]
    assert re.findall("<td>ppo</td><td>(.*?)</td><td>(.*?)</td>", page.source) == [
        ("lr", "0.5"),
        ("data", "&quot;d&quot;, content x"),
    ]
    svg = page.chart("Response length")
    heights = [[round(y_values(svg)(y)) for _, y in curve] for curve in drawn(svg, "line2d")]
    assert heights == [[10, 40, 90], [10, 40]]
    assert "a" in page.texts and {tag for tag, _ in page.tags} <= set(TAGS.split())
    assert "Accuracy from problems" in (tmp_path / "main.svg").read_text()


def test_evaluations_are_paired_by_problem_not_by_place(tmp_path, capsys):
    a, b = evaluation(tmp_path / "a", 1, HOSTILE), evaluation(tmp_path / "b", 3, HOSTILE, data="renamed")
    rows = list(atomic.read_log(b / "responses.jsonl"))
    atomic.write_jsonl(b / "responses.jsonl", [rows[0] | {"problem": "only here"}, *reversed(rows)])
    capsys.readouterr()
    report.main(["--run", str(a), str(b)])
    assert capsys.readouterr().out.splitlines()[1].split()[:7] == [
        "sums",
        "a",
        "b",
        "4",
        "25.0%",
        "75.0%",
        "+50.0",
    ]
    page = Page(a / "comparison.html")
    lists = re.findall("<summary>(.*?)</summary>(.*?)</details>", page.source, re.S)
    assert {title: re.findall(r"Q\d", body) for title, body in lists} == {
        "b does better: 2": ["Q1", "Q2"],
        "a does better: 0": [],
        "Both fail equally often: 1": ["Q3"],
    }
    assert {tag for tag, _ in page.tags} <= set(TAGS.split())


def test_a_file_whose_problems_also_occur_in_another_is_still_compared(tmp_path):
    for name, in_part in (("a", 0), ("b", 2)):
        rows = [("whole", "Q1", 2), ("whole", "Q2", 0), ("part", "Q1", in_part)]
        graded = [{"data": d, "problem": q, "answer": "2", "response": f"\\boxed{{{n}}}"} for d, q, n in rows]
        atomic.write_jsonl(source := tmp_path / f"{name}.jsonl", graded)
        evaluate.main(to_flags(responses=source, out=tmp_path / name))
    paired = versus.pairings([report.read_run(tmp_path / name) for name in "ab"])
    assert [
        [each.row()[key] for key in ("data", "problems", "accuracy of A", "of B")] for each in paired
    ] == [
        ["whole", "2", "50.0%", "50.0%"],
        ["part", "1", "0.0%", "100.0%"],
    ]


def test_pipelines_are_paired_model_by_model_and_other_problems_not_at_all(tmp_path):
    a, b, c = (pipeline(tmp_path / name, text) for name, text in (("a", ""), ("b", ""), ("c", "other")))
    paired = versus.pairings([report.read_run(folder) for folder in (a, b, c)])
    assert [pairing.names for pairing in paired] == [(f"a/{m}", f"b/{m}") for m in ("base", "sft", "ppo")]
    report.main(["--run", str(a), str(c)])
    page = Page(a / "comparison.html")
    assert "No evaluation shares a problem" in page.source and "Training: sft" in page.headings


@pytest.mark.parametrize(("problems", "samples", "gain"), [(10, 1, 0.3), (200, 1, 0.05), (60, 8, 0.1)])
def test_the_paired_interval_covers_the_true_difference(problems, samples, gain):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        ease = rng.uniform(0, 1 - gain, problems)
        first, second = ((rng.binomial(samples, p) / samples).tolist() for p in (ease, ease + gain))
        _, low, high = versus.paired_difference(first, second)
        covered.append(low <= gain <= high)
    assert 0.92 <= np.mean(covered) < 1


def test_the_paired_interval_is_bonett_and_prices_on_a_table_of_counts():
    wins, losses, n = 16, 6, 100
    first, second = [0] * wins + [1] * (n - wins), [1] * (n - losses) + [0] * losses
    won, lost = (wins + 1) / (n + 2), (losses + 1) / (n + 2)
    radius = 1.96 * ((won + lost - (won - lost) ** 2) / (n + 2)) ** 0.5
    expected = (0.1, won - lost - radius, won - lost + radius)
    assert versus.paired_difference(first, second) == pytest.approx(expected, abs=1e-5)
