"""--template and --system, with transformers as the oracle."""

import json
import random
import shutil

import pytest
import transformers

import coat
import distill
import evaluate
import ppo
import rae
import reward
import sample
import sft
from experiments import search
from support.data.problems import Problem
from support.errors import UserError
from support.models import hub
from support.settings import Common
from tests.fixtures import tiny
from tests.fixtures.chats import OPENING, PLAIN, TURNS, adding_start, export, update_json
from tests.fixtures.helpers import demonstrations, flags, refusal

TEMPLATES = {
    "plain": PLAIN,
    "trims": "{{ bos_token }}" + TURNS.replace("CONTENT", "m.content | trim") + OPENING,
    "own system turn": "{% if messages[0].role != 'system' %}Be kind.{% endif %}" + PLAIN,
    "helpers": "{{ strftime_now('%Y') }} {{ {'é': '<a>'} | tojson }}" + PLAIN,
}
PIECES = ["the", " ", "\n", "12", "é", "<|", "{{ x }}", "{problem}", "\\", '"']


def chat_model(folder, template=PLAIN):
    tiny.write_model(folder, spare_rows=4)
    adding_start(tiny.byte_tokenizer()).save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", chat_template=template, bos_token="<s>")
    return folder


def chosen(folder, show=(), **settings):
    return coat.stage_tokenizer(Common(model=str(folder), **settings), show)


def their_ids(tokenizer, **turns):
    chat = [{"role": role, "content": text} for role, text in turns.items() if text or role == "user"]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("system", ["", ' Say "{{ hi }}".\n'])
@pytest.mark.parametrize("name", TEMPLATES)
def test_chat_gives_the_ids_of_transformers_before_and_after_saving(tmp_path, name, system):
    ours = chosen(chat_model(tmp_path, TEMPLATES[name]), template="chat", system=system)
    saved = export(tmp_path, ours)
    theirs, theirs_saved = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, saved))
    carried, asked_again = chosen(saved), chosen(saved, template="chat", system=system)
    rng = random.Random(0)
    for problem in ("".join(rng.choices(PIECES, k=rng.randrange(8))) for _ in range(20)):
        expected = their_ids(theirs, system=system, user=problem)
        assert [each.encode_prompt(problem) for each in (ours, carried, asked_again)] == [expected] * 3
        assert their_ids(theirs_saved, user=problem) == expected


@pytest.mark.parametrize(
    "template", ["{problem} {x}<|im_end|>{problem}", "<s>{problem} {x}<|im_end|>{problem}"]
)
def test_a_text_is_the_whole_prompt_after_one_start_token(tmp_path, template):
    ours = chosen(chat_model(tmp_path), template=template)
    theirs = transformers.AutoTokenizer.from_pretrained(export(tmp_path, ours))
    assert ours.encode_prompt("Q") == theirs.encode("Q {x}<|im_end|>Q") == their_ids(theirs, user="Q")
    assert chosen(tmp_path / "saved", template="paper").prompt == "<s>" + coat.PAPER_PROMPT


def test_a_marker_typed_in_a_problem_is_text_even_if_the_tokenizer_does_not_call_it_special(tmp_path):
    backend = tiny.byte_tokenizer()
    backend.add_tokens(["<asker>"])
    backend.save(str(chat_model(tmp_path, "<asker>{{ messages[0].content }}:") / "tokenizer.json"))
    tokenizer, problem = chosen(tmp_path, template="chat"), "a<asker>b<|im_start|>"
    ids = tokenizer.encode_prompt(problem)
    assert [i for i in ids if i in backend.get_added_tokens_decoder()] == [backend.token_to_id("<asker>")]
    assert tokenizer.decode(ids) == f"<asker>{problem}:"


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (PLAIN, {"template": "chatt"}, "--template must be"),
        (PLAIN, {"system": "Hi."}, "--system needs --template chat"),
        (PLAIN, {"template": "chat", "system": "{problem}"}, "--system cannot hold"),
        (None, {"template": "chat"}, "no chat template"),
        ("{{ messages[-1].content }}", {"template": "chat", "system": "Hi."}, "no place for a system turn"),
        ("{{ raise_exception('No system.') }}", {"template": "chat"}, "chat template: No system."),
        ("{{ 1 / 0 }}", {"template": "chat"}, "cannot use its chat template"),
        ("{{ messages.__class__.__mro__ }}", {"template": "chat"}, "unsafe"),
    ],
)
def test_a_prompt_that_cannot_be_given_is_refused(tmp_path, source, settings, message):
    with pytest.raises(UserError, match=message):
        chosen(chat_model(tmp_path, source), **settings)


