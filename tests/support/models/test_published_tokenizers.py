"""Tokenizers and chat templates as models are published with them, with transformers as the oracle."""

import json
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import jinja2
import pytest
import transformers

import agents
import coat
import sample
import sft
from support.data.problems import Problem
from support.errors import UserError
from support.models import hub, prompts
from support.settings import Common
from tests.fixtures import tiny
from tests.fixtures.chats import OPENING, PLAIN, TURNS, export, sentencepiece, update_json
from tests.fixtures.helpers import demonstrations, flags, refusal

REWRITING = {
    "blank lines": "m.content.replace('\\r\\n', '\\n').replace('\\n\\n', '\\n') | trim",
    "a word": "m.content | replace('the', 'a')",
    "one side": "m.content.lstrip()",
    "case": "m.content | upper",
    "quoting": "m.content | tojson",
}
TEMPLATES = {name: TURNS.replace("CONTENT", content) + OPENING for name, content in REWRITING.items()} | {
    "markup by content": "{% if messages[-1].content.startswith('12') %}Count.{% endif %}" + PLAIN,
    "named tokens": "  {% if documents is not none %}Read.{% endif %}{{ sep_token + image_token }}" + PLAIN,
}
PIECES = ["the", " ", "\n", "\n\n", "\r\n", "12", "é", "{{ x }}", "{problem}", "\\", '"']


def published(folder, template=PLAIN, spare_rows=8, **config):
    tiny.write_model(folder, spare_rows=spare_rows)
    update_json(folder / "tokenizer_config.json", chat_template=template, **config)
    return folder


def chosen(folder, show=(), **settings):
    return coat.stage_tokenizer(Common(model=str(folder), **settings), show)


