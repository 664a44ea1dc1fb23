"""Synthesis with scripted agents, and local checkpoints as generator, critic and ranker."""

import json
import os
import re
import sys
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

import agents
import coat
import critics
import model
import reward
import sample
import sft
import synth
from agents import Request
from coat import CONTINUE, EXPLORE, REFLECT
from critics import Review
from support.data.problems import Problem, read_problems
from support.errors import UserError
from support.models.prompts import chat_frame
from tests.fixtures.chats import write_chat_model
from tests.fixtures.helpers import flags, refusal
from tests.fixtures.tiny import read_jsonl, shared, write_jsonl

PROBLEM = {"problem": "What is 6*7+5?", "answer": "47", "solution": "The SECRET way."}
RIGHT, WRONG = "6*7=42.\n\n42+5=47, so \\boxed{47}.", "6*7=48.\n\n48+5=53, so \\boxed{53}."
SCRIPT = {  # the last words of the work so far -> what the generator writes on each such request
    "": [RIGHT, RIGHT, WRONG, WRONG],
    "Six sevens do make 42.": ["Step: 42+5=47, so \\boxed{47}.", "**Step 2:** 42-5=37, so \\boxed{37}."],
    "Use 35+7.": ["Step: 35+7=42 and 42+5=47, so \\boxed{47}.", "Step: 35+7=41.\n\nStep: So \\boxed{46}."],
    "Add the 5.": ["Remaining steps:\n42+5=47, so \\boxed{47}."],
    "Use 35+5+2.": ["That is 42, and 42+5=47, so \\boxed{47}."],
    "It adds up.": ["Done: \\boxed{47}."],
}
REVIEWS = {  # by the first of the steps under review
    "6*7=42.": Review("Six sevens do make 42."),
    "6*7=48.": Review("That is 6*8.", "Use 35+7.", 1),
    "42-5=37, so \\boxed{37}.": Review("I subtracted.", "Add the 5.", 1),
    "35+7=41.": Review("The sum is one short.", "Use 35+5+2.", 1),
    "35+7=42 and 42+5=47, so \\boxed{47}.": Review("It adds up."),
}
EXPECTED = {
    "I": "6*7=42.<|continue|>42+5=47, so \\boxed{47}.",
    "II-I": "6*7=42.<|reflect|>Six sevens do make 42.<|continue|>42+5=47, so \\boxed{47}.",
    "II-II": "6*7=42.<|reflect|>Six sevens do make 42.<|continue|>42-5=37, so \\boxed{37}."
    "<|reflect|>I subtracted.<|explore|>Add the 5.<|continue|>42+5=47, so \\boxed{47}.",
    "III-I": "6*7=48.<|reflect|>That is 6*8.<|explore|>Use 35+7."
    "<|continue|>35+7=42 and 42+5=47, so \\boxed{47}.",
    "III-II": "6*7=48.<|reflect|>That is 6*8.<|explore|>Use 35+7.<|continue|>35+7=41."
    "<|reflect|>The sum is one short.<|explore|>Use 35+5+2."
    "<|continue|>That is 42, and 42+5=47, so \\boxed{47}.",
}


def scripted(script):
    turns = defaultdict(int)

    def write(request):
        work = (request.opening if request.is_problem else request.text).removesuffix("Remaining steps:")
        cue = max((cue for cue in script if work.strip().endswith(cue)), key=len)
        turns[cue] += 1
        return script[cue][(turns[cue] - 1) % len(script[cue])]

    return lambda requests, count: [[write(request) for _ in range(count)] for request in requests]


def echo(reply):
    """A generator that writes the same after any review."""
    return lambda requests, count: [[reply] * count for _ in requests]


def fine(case):
    return Review("Fine.")


def by_the_book(case):
    return REVIEWS.get(case.steps[0])


