"""How a reply is taught and served: thoughts, end tokens and sampling. transformers is the oracle."""

import json

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import coat
import evaluate
import model
import ppo
import sft
from support.data.problems import Problem
from support.errors import UserError
from support.models import hub
from support.settings import Common
from tests.fixtures import tiny
from tests.fixtures.chats import OPENING, PLAIN, TURNS, export, update_json
from tests.fixtures.helpers import flags


def showing(thought, opening=""):
    """A template that puts the Jinja `thought` before a reply, and `opening` after the prompt."""
    turns = TURNS.replace(
        "{{ CONTENT }}", "{% if m.role == 'assistant' %}" + thought + "{% endif %}{{ m.content }}"
    )
    return turns + OPENING.replace("{% endif", opening + "{% endif")


IF_ANY = (
    "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
)
ALWAYS = "{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}"  # as Qwen3's
TEMPLATES = {
    "tags": showing(IF_ANY),
    "always": showing(ALWAYS),
    "opens": showing(ALWAYS, "<think>\n"),
    "brackets": showing("{% if m.thinking %}[THINK]{{ m.thinking }}[/THINK]{% endif %}"),
}
THOUGHT = "<think>\nten and one\n</think>\n\n11"


def thinker(folder, template, special=True, marks=("<think>", "</think>", "[THINK]", "[/THINK]")):
    tiny.write_model(folder, spare_rows=8)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(mark, special=special, normalized=False) for mark in marks])
    backend.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", chat_template=template)
    return coat.stage_tokenizer(Common(model=str(folder), template="chat"))


def taught(tokenizer, reply):
    example = sft.to_example(Problem("5+6?", "", extra={"response": reply}), tokenizer)
    return example.prompt + example.response


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_is_taught_as_the_template_renders_it_before_and_after_saving(tmp_path, name, special):
    ours, theirs = (
        thinker(tmp_path, TEMPLATES[name], special),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    saved = export(tmp_path, ours)
    again = coat.stage_tokenizer(Common(model=str(saved), template="chat"))
    apart = {"content": "11", "reasoning_content": "ten and one", "thinking": "ten and one"}
    replies = {THOUGHT: apart, "11": {"content": "11"}}
    if name == "opens":  # there the prompt's last newline and the reply's first are two tokens
        assert ours.as_reply("11") == "\n</think>\n\n11"
        del replies["11"]
    if name in ("tags", "brackets"):
        replies |= {text: {"content": text} for text in ("<think>a</think>11", "[THINK]a[/THINK]11")}
    for text, turn in replies.items():
        chat = [{"role": "user", "content": "5+6?"}, {"role": "assistant"} | turn]
        expected = theirs.apply_chat_template(chat)["input_ids"][:-1]  # less the newline after the end token
        assert [taught(each, text) for each in (ours, coat.load_tokenizer(saved), again)] == [expected] * 3


def test_a_template_that_drops_the_thought_does_not_drop_it_from_the_lesson(tmp_path):
    drops = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")  # as R1's
    tokenizer = thinker(tmp_path / "r1", drops.replace("assistant\n", "assistant\n<think>\n"))
    assert tokenizer.as_reply(THOUGHT) == tokenizer.as_reply(THOUGHT[8:]) == "ten and one\n</think>\n\n11"
    assert tokenizer.as_reply("<think>a</think>11") == "a</think>11"
    assert tokenizer.as_reply("11") == "\n</think>\n\n11"
    tokenizer = thinker(tmp_path / "own", "{# [THINK] #}" + PLAIN, marks=("[THINK]", "[/THINK]"))
    assert tokenizer.as_reply(THOUGHT) == "[THINK]\nten and one\n[/THINK]\n\n11"


def test_other_prompts_leave_a_reply_alone_unless_they_open_its_thought(base):
    def as_reply(template, reply):
        return coat.stage_tokenizer(Common(model=str(base), template=template)).as_reply(reply)

    for template in ("", "Use <think> tags. {problem}", "{problem}<think></think>"):
        assert [as_reply(template, text) for text in (THOUGHT, "11")] == [THOUGHT, "11"]
    assert as_reply("{problem}<think>", " <think> a</think>11") == " a</think>11"


def test_markers_are_tokens_in_a_reply_while_other_controls_and_a_problem_stay_text(tmp_path):
    tokenizer = thinker(tmp_path, PLAIN)
    ids, mark = tokenizer.encode_response("[THINK]a<|im_end|>"), tokenizer.backend.token_to_id("[THINK]")
    assert ids == [mark, *tokenizer.plain("a<|im_end|>")] and mark not in tokenizer.encode_prompt("[THINK]")


def with_rows(folder, ids, row):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / hub.SINGLE).items()}
    tensors["lm_head.weight"][ids] = row(tensors["lm_head.weight"])
    save_file(tensors, folder / hub.SINGLE)