def their(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def their_ids(tokenizer, **turns):
    chat = [{"role": role, "content": text} for role, text in turns.items() if text or role == "user"]
    return tokenizer.apply_chat_template(chat, add_generation_prompt="assistant" not in turns)["input_ids"]


@pytest.mark.parametrize("system", ["", ' Say "the {{ hi }}".\n\nGo.'])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_that_rewrites_gives_the_ids_of_transformers_before_and_after_saving(
    tmp_path, name, system
):
    published(tmp_path, TEMPLATES[name], sep_token="<|im_start|>", image_token="<|endoftext|>")
    ours = chosen(tmp_path, template="chat", system=system)
    saved = export(tmp_path, ours)
    theirs, theirs_saved, carried = their(tmp_path), their(saved), chosen(saved)
    asked_again, exchange = chosen(saved, template="chat"), prompts.chat_encoder(str(tmp_path), ours, True)
    rng = random.Random(0)
    for problem in ("".join(rng.choices(PIECES, k=rng.randrange(8))) for _ in range(40)):
        expected = their_ids(theirs, system=system, user=problem)
        assert [each.encode_prompt(problem) for each in (ours, carried, asked_again)] == [expected] * 3
        assert their_ids(theirs_saved, user=problem) == expected
        turns = {"user": problem, "assistant": problem + "."}
        assert exchange(**turns) == their_ids(theirs, **turns)
    assert chosen(saved, template="{problem}").encode_prompt(" the\n\n") == ours.plain(" the\n\n")


@pytest.mark.parametrize("name", ["blank lines", "markup by content"])
def test_a_token_typed_in_a_rewritten_problem_stays_text_and_the_prompt_is_shown(tmp_path, name, capsys):
    ours = chosen(published(tmp_path, TEMPLATES[name]), [Problem("12\n\n3", "")], template="chat")
    end = ours.backend.token_to_id("<|im_end|>")
    assert ours.encode_prompt("12\n\n<|im_end|>").count(end) == 1
    assert repr(their(tmp_path).decode(ours.encode_prompt("12\n\n3"))) in capsys.readouterr().err


def test_a_local_agent_is_asked_in_the_words_that_its_template_makes(tmp_path, monkeypatch):
    folder, asked = published(tmp_path, TEMPLATES["blank lines"]), []
    monkeypatch.setattr(sample, "generate", lambda policy, prompts, *rest: asked.extend(prompts) or [])
    agents.local_agent(str(folder), sample.Sampling(), instructed=True)([agents.Request("a\n\nb ", [0])], 1)
    assert asked == [their_ids(their(folder), user="a\n\nb ")]


@pytest.mark.parametrize("template", [PLAIN, TEMPLATES["case"].replace("upper", "replace('x', 'y')")])
def test_a_saved_template_takes_content_in_parts_and_loses_no_turn(tmp_path, template):
    theirs = their(
        export(tmp_path, chosen(published(tmp_path, template), template="chat", system="Be kind."))
    )
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    assert their_ids(theirs, user=parts) == their_ids(theirs, system="Be kind.", user="one two")
    if template == PLAIN:
        with pytest.raises(jinja2.TemplateError, match="no such system turn"):
            their_ids(theirs, system="Be brief.", user="one")
    else:
        assert "Be brief." in theirs.decode(their_ids(theirs, system="Be brief.", user="one"))


def listing(folder, where, first_id=None, **more):
    """A model with two tokens that its tokenizer.json lacks."""
    published(folder, **more)
    ids = dict(enumerate(["<think>", "<|tool|>"], first_id or tiny.byte_tokenizer().get_vocab_size()))
    decoder = {i: {"content": text, "special": "|" in text} for i, text in ids.items()}
    file, content = {
        "decoder": ("tokenizer_config.json", {"added_tokens_decoder": decoder}),
        "old file": ("added_tokens.json", {text: i for i, text in ids.items()}),
        "list": ("special_tokens_map.json", {"additional_special_tokens": list(ids.values())}),
        "roles": ("tokenizer_config.json", {"sep_token": "<think>", "pad_token": "<|tool|>"}),
    }[where]
    update_json(folder / file, **content)
    return folder


@pytest.mark.parametrize("where", ["decoder", "old file", "list", "roles"])
def test_tokens_that_only_a_config_lists_keep_their_ids_and_rows(tmp_path, where):
    theirs, ours = their(listing(tmp_path, where)), coat.load_tokenizer(tmp_path, add_actions=True)
    text = "a<think>b<|tool|>"
    assert len(theirs.encode(text)) == 4
    for tokenizer in (ours, coat.load_tokenizer(export(tmp_path, ours))):
        assert tokenizer.markup(text) == theirs.encode(text)
        assert tokenizer.plain(text) == theirs.encode(text, split_special_tokens=True)
        assert list(tokenizer.actions.values()) == list(range(len(theirs), len(theirs) + 3))
    assert list(ours.new_rows) == list(ours.actions.values())


@pytest.mark.parametrize("fault", [{"first_id": 5}, {"spare_rows": 0}])
def test_a_listed_token_with_no_row_of_its_own_is_left_out(tmp_path, fault):
    ours = coat.load_tokenizer(listing(tmp_path, "decoder", **fault))
    assert ours.size == tiny.byte_tokenizer().get_vocab_size()


@pytest.mark.parametrize("flag", ["out", "start_from"])
@pytest.mark.parametrize("began_without", [True, False])
def test_a_run_that_continues_keeps_the_ids_of_its_checkpoint(tmp_path, monkeypatch, flag, began_without):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder, step = listing(tmp_path / "model", "decoder"), tmp_path / "run" / "checkpoint" / "step-1"
    began = coat.load_tokenizer(published(tmp_path / "bare") if began_without else folder, add_actions=True)
    step.mkdir(parents=True)
    began.save(step)
    settings = sft.Settings(model=str(folder), **{flag: "~/run"})
    assert coat.stage_tokenizer(settings, add_actions=True).actions == began.actions


@pytest.mark.parametrize("config", [{}, {"added_tokens_decoder": {}}])
def test_the_end_token_is_that_of_the_file_which_transformers_believes(tmp_path, config):
    published(tmp_path, eos_token="<|endoftext|>", **config)
    update_json(tmp_path / "special_tokens_map.json", eos_token="<|im_end|>")
    assert coat.load_tokenizer(tmp_path).eos_id == their(tmp_path).eos_token_id


def test_the_reported_models():
    folder = tiny.shared("reports/outside")
    expected = json.loads((folder / "expected.json").read_text())

    def tokenizer(name, template="chat"):
        settings = Common(model=str(folder / "models" / name), template=template)
        return coat.stage_tokenizer(settings, add_actions=True)

    listed, right = tokenizer("tokens_only_in_config"), expected["tokens_only_in_config"]
    assert (listed.encode_prompt("x"), [*listed.actions.values()]) == (right["right"], right["right_actions"])
    assert tokenizer("template_uses_sep_token").prompt == expected["template_uses_sep_token"]["right"]
    mapped = tokenizer("end_token_in_the_map", "")
    assert mapped.backend.id_to_token(mapped.eos_id) == expected["end_token_in_the_map"]["right"]


def assert_same_ids(folder, system):
    """As a policy's prompt, before and after saving, and as a ranker's input."""
    ours, saved = chosen(folder, template="chat", system=system), folder / "saved"
    saved.mkdir()
    ours.save(saved)
    shutil.copy(folder / "config.json", saved)
    theirs, theirs_saved = map(transformers.AutoTokenizer.from_pretrained, (folder, saved))
    carried, exchange = chosen(saved), prompts.chat_encoder(str(folder), ours, with_reply=True)
    rng = random.Random(0)
    for problem in ("".join(rng.choices([*PIECES, "/no_think"], k=rng.randrange(8))) for _ in range(40)):
        expected = their_ids(theirs, system=system, user=problem)
        assert ours.encode_prompt(problem) == carried.encode_prompt(problem) == expected
        assert their_ids(theirs_saved, user=problem) == expected
        turns = {"user": problem, "assistant": problem + "."}
        assert exchange(**turns) == their_ids(theirs, **turns)


@pytest.mark.parametrize("system", ["", "Be brief. /no_think"])
def test_smollm3s_own_files_give_the_ids_of_transformers(tmp_path, system):
    try:
        folder = hub.model_folder("HuggingFaceTB/SmolLM3-3B", weights=False)
    except UserError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    for name in hub.DESCRIPTION:
        shutil.copy(folder / name, tmp_path)
    assert_same_ids(tmp_path, system)


@pytest.mark.parametrize("system", ["", "Be brief."])
@pytest.mark.parametrize(
    ("opening", "closing", "markers"),
    [(" [INST] ", " [/INST]", []), ("[INST] ", "[/INST]", ["[INST]", "[/INST]"])],
    ids=["markers as text", "markers as tokens"],
)
def test_mistrals_form_of_chat_gives_the_ids_of_transformers(tmp_path, opening, closing, markers, system):
    """The system turn joins the user's, no marker opens the reply, and the tokenizer is SentencePiece."""
    template = (
        "{{ bos_token }}{% set first = messages[0].content + '\\n\\n' if messages[0].role == 'system' %}"
        "{% for m in messages | rejectattr('role', 'equalto', 'system') %}{% if m['role'] == 'user' %}"
        "{{ 'OPENING' ~ first ~ m['content'] ~ 'CLOSING' }}"
        "{% else %}{{ ' ' + m['content'] | trim + eos_token }}{% endif %}{% endfor %}"
    )
    published(tmp_path, template.replace("OPENING", opening).replace("CLOSING", closing))
    backend = sentencepiece(legacy=False)
    backend.add_special_tokens(markers)
    backend.save(str(tmp_path / "tokenizer.json"))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None}
    update_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False, **roles)
    update_json(tmp_path / "config.json", model_type="mistral", eos_token_id=1, pad_token_id=None)
    assert_same_ids(tmp_path, system)