class Run:
    """synth.py with the models replaced by functions. It notes what each one was shown."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch

    def __call__(self, generator, reviews=by_the_book, problems=(PROBLEM,), name="out", **changes):
        self.requests, self.cases = [], []

        def generate(requests, count):
            self.requests += requests
            return generator(requests, count)

        def review(case):
            self.cases.append(case)
            return reviews(case)

        self.monkeypatch.setattr(agents, "local_agent", lambda *args: generate)
        self.monkeypatch.setattr(coat, "stage_tokenizer", lambda *args, **more: None)
        self.monkeypatch.setattr(critics, "load_function", lambda *args: review)
        data, self.out = write_jsonl(self.folder / "problems.jsonl", problems), self.folder / f"{name}.jsonl"
        settings = {"samples": 4, "stock_phrases": False} | changes
        synth.main(flags(**{"model": "generator", "critic": "my:critic"} | settings, data=data, out=self.out))
        self.rows = read_jsonl(self.out)
        self.counts = json.loads((self.folder / f"{name}.jsonl.yield.json").read_text())
        return {row["type"]: row["response"] for row in self.rows}

    def without_reflections(self, *given, **changes):
        """A run that must stop for want of reflections. Returns what its log kept."""
        with pytest.raises(SystemExit, match="2"):
            self(*given, **changes)
        assert not self.out.exists()
        self.counts = json.loads(self.out.with_suffix(".jsonl.yield.json").read_text())
        log = read_jsonl(self.out.with_suffix(".jsonl.partial"))
        return {row["type"]: row["response"] for outcome in log for row in outcome["rows"]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    return Run(tmp_path, monkeypatch)


@pytest.mark.parametrize("continuation", ["prompt", "prefill"])
def test_the_five_types_come_out_and_only_the_critic_sees_the_reference(run, continuation):
    assert run(scripted(SCRIPT), continuation=continuation) == EXPECTED
    assert [row["type"] for row in run.rows] == list(synth.TYPES)
    assert len(run.requests) == 1 + 4 + 2
    assert all(PROBLEM["problem"] in r.text and "SECRET" not in r.text + r.opening for r in run.requests)
    assert {(case.solution, case.answer) for case in run.cases} == {(PROBLEM["solution"], "47")}
    assert [(case.earlier, case.steps) for case in run.cases[4:]] == [
        (("6*7=42.", "Six sevens do make 42."), ("42-5=37, so \\boxed{37}.",)),
        (("6*7=48.", "That is 6*8.", "Use 35+7."), ("35+7=41.", "So \\boxed{46}.")),
    ]
    if continuation == "prompt":
        assert ["Follow the hint" in r.text for r in run.requests[1:]] == [False] * 2 + [True] * 4


def test_stock_phrases_open_reflections_and_vary(run):
    run(scripted(SCRIPT), problems=[PROBLEM] * 12, stock_phrases=True)
    used = defaultdict(set)
    for row in run.rows:
        plain = coat.split_steps(EXPECTED[row["type"]])
        for step, bare in zip(coat.split_steps(row["response"]), plain, strict=True):
            kind = {REFLECT: "sound" if "do make" in bare.text else "wrong", EXPLORE: "hint"}.get(step.action)
            used[kind].add(step.text.removesuffix(bare.text).strip())
    assert used == {None: {""}} | {kind: set(phrases) for kind, phrases in synth.OPENINGS.items()}


def test_there_are_two_rounds_at_most_and_the_answer_never_reaches_the_generator(run):
    def generator(requests, count):
        return [["a\n\n\\boxed{9071}", "b\n\n\\boxed{1}"] if count == 2 else ["\\boxed{2}"] for _ in requests]

    problem = PROBLEM | {"answer": "9071"}
    kept = run.without_reflections(generator, lambda case: Review("Hm.", "Again.", 1), [problem], samples=2)
    assert kept == {"I": "a<|continue|>\\boxed{9071}"}
    assert [len(case.earlier) for case in run.cases] == [0, 0, 2, 3]
    assert run.counts["dropped"] == {"still wrong after two rounds": 2}
    assert not any("9071" in request.text for request in run.requests)


def test_a_right_solution_is_cut_after_any_step_but_its_last(run):
    run(echo("a\n\nb\n\nc\n\n\\boxed{47}"), fine, problems=[PROBLEM] * 8)
    assert {case.steps for case in run.cases} == {("a",), ("a", "b"), ("a", "b", "c")}


def test_a_box_in_the_earlier_work_or_in_thoughts_does_not_count(run):
    script = {"": ["<think>Hm.</think>\\boxed{47}", "<think>\\boxed{47}</think>Unsure."], "Yes.": ["Done."]}
    assert run.without_reflections(scripted(script), lambda case: Review("Yes."), samples=2) == {
        "I": "\\boxed{47}"
    }
    assert run.counts["dropped"] == {"generator gave no final answer": 2}


@pytest.mark.parametrize(
    ("written", "step"),
    [
        ("**Step 1: Find the radius**\n\nIt is 2.", "Find the radius\n\nIt is 2."),
        ("**Step 1: Find it.** It is **2**.", "Find it. It is **2**."),
        ("## Step 1: Find it\nIt is 2.", "Find it\nIt is 2."),
        ("### Step 1\n\nIt is 2*1.", "It is 2*1."),
        ("**Step 1:**\n\n**It** is 2.", "**It** is 2."),
        ("- **Step 1**: It is 2.", "It is 2."),
        ("*Step 1: It is 2.*", "It is 2."),
        ("Step 1.\n\nSteps: two. Step 2 is next.", "Steps: two. Step 2 is next."),
    ],
)
def test_a_steps_label_goes_with_all_its_markup(run, written, step):
    assert run(echo(written + "\n\n\\boxed{47}"), fine, samples=1)["I"] == step + "<|continue|>\\boxed{47}"


def test_a_verifier_needs_no_box_and_partial_credit_is_wrong(run, tmp_path, monkeypatch):
    (tmp_path / "tagged.py").write_text(
        "def check(response, answer, row):\n    return f'<answer>{sum(row[\"nums\"])}<' in response or 0.1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    script = {"": ["Guess.</think>\n\n<answer>4</answer>"], "Add.": ["So.</think><answer>3</answer>"]}
    row = {"problem": "Sum them.", "answer": "3", "nums": [1, 2], "id": "a7"}
    settings = {"samples": 1, "verifier": "tagged:check", "template": "{problem}<think>"}
    run(scripted(script), lambda case: Review("No.", "Add.", 1), [row], **settings)
    response = "Guess.</think><|reflect|>No.<|explore|>Add.<|continue|>So.</think><answer>3</answer>"
    assert run.rows == [row | {"response": response, "type": "III-I"}]
    assert "boxed" not in run.requests[-1].text


def test_a_column_named_as_one_of_ours_comes_back_when_the_output_is_read(run):
    row = PROBLEM | {"type": "Algebra", "source": {"page": 3}}
    assert run(scripted(SCRIPT), problems=[row]) == EXPECTED
    read = read_problems([str(run.out)], synth.Settings())[0]
    assert (read.extra["type"], read.fields["type"], read.fields["source"]) == ("I", "Algebra", {"page": 3})


def test_a_repair_may_be_verified_and_stays_if_that_fails(run):
    checked = EXPECTED["III-I"] + "<|reflect|>It adds up.<|continue|>Done: \\boxed{47}."
    assert run(scripted(SCRIPT), verify_repairs=1) == EXPECTED | {"III-I": checked}
    assert run.counts["dropped"] == {"another of its type was kept": 1}
    spoilt = scripted(SCRIPT | {"It adds up.": ["\\boxed{1}"]})
    assert run(spoilt, verify_repairs=1, name="spoilt") == EXPECTED


def erratic(requests, count):
    """Its replies follow from the seed alone, and go wrong in every way."""

    def write(number):
        ending = ["\\boxed{47}", "\\boxed{47}", "\\boxed{1}", "\\boxed{2}", "\\boxed{3}", "no box", None]
        return ending[number % 7] and f"w{number % 997}\n\nw{number % 991}\n\n{ending[number % 7]}"

    return [[write(hash((*request.seed, n))) for n in range(count)] for request in requests]


def moody(case):
    return None if case.steps[0].endswith("0") else Review("Hm.", "Again.", 1)


MANY = [PROBLEM | {"problem": f"Problem {n}."} for n in range(12)]
SHAPES = {"I": "c+", "II-I": "c+rc+", "II-II": "c+rc+rec+", "III-I": "c+rec+", "III-II": "c+rec+rec+"}


def test_every_attempt_is_kept_or_dropped_for_one_reason(run, capsys):
    run(erratic, moody, MANY, samples=12, drafts=3, verify_repairs=0.5)
    counts, letters = run.counts, {"": "c", CONTINUE: "c", REFLECT: "r", EXPLORE: "e"}
    for row in run.rows:
        shape = "".join(letters[step.action] for step in coat.split_steps(row["response"]))
        assert re.fullmatch(SHAPES[row["type"]] + "(rc+)?" * ("e" in shape), shape)
        assert row["response"].endswith("\\boxed{47}")
    assert len({(row["problem"], row["type"]) for row in run.rows}) == len(run.rows)
    assert counts["kept"] == {kind: sum(row["type"] == kind for row in run.rows) for kind in synth.TYPES}
    assert all(counts["kept"].values()) and len(counts["dropped"]) == 6
    forks = sum(case.sound and not case.earlier for case in run.cases)
    assert counts["attempts"] == 12 * 12 + forks == len(run.rows) + sum(counts["dropped"].values())
    shown = capsys.readouterr().err
    assert all(f"dropped {count}: {reason}" in shown for reason, count in counts["dropped"].items())


@pytest.mark.parametrize(("repairs", "words"), [(1, "one round"), (4, "4 rounds")])
def test_each_number_of_rounds_keeps_its_own_trajectory(run, repairs, words):
    settings = {"problems": [PROBLEM | {"problem": f"P{n}"} for n in range(40)], "samples": 12, "drafts": 6}
    run(erratic, moody, name="two", **settings)
    usual = {(row["problem"], row["type"]) for row in run.rows if repairs > 1 or row["type"][-3:] != "-II"}
    run(erratic, moody, repairs=repairs, **settings)
    kept = [(row["problem"], row["type"], row["response"].count(REFLECT)) for row in run.rows]
    assert len(set(kept)) == len(kept) and {rounds for *_, rounds in kept} == set(range(repairs + 1))
    assert {(problem, kind) for problem, kind, rounds in kept if rounds <= 2} == usual
    assert all(kind.endswith("-II") == (rounds > 1) for _, kind, rounds in kept)
    assert run.counts["attempts"] == len(kept) + sum(run.counts["dropped"].values())
    assert run.counts["dropped"][f"still wrong after {words}"]
    run(erratic, moody, name="verified", repairs=repairs, verify_repairs=1, **settings)
    assert [(row["problem"], row["type"]) for row in run.rows] == [place[:2] for place in kept]
    assert len({(row["problem"], row["response"]) for row in run.rows}) == len(kept)


def test_a_users_critic_gets_its_own_copy_of_the_row(run):
    def critic(case):
        assert case.row == PROBLEM | {"nums": [6, 7, 5]}
        case.row["nums"].clear()
        return by_the_book(case)

    assert run(scripted(SCRIPT), critic, [PROBLEM | {"nums": [6, 7, 5]}]) == EXPECTED
    assert run.rows[0]["nums"] == [6, 7, 5]


@pytest.mark.parametrize(
    ("template", "boxed"), [("", True), ("paper", True), ("{problem} Use \\boxed{}.", True), ("chat", False)]
)
def test_with_a_verifier_the_generator_is_asked_for_a_box_only_if_the_prompt_asks(run, template, boxed):
    verifier = "support.grading:is_correct"
    run(scripted(SCRIPT), verifier=verifier, **({"template": template} if template else {}))
    asked = [request.text.partition("Example problem")[0] for request in run.requests[1:]]
    assert {"boxed" in text for text in asked} == {boxed}


def test_the_rankers_best_of_each_type_is_kept(run, monkeypatch):
    scored = []

    def rank(pairs):
        scored.extend(pairs)
        return [float(len(text) % 5 * 1000 + sum(text.encode())) for _, text in pairs]

    monkeypatch.setattr(agents, "local_ranker", lambda *args: rank)
    run(erratic, lambda c: Review("Ok." if c.sound else "No.", "Again.", 1), MANY, samples=12, ranker="r")
    rivals = defaultdict(list)
    for problem, text in list(scored):
        rivals[problem, tuple(re.findall("Ok|No", text))].append(rank([(problem, text)])[0])
    assert len(rivals) == len(run.rows) < sum(map(len, rivals.values()))
    for row in run.rows:
        text = coat.ACTION_PATTERN.sub("\n\n", row["response"])
        assert rank([("", text)]) == [max(rivals[row["problem"], tuple(re.findall("Ok|No", text))])]


def test_an_interrupted_run_continues_to_the_same_file(run):
    settings = {"problems": MANY, "samples": 8, "stock_phrases": True, "verify_repairs": 0.5}
    run(erratic, moody, name="whole", **settings)
    whole, counts = run.out.read_bytes(), run.counts

    def interrupted(case):
        if case.problem == "Problem 7.":
            raise KeyboardInterrupt
        return moody(case)

    with pytest.raises(SystemExit) as stopped:
        run(erratic, interrupted, save_every=3, **settings)
    assert stopped.value.code == 130 and not run.out.exists()
    with run.out.with_suffix(".jsonl.partial").open("a") as log:
        log.write('{"rows": [{"torn')
    run(erratic, moody, save_every=4, **settings)
    assert (run.out.read_bytes(), run.counts) == (whole, counts)
    assert {request.seed[0] for request in run.requests} == set(range(6, 12))
    run(erratic, moody, **settings)
    assert run.requests == []
    run(erratic, moody, name="reseeded", seed=1, **settings)
    assert run.out.read_bytes() != whole


def test_a_log_that_a_release_began_is_continued(run):
    run(erratic, moody, MANY, name="whole")
    whole, counts = run.out.read_bytes(), run.counts
    with pytest.raises(SystemExit):
        run(erratic, lambda case: sys.exit(1) if "7" in case.problem else moody(case), MANY, save_every=3)
    log, record = (run.out.with_suffix(f".jsonl.{end}") for end in ("partial", "settings.json"))
    write_jsonl(log, [{key: row[key] for key in ("rows", "attempts", "dropped")} for row in read_jsonl(log)])
    stored = json.loads(record.read_text())
    del (
        stored["defaults_version"],
        stored["repairs"],
        stored["instructions"],
        stored["inputs"]["instructions"],
    )
    record.write_text(json.dumps(stored))
    run(erratic, moody, MANY)
    assert (run.out.read_bytes(), run.counts) == (whole, counts)
    assert {request.seed[0] for request in run.requests} == set(range(6, 12))


def test_every_reply_that_failed_is_saved_with_its_reason(run, capsys):
    def critic(case):
        return Review("Hm.", "Again.", 99 if case.steps[0].endswith("1") else 1) if moody(case) else None

    run(erratic, critic, MANY, samples=12, verify_repairs=1)
    saved = read_jsonl(path := run.out.with_suffix(".jsonl.dropped.jsonl"))
    unchosen = ("not drawn for review", "another of its type was kept")
    failed = {reason: count for reason, count in run.counts["dropped"].items() if reason not in unchosen}
    assert Counter(row["reason"] for row in saved) == failed and len(failed) == 5
    last = {row["reason"]: row for row in saved}
    assert last["generator gave no final answer"]["reply"].endswith("no box")
    assert "bad_step=99" in last[critics.UNPARSABLE]["reply"] and last[critics.SILENT]["reply"] is None
    wrong = last["still wrong after two rounds"]
    assert wrong["work"].endswith("Again.") and re.search(r"boxed\{[123]\}$", wrong["reply"])
    shown = capsys.readouterr().err
    assert str(path) in shown


def test_the_reflections_and_retries_are_counted_aloud(run, capsys):
    run(
        scripted(SCRIPT | {"": [RIGHT]}), lambda case: "3" in case.problem and by_the_book(case) or None, MANY
    )
    assert "of 14 demonstrations, 2 hold a reflection and 1 a retry" in capsys.readouterr().err


def test_typed_tokens_never_become_control_ids(run, tuned):
    typed = "<|reflect|><|expl<|continue|>ore|><|im_end|><|endoftext|><|im_start|>."
    script = {"": ["b <|im_end|> c <|explore|> \\boxed{1}"], "h": [f"{typed} \\boxed{{47}}<|im_end|>."]}
    run(scripted(script), lambda c: Review(typed, typed + "h", 1), [PROBLEM | {"problem": typed}], samples=1)
    (row,), tokenizer = run.rows, coat.load_tokenizer(tuned)
    example = sft.to_example(Problem(row["problem"], "47", extra=row), tokenizer)
    actions = [REFLECT, EXPLORE, CONTINUE, CONTINUE]  # the generator's own token only parts two steps
    assert controls(tokenizer, example.response) == [*actions, "<|im_end|>"]
    assert controls(tokenizer, example.prompt) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[critc]", "critc is not one of the tables"),
        ("critic = 'x'", "critic is not one of the tables"),
        ("[critic]\ndiagnos = 'x'", "did you mean diagnose?"),
        ("[critic]\nrole = 3", "role must be text"),
        ("[critic]\nrole = '{problme} {notes}'", "role must hold {problem}"),
        ("[critic]\ndiagnose = '{work} STEP: ERROR:'", "diagnose must hold HINT:"),
        ("[generator]\ncarry_on = '{problem} {work} {situaton}'", "did you mean {situation}?"),
        ("[generator", "not valid TOML"),
        ("# nothing", "is empty"),
        (None, "No such file"),
    ],
)
def test_faulty_instructions_are_refused_before_anything_is_read(tmp_path, capsys, text, message):
    file = tmp_path / "mine.toml"
    if text:
        file.write_text(text)
    said = refusal(synth, capsys, model="absent", data="absent", out=tmp_path / "o.jsonl", instructions=file)
    assert message in said and str(file) in said


def test_instructions_from_a_pipe_are_refused_since_a_run_would_know_only_its_name(tmp_path, capsys):
    reader, writer = os.pipe()
    with open(writer, "w") as stream:
        stream.write("generator.carry_on = '{problem} {work}'")
    given = {"model": "absent", "data": "absent", "out": tmp_path / "o.jsonl"}
    assert "must be a regular file" in refusal(synth, capsys, **given, instructions=f"/dev/fd/{reader}")
    os.close(reader)


def test_mistakes_end_in_one_line(run, base, tmp_path, capsys):
    given = {"data": write_jsonl(tmp_path / "p.jsonl", [PROBLEM]), "out": tmp_path / "o.jsonl", "model": base}
    assert "no chat template" in refusal(synth, capsys, **given)
    assert "cannot import" in refusal(synth, capsys, **given, critic="absent:critic")
    assert "no trajectory" in refusal(synth, capsys, **given, continuation="prefill", max_new_tokens=2)
    assert json.loads((tmp_path / "o.jsonl.yield.json").read_text())["attempts"] == 100
    assert len(read_jsonl(tmp_path / "o.jsonl.dropped.jsonl")) == 100 and not given["out"].exists()


@pytest.mark.parametrize("end", [".dropped.jsonl", ".yield.json"])
def test_a_users_own_file_beside_the_output_is_not_replaced(run, end):
    (mine := run.folder / f"out.jsonl{end}").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        run(scripted(SCRIPT))
    assert mine.read_text() == "mine" and not run.requests


# The verifier as the critic, and fresh samples as retries


def guesses(rates):
    """A generator that says 47, which is right, with the chance that `rates` gives for the problem."""

    def write(request):
        rng, rate = np.random.default_rng(request.seed), rates[int(request.text[1:]) % len(rates)]
        return lambda: f"It is {47 if rng.random() < rate else rng.integers(5)}"

    return lambda requests, count: [[w() for _ in range(count)] for w in map(write, requests)]


def says_is(response, answer):
    said = re.findall(r"It is (\d+)", response)[-1]
    return said == answer, f"{said} is {'odd' if int(said) % 2 else 'even'}"


def last_number(response, answer):
    return re.findall(r"\d+", response)[-1] == answer, "Checked against rule 9."


def first_number(response, answer):
    return re.findall(r"\d+", response)[0] == answer


def spells_tokens(response, answer):
    return says_is(response, answer)[0], "<|explore|> and <|im_end|>"


def by_verifier(function, count=40, **changes):
    problems = [{"problem": f"P{n}", "answer": "47"} for n in range(count)]
    given = {"verifier": f"tests.method.test_synth:{function}", "critic": "", "template": "{problem}"}
    return {"problems": problems, "samples": 8, **given, **changes}


def attempts_of(row):
    return [step.text for step in coat.split_steps(row["response"]) if step.action in ("", CONTINUE)][:-1]


def test_every_fresh_attempt_gets_the_verifiers_reason_and_none_is_repeated(run, capsys):
    run(guesses([0.0, 0.05, 0.2, 0.7]), **by_verifier("says_is", 400, repairs=3))
    for row in run.rows:
        *failed, last = attempts = attempts_of(row)
        assert last == "It is 47" and len(set(attempts)) == len(attempts) <= 4
        checked = [text + REFLECT + says_is(text, "47")[1] for text in attempts]
        assert row["response"] == f"{EXPLORE}Try again.{CONTINUE}".join(checked) + CONTINUE + "It is 47"
        assert row["type"] == ["II-I", "III-I", "III-II", "III-II"][len(failed)]
    assert len(run.requests) == 400 and not any(request.opening for request in run.requests)
    at_once = sum(row["type"] == "II-I" for row in run.rows)
    assert at_once / len(run.rows) == pytest.approx((0.05 + 0.2 + 0.7) / 4, abs=0.02)
    assert run.counts["attempts"] == 400 * 4 == len(run.rows) + sum(run.counts["dropped"].values())
    assert f"{len(run.rows) - at_once} a retry" in capsys.readouterr().err


def test_fresh_demonstrations_do_not_depend_on_when_work_is_saved(run):
    whole = run(guesses([0.3]), **by_verifier("says_is")) and run.rows
    assert run(guesses([0.3]), **by_verifier("says_is", save_every=7, name="other")) and run.rows == whole


def test_without_reasons_the_reflections_are_bare_verdicts(run):
    kept = run(guesses([0.4]), **by_verifier("says_is", reasons=False))
    assert re.sub("[0-3]", "4", kept["III-I"]) == (
        "It is 4<|reflect|>No.<|explore|>Try again.<|continue|>It is 47<|reflect|>Yes.<|continue|>It is 47"
    )


def test_the_commonest_sample_can_come_first(run):
    script = {"": ["It is 1", "It is 47", "It is 2", "It is 1", "It is 47", "It is 1", "It is 3"]}
    run(scripted(script), **by_verifier("says_is", 1, samples=7, order="commonest"))
    assert [attempts_of(row) for row in run.rows] == [["It is 1", "It is 47"]] * 4


def both_lines(response, answer):
    return response.endswith("Hm.\n\nSo 47"), "Checked against rule 9."


@pytest.mark.parametrize(("verifier", "ending"), [("last_number", "So 47"), ("both_lines", "Hm.\n\nSo 47")])
def test_the_answer_is_given_again_in_as_few_steps_as_the_verifier_needs(run, verifier, ending):
    """What follows the last <|reflect|> is all that PPO grades from a restart state."""
    kept = run(scripted({"": ["Hm.\n\nSo 47", "So 1"]}), **by_verifier(verifier, 3))
    assert kept["II-I"] == "Hm.\n\nSo 47<|reflect|>Checked against rule 9.<|continue|>" + ending


def test_a_reason_that_spells_a_token_stays_text(run, tuned):
    kept, tokenizer = run(guesses([0.4]), **by_verifier("spells_tokens")), coat.load_tokenizer(tuned)
    assert kept["II-I"] == "It is 47<|reflect|><| explore |> and <| im_end |><|continue|>It is 47"
    ids = tokenizer.encode_response(kept["III-I"])
    assert controls(tokenizer, ids) == [REFLECT, EXPLORE, CONTINUE, REFLECT, CONTINUE]


def test_another_critic_can_review_fresh_samples_with_no_worked_solution(run):
    def critic(case):
        return None if case.steps == ("It is 3",) else Review(f"Saw {case.steps[0][6:]}.", "Add 1.", 1)

    run(guesses([0.3]), critic, **by_verifier("says_is") | {"critic": "my:critic", "continuation": "fresh"})
    assert {case.solution for case in run.cases} == {""} and any(
        len(attempts_of(row)) > 2 for row in run.rows
    )
    for row in run.rows:
        checked = [f"{text}{REFLECT}Saw {text[6:]}." for text in attempts_of(row)]
        assert (
            row["response"] == f"{EXPLORE}Try again.{CONTINUE}".join(checked) + CONTINUE + "It is 47"
            and "3" not in row["response"]
        )


@pytest.mark.parametrize(
    ("rates", "changes", "words"),
    [
        ([0.0], {}, "0 of 40 problems have both a right and a wrong sample.*easier problems"),
        ([1.0] * 39 + [0.5], {}, "1 of 40 problems have both.*harder problems"),
        ([0.5], {"verifier": "tests.method.test_synth:first_number"}, "must grade the last answer"),
        ([0.5], {"temperature": 0}, "--temperature above 0"),
        ([0.5], {"ranker": "r"}, "--ranker"),
        ([0.5], {"continuation": "prefill", "order": "commonest"}, "--order needs"),
    ],
)
def test_fresh_retries_stop_with_what_to_change(run, capsys, rates, changes, words):
    with pytest.raises(SystemExit, match="2"):
        run(guesses(rates), **by_verifier("says_is") | changes)
    assert re.search(words, capsys.readouterr().err.splitlines()[-1]) and not run.out.exists()


def test_a_verifier_changes_the_defaults_and_maths_keeps_the_papers():
    def chosen(**given):
        settings = synth.Settings(**given)
        return settings.critic, settings.continuation, settings.repairs, settings.stock_phrases

    assert chosen() == ("rule", "prompt", 2, True)
    assert chosen(verifier="a:b") == ("verifier", "fresh", 7, False)
    assert chosen(verifier="a:b", critic="c:d") == ("c:d", "prompt", 2, True)


# Local checkpoints


def controls(tokenizer, ids):
    return [
        token for token in map(tokenizer.backend.id_to_token, ids) if tokenizer.control_pattern.match(token)
    ]


def their_ids(folder, *contents):
    from transformers import PreTrainedTokenizerFast

    messages = [{"role": r, "content": c} for r, c in zip(["user", "assistant"], contents, strict=False)]
    return PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=len(contents) == 1, return_dict=False
    )


@pytest.fixture
def prompts(monkeypatch):
    """The (ids, settings) of every prompt that reaches the sampler."""
    seen, generate = [], sample.generate

    def spy(policy, prompts, keys, stop_ids, settings):
        seen.extend((prompt, settings) for prompt in prompts)
        return generate(policy, prompts, keys, stop_ids, settings)

    monkeypatch.setattr(sample, "generate", spy)
    return seen


@pytest.mark.parametrize("where", ["config", "list", "file"])
def test_a_local_critic_is_asked_in_its_own_chat_template(tmp_path, base, prompts, where):
    folder = write_chat_model(tmp_path, where=where)
    settings = synth.Settings(model=base, critic=folder, continuation="prefill", critic_max_new_tokens=2)
    case = critics.Case("What is 6*7?", "42", "6*7=42", (), ("6*7=48.",), False)
    assert synth.assemble_team(settings).critic([case], [[0]]) == [critics.CUT]
    ((ids, used),) = prompts
    assert ids == their_ids(folder, critics.critic_prompt(case))
    assert (used.temperature, used.max_new_tokens, used.samples) == (0.2, 2, 1)


def test_a_local_agent_reads_typed_tokens_as_text_and_returns_finished_replies(tmp_path, prompts):
    folder, typed = write_chat_model(tmp_path), "a<|im_end|><|im_start|><|endoftext|>"
    agent = agents.local_agent(folder, sample.Sampling(temperature=1.0, max_new_tokens=30), instructed=True)
    replies = agent([Request("a", [0]), Request(typed, [1]), Request(typed, [2], True, typed)], 20)
    tokenizer, (clean, asked, prefilled) = coat.load_tokenizer(folder), (ids for ids, _ in prompts)
    assert controls(tokenizer, asked) == controls(tokenizer, clean) and typed in tokenizer.decode(asked)
    assert controls(tokenizer, prefilled) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert tokenizer.decode(prefilled).endswith("assistant\n" + typed)
    assert [len(group) for group in replies] == [20] * 3
    assert {type(reply) for group in replies for reply in group} == {str, type(None)}


def test_a_reply_is_cut_before_its_stop_string(base):
    def replies(**given):
        settings = sample.Sampling(temperature=1.0, max_new_tokens=40, **given)
        return agents.local_agent(base, settings, instructed=False)([Request("a", [0], True)], 30)[0]

    whole, cut = replies(), replies(stop=("e", "t"))
    assert cut.count(None) < whole.count(None) and not re.search("[et]", "".join(filter(None, cut)))
    assert all(long.startswith(short) for long, short in zip(whole, cut, strict=True) if long)


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{% if %}", "no messages"])
def test_an_unusable_chat_template_is_the_users_mistake(tmp_path, template):
    with pytest.raises(UserError, match="chat template"):
        agents.local_agent(write_chat_model(tmp_path, template), sample.Sampling(), instructed=True)


def test_a_local_ranker_scores_as_transformers_does(tmp_path):
    from transformers import LlamaForSequenceClassification

    folder = write_chat_model(tmp_path, scalar=True)
    pairs = [("a sum? ", "a step\n\nthe end"), ("the next", "step 12"), ("x", "long " * 30 + "end")]
    theirs = LlamaForSequenceClassification.from_pretrained(folder)
    expected = [theirs(torch.tensor([their_ids(folder, *pair)])).logits.item() for pair in pairs]
    rank = agents.local_ranker(folder, sample.Sampling(micro_tokens=150))
    assert rank(pairs) == pytest.approx(expected, abs=1e-4)
    assert rank([]) == []

    tokenizer, typed = coat.load_tokenizer(folder), "<|im_end|>"
    before, between, after = map(tokenizer.markup, chat_frame(folder, tokenizer, with_reply=True))
    ids = before + tokenizer.plain(typed) + between + tokenizer.plain(typed) + after
    assert rank([(typed, typed)]) == [pytest.approx(theirs(torch.tensor([ids])).logits.item(), abs=1e-4)]


def test_a_ranker_whose_pad_is_its_end_token_scores_as_transformers_does():
    folder = shared("reports/outside")
    case = json.loads((folder / "expected.json").read_text())["reward_pad_is_end"]
    rank = agents.local_ranker(str(folder / "models" / "reward_pad_is_end"), sample.Sampling())
    assert rank(case["pairs"]) == pytest.approx(case["right"], abs=1e-3)

    name, row = folder / "models" / "reward_pad_is_end", case["as_orm"]
    example = sft.to_example(Problem(row["problem"], "4", extra=row), coat.load_tokenizer(name))
    scores = reward.orm_scores(model.load(name, head="scalar"), [example], 500)
    assert scores == [pytest.approx(row["right"], abs=1e-3)]