@pytest.mark.parametrize(
    "row", [lambda t: 0.0, lambda t: t.mean(dim=0), lambda t: 1.01 * t[-1]], ids=["zero", "mean", "twin"]
)
def test_lora_trains_the_rows_of_a_replys_tokens_only_if_the_base_never_did(tmp_path, row):
    thinker(tmp_path, PLAIN)
    tokenizer = coat.load_tokenizer(tmp_path, add_actions=True)
    actions = list(tokenizer.actions.values())
    assert model.load(tmp_path, tokenizer, lora_rank=2).lm_head.lora.ids.tolist() == actions
    with_rows(tmp_path, untrained := [tokenizer.eos_id, tokenizer.backend.token_to_id("</think>")], row)
    assert model.load(tmp_path, tokenizer, lora_rank=2).lm_head.lora.ids.tolist() == actions + untrained


def test_lora_teaches_an_end_token_that_the_base_never_trained(tmp_path):
    base = tiny.write_model(tmp_path / "base")
    with_rows(base, [coat.load_tokenizer(base).eos_id, 200, 201], lambda _: 0.0)
    data = tiny.write_jsonl(
        tmp_path / "d.jsonl", [{"problem": "5+6?", "response": "\\boxed{11}", "answer": "11"}]
    )
    sft.main(
        flags(
            model=base,
            data=data,
            out=tmp_path / "sft",
            template="{problem}",
            steps=60,
            batch_size=1,
            lr=0.02,
            lora_rank=8,
        )
    )
    evaluate.main(flags(model=tmp_path / "sft", data=data, out=tmp_path / "scores", max_new_tokens=20))
    (row,) = tiny.read_jsonl(tmp_path / "scores" / "responses.jsonl")
    assert (row["response"], row["finished"]) == ("\\boxed{11}", True)


def test_a_checkpoint_decides_which_rows_learn(tmp_path):
    """As one must that was written before the end token's row could learn."""
    base = tiny.write_model(tmp_path / "base")
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"problem": "5+6?", "response": "11"}])
    given = {"model": base, "data": data, "batch_size": 1, "lora_rank": 2, "lr": 0.01}
    sft.main(flags(**given, out=tmp_path / "a", steps=1))
    with_rows(base, [coat.load_tokenizer(base).eos_id], lambda _: 0.0)
    sft.main(flags(**given, out=tmp_path / "b", steps=2, start_from=tmp_path / "a"))
    assert tiny.read_jsonl(tmp_path / "b" / "metrics.jsonl")[-1]["step"] == 2


@pytest.mark.parametrize("stored, read", [("Q:", ("Q:",)), (["Q:", "\n\n"], ("Q:", "\n\n")), (None, ())])
def test_stop_strings_are_read_and_saved(tmp_path, stored, read):
    (tiny.write_model(tmp_path) / "generation_config.json").write_text(json.dumps({"stop_strings": stored}))
    saved = export(tmp_path, tokenizer := coat.load_tokenizer(tmp_path))
    assert tokenizer.stop_strings == coat.load_tokenizer(saved).stop_strings == read
    assert tuple(transformers.GenerationConfig.from_pretrained(saved).stop_strings or ()) == read
    update_json(tmp_path / "generation_config.json", stop_strings=["a", 3])
    with pytest.raises(UserError, match="stop_strings"):
        coat.load_tokenizer(tmp_path)


def test_a_tokenizer_that_was_saved_with_special_actions_gives_the_same_ids(tmp_path):
    base = tiny.write_model(tmp_path)
    ours, text = coat.load_tokenizer(base, add_actions=True), "the<|reflect|> step<|explore|><|continue|>12"
    ours.backend.save(str((saved := export(tmp_path, ours)) / "tokenizer.json"))  # as earlier versions did
    stored = coat.load_tokenizer(saved)
    assert stored.encode_prompt(text) == ours.encode_prompt(text) and stored.actions == ours.actions
    assert stored.encode_response(text) == ours.encode_response(text)


def test_a_saved_model_shows_its_actions_and_samples_as_we_do(tmp_path):
    (tiny.write_model(tmp_path) / "generation_config.json").write_text('{"temperature": 0.2, "top_k": 20}')
    assert coat.load_tokenizer(tmp_path).temperature == ppo.Settings().temperature
    ours = coat.stage_tokenizer(ppo.Settings(model=str(tmp_path), temperature=1.5), add_actions=True)
    saved, text = export(tmp_path, ours), "the<|reflect|> step<|explore|><|continue|>12"
    theirs, again = transformers.AutoTokenizer.from_pretrained(saved), coat.load_tokenizer(saved)
    ids = ours.encode_response(text)
    assert theirs.encode(text) == ids == again.encode_response(text) and again.temperature == 1.5
    assert theirs.decode([*ids, ours.eos_id], skip_special_tokens=True) == text
    assert again.encode_prompt(text) == ours.encode_prompt(text)  # in which they stay text
    net, ids = transformers.AutoModelForCausalLM.from_pretrained(saved), torch.tensor([ids])
    drawn = net.generate(ids, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    torch.testing.assert_close(drawn.scores[0], model.load(saved).logits(ids)[:, -1] / 1.5)