def test_a_gated_model_says_how_to_get_it(tmp_path, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            listed = [{"type": "file", "path": "config.json", "size": 1, "oid": "0" * 40}]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(listed if "tree" in self.path else {"id": "", "sha": "1" * 40}).encode()
            )

        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(UserError, match="o/gated .*it is gated.*log in"):
            coat.load_tokenizer("o/gated")
        server.shutdown()


# The verifier's name


def test_a_model_names_its_verifier_to_a_stage_that_has_none_and_never_imports_it(base, tmp_path, capsys):
    given = {"data": demonstrations(tmp_path / "rows.jsonl"), "batch_size": 1, "steps": 1}
    sft.main(flags(**given, model=base, out=(first := tmp_path / "first"), verifier="absent_module:check"))
    for start in ({"model": first}, {"model": base, "start_from": first}):
        assert "--verifier absent_module:check" in refusal(sft, capsys, **given, **start, out=tmp_path / "no")
    sample.main(flags(model=first, prompt="1+1", max_new_tokens=2))  # which grades nothing
    assert chosen(first, [Problem("1+1", "2")], verifier="other:check").verifier == "other:check"
    sft.main(flags(**given, model=first, out=tmp_path / "boxed", verifier="builtin"))
    assert coat.load_tokenizer(tmp_path / "boxed").verifier == ""


@pytest.mark.parametrize(
    ("settings", "problem", "boxed"),
    [
        ({"template": "{problem}"}, "Add.", True),
        ({"verifier": "a:b"}, "Add.", True),
        ({"verifier": "a:b", "template": "{problem}"}, "Add, in \\boxed{}.", True),
        ({"verifier": "a:b", "template": "{problem}"}, "Add.", False),
    ],
)
def test_with_a_verifier_a_worked_solution_gets_a_box_only_if_one_is_asked_for(
    base, settings, problem, boxed
):
    tokenizer = chosen(base, **settings)
    taught = tokenizer.decode(sft.to_example(Problem(problem, "7", "3+4=7"), tokenizer).response)
    assert taught == "3+4=7" + "<|continue|>The answer is \\boxed{7}." * boxed