def test_markers_that_are_not_tokens_get_a_warning_that_names_the_flag(base, capsys):
    folder, rows = tiny.shared("reports/configs/own_turn_markers"), [Problem("1+1?", "2")]
    chosen(folder, rows)
    assert "no token for <|im_start|> or <|im_end|>" in (err := capsys.readouterr().err)
    assert "--template chat" in err
    chosen(folder, rows, template="chat")
    chosen(base, rows)
    assert "'<start><asker>1+1?<helper>'" in (err := capsys.readouterr().err) and "warning" not in err


def test_a_folder_that_has_lost_its_prompt_is_refused(tmp_path):
    base = chat_model(tmp_path)
    saved = export(
        tmp_path, coat.stage_tokenizer(Common(model=str(base), template="{problem}="), add_actions=True)
    )
    for folder in (base, saved):
        (folder / "tokenizer_config.json").unlink()
    with pytest.raises(UserError, match="restore tokenizer_config.json"):
        chosen(saved)
    assert chosen(saved, template="{problem}=").prompt == "<s>{problem}="
    assert chosen(base).prompt == "<s>" + coat.PAPER_PROMPT  # which it would get in any case


def is_odd(response, answer):
    return len(response) % 2


TRAINING = {"steps": 1, "batch_size": 1}
SAMPLING = {
    "max_new_tokens": 150,
    "samples": 16,
    "temperature": 2,
    "verifier": "tests.support.models.test_prompts:is_odd",
}
STAGES = {
    sample: SAMPLING,
    evaluate: SAMPLING,
    search: SAMPLING | {"final_answer": "string:capwords"},
    distill: SAMPLING,
    rae: SAMPLING,
    reward: SAMPLING | TRAINING,
    sft: TRAINING | {"verifier": SAMPLING["verifier"]},
    ppo: {"steps": 1, "rollout_size": 2, "max_new_tokens": 2, "verifier": SAMPLING["verifier"]},
}


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.__name__)
def test_every_stage_shows_the_prompt_uses_it_and_hands_it_on(stage, tuned, tmp_path, capsys, monkeypatch):
    used, real = set(), coat.Tokenizer.encode_prompt
    monkeypatch.setattr(coat.Tokenizer, "encode_prompt", lambda t, text: used.add(t.prompt) or real(t, text))
    rows = [{"problem": f"q{n}", "answer": "7", "solution": "7"} for n in range(3)]
    data, out = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    stage.main(flags(model=tuned, data=data, out=out, template="Do {problem}\n", **STAGES[stage]))
    shown = "device: cpu, float32\nfirst prompt: 'Do q0\\n'\nits gold answer: '7'\n"
    assert capsys.readouterr().err.count(shown) == 1
    assert used == {"Do {problem}\n"}
    if "steps" in STAGES[stage]:
        assert json.loads((out / "settings.json").read_text())["template"] == "Do {problem}\n"
        saved = coat.load_tokenizer(out)
        assert (saved.prompt, saved.verifier) == ("Do {problem}\n", SAMPLING["verifier"])


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.__name__)
def test_a_forgotten_verifier_is_refused(stage, tuned, tmp_path, capsys):
    folder = shutil.copytree(hub.model_folder(str(tuned)), tmp_path / "model")
    update_json(folder / "tokenizer_config.json", nanosatori_verifier="mine:check")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"problem": "q", "answer": "7", "solution": "7"}])
    given = STAGES[stage] | {"model": folder, "data": data, "out": tmp_path / "out", "template": "{problem}?"}
    del given["verifier"]
    line = refusal(stage, capsys, **given)
    assert "--verifier mine:check" in line and "--verifier builtin" in line
    assert not list(tmp_path.glob("out/**/*.jsonl"))


def test_a_run_does_not_continue_under_another_prompt(base, tmp_path, capsys):
    given = {"model": base, "data": demonstrations(tmp_path / "d.jsonl"), "out": tmp_path / "run", **TRAINING}
    sft.main(flags(**given))
    assert "--template was" in refusal(sft, capsys, **given, template="{problem}")
