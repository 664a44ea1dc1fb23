"""The paper's benchmarks: their figures, their layouts, and how each task is put to the model.

A layout is known by its fields. Its function returns those of our own layout, perhaps with a NOTE
for the user, a reason to SKIP the row, or the reason why it is OUTSIDE the paper's subset.
"""

import re
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any, NamedTuple

from support.data.chats import content, is_chat, role, split_chat
from support.data.fields import ANSWERS, PASSAGES, PROBLEMS, Row, as_json, first, listed, nested, text_of
from support.errors import UserError


class Benchmark(NamedTuple):
    satori: float  # Satori-Qwen-7B: greedy pass@1, in percent
    round2: float
    whole: tuple[int, ...]  # the numbers of problems at which a copy is the set that the paper scored


BENCHMARKS = {
    "gsm8k": Benchmark(93.2, 93.9, (1319,)),
    "math500": Benchmark(85.6, 83.6, (500,)),
    "olympiadbench": Benchmark(46.6, 48.5, (674, 675)),
    "amc23": Benchmark(67.5, 72.5, (40,)),
    "aime24": Benchmark(20.0, 23.3, (30,)),
    "folio": Benchmark(71.4, 72.9, (203, 204)),
    "boardgameqa": Benchmark(61.8, 58.5, (15000,)),
    "cruxeval": Benchmark(42.5, 41.1, (800,)),
    "strategyqa": Benchmark(86.3, 90.4, ()),  # the paper does not give its split
    "tablebench": Benchmark(43.4, 44.6, (491,)),
    "mmlu_pro": Benchmark(56.7, 57.4, (5371,)),
}
SKIP, OUTSIDE, NOTE = "SKIP", "OUTSIDE", "NOTE"  # a file's own fields are in lower case by now
STEM = ("physics", "chemistry", "computer science", "engineering", "biology", "economics")
BOX_INSTRUCTION = re.compile(
    r"(Let's think step by step and output|Please reason step by step, and put) (the|your) final answer "
    r'(within \\boxed\{\}|after "####")\.?\s*$'
)
# A first or last line that asks for an `Answer:` line. With a digit, a ? or maths, it may be the problem.
DEMAND = r"""(?=.*\bline\b)[a-z ,.]*(?:"Answer:"|Answer: \$Answer)(?:[a-z ,.()]|\$Answer|\\boxed)*+"""
ANSWER_LINE = re.compile(rf"\A{DEMAND}\n+|(?<!\n)\n++{DEMAND}\s*\Z", re.IGNORECASE)
STOCK_SYSTEM = re.compile(r"(You are Qwen, created by Alibaba Cloud\. )?You are a helpful (AI )?assistant\.?")


def paper_figures(name: str, problems_count: int) -> Benchmark | None:
    """The paper's figures, if this many problems are the whole of the benchmark with this name."""
    benchmark = BENCHMARKS.get(name)
    return benchmark if benchmark and problems_count in benchmark.whole else None


def worded(question: Any, *, before: str = "", after: str = "") -> str:
    """A question between its context and the form of its answer. An empty one stays empty, to be refused."""
    text = text_of(question).strip()
    return text and "\n\n".join(filter(None, (before, text, after)))


def chat_text(prompt: Any, boxed: bool = True) -> str:
    """A chat up to the user's last turn, as one text. If we grade a box, our own prompt asks for it."""

    def bare(text: str) -> str:
        text = BOX_INSTRUCTION.sub("", text).rstrip() if boxed and BOX_INSTRUCTION.search(text) else text
        return ANSWER_LINE.sub("", text) if boxed and "Answer:" in text else text

    earlier, text, _ = split_chat(prompt)
    system = [bare(content(turn)).strip() for turn in earlier if role(turn) == "system"]
    turns = [f"{role(turn).title()}: {content(turn)}" for turn in earlier if role(turn) != "system"]
    before = [part for part in system + turns if part and not STOCK_SYSTEM.fullmatch(part)]
    return text and "\n\n".join([*before, "User: " * bool(turns) + bare(text)])


def spelt(value: Any) -> str:
    """A list has a line for each item."""
    if isinstance(value, list):
        return "\n".join(map(spelt, value))
    return as_json(value) if isinstance(value, dict) else text_of(value).strip()


def in_context(row: Row, text: str, beside: tuple[str, ...] = ("input", "instruction")) -> str:
    """A question with the fields that it lacks. An instruction or an input that holds it is only a prompt."""
    question = text.strip()
    is_input = "input" in row and question == spelt(row["input"])  # Alpaca's, which needs its instruction
    for name in filter(row.__contains__, (*beside, *PASSAGES) if question else ()):
        more = spelt(nested(row[name]) if name == "history" else row[name])
        is_prompt = name in beside and (question in more and not is_input or is_chat(nested(row[name])))
        if not (is_prompt or more in text or STOCK_SYSTEM.fullmatch(more)):
            gap = "\n" if name in beside else "\n\n"
            text = text + gap + more if name == "input" else more + gap + text
    return text


def story(row: Row) -> Row:
    """SVAMP, and ASDiv, whose answers carry a unit: "9 (apples)"."""
    found = {"problem": f"{text_of(row['body'])} {text_of(row['question'])}"}
    if "formula" in row and "answer" in row:
        answer = re.sub(r" \([^()]*(\([^()]*\)[^()]*)?\)$", "", text_of(row["answer"]))
        found |= {"answer": answer, "solution": row["formula"]}
    return found


def olympiadbench(row: Row, boxed: bool = True) -> Row:
    notes, place = [], "box" if boxed else "line"
    if text_of(row["is_multiple_answer"]).lower() in ("true", "1"):
        notes.append(f"Put all the answers in one {place}, separated by commas.")
    if unit := text_of(row.get("unit")):
        notes.append(f"The unit of the answer is {unit}; leave it out of the {'box' if boxed else 'answer'}.")
    errors = text_of(row.get("error")).replace(",", " ").split()  # one for each answer, or for all
    try:
        grading = f"math:tolerance={text_of(min(map(float, errors)))}" if errors else "math"
    except ValueError:
        raise UserError(f"error must be a tolerance such as 1e-1, not {row['error']!r}") from None
    solutions = nested(row.get("solution"))
    return {
        "problem": worded(row["question"], before=text_of(row.get("context")), after=" ".join(notes)),
        "answer": row["final_answer"] and ", ".join(map(text_of, listed(row, "final_answer"))),
        "solution": solutions[:1] if isinstance(solutions, list) else solutions,
        "grading": grading,
    }


def folio(row: Row) -> Row:
    premises = nested(row["premises"])  # a list in the first release, lines in the second
    lines = map(text_of, premises) if isinstance(premises, list) else text_of(premises).split("\n")
    before = "\n".join(["Premises:", *(line.strip() for line in lines), "", "Conclusion:"])
    after = (
        "Given only the premises, is the conclusion true, false or uncertain? "
        "The final answer is one word: True, False or Uncertain."
    )
    problem = worded(row["conclusion"], after=after)
    return {"problem": problem and f"{before}\n{problem}", "answer": row["label"], "grading": "word"}


def boardgameqa(row: Row) -> Row:
    after = (
        "The final answer is one word: proved if the rules show that it is so, "
        "disproved if they show that it is not, or unknown if they show neither."
    )
    problem = worded(first(row, ("question", "example")), after=after)
    return {"problem": problem, "answer": row["label"], "solution": row["proof"], "grading": "word"}


def cruxeval(row: Row) -> Row:
    problem = (
        f"```python\n{text_of(row['code'])}\n```\n\nWhat does `f({text_of(row['input'])})` return? "
        "The final answer is a Python literal, with quotes around any string."
    )
    return {"problem": problem, "answer": row["output"], "grading": "python"}


def strategyqa(row: Row) -> Row:
    answer = text_of(row["answer"]).lower()
    return {
        "problem": worded(row["question"], after="The final answer is one word: yes or no."),
        "answer": {"true": "yes", "false": "no"}.get(answer, answer),
        "grading": "word",
    }


def tablebench(row: Row) -> Row:
    table = nested(row["table"])
    try:
        lines = [table["columns"], ["---"] * len(table["columns"]), *table["data"]]
        cells = [[" ".join(text_of(cell).split()).replace("|", "\\|") for cell in line] for line in lines]
    except (KeyError, TypeError):
        raise UserError('table must be a JSON object such as {"columns": ["a"], "data": [[1]]}') from None
    before = "\n".join(f"| {' | '.join(line)} |" for line in cells)
    after = "The final answer is a number or a name, as short as possible. Separate several with commas."
    found = {"problem": worded(row["question"], before=before, after=after), "grading": "table"}
    if row["qtype"] not in ("FactChecking", "NumericalReasoning"):
        found[OUTSIDE] = "neither fact checking nor numerical reasoning"
    return found


def option_texts(row: Row) -> list[str]:
    """From a list, or an object whose keys are the letters. "A) 21" is 21, if all are marked so."""
    name = "options" if row.get("options") else "choices"
    if isinstance(options := nested(row[name]), dict):
        options = {key.upper(): option for key, option in options.items() if option is not None}
        if sorted(options) == list(ascii_uppercase[: len(options)]):
            row = {name: [options[letter] for letter in sorted(options)]}
    texts = [text_of(option).strip() for option in listed(row, name)]
    if len(texts) > len(ascii_uppercase):
        raise UserError(f"{len(texts)} options are more than there are letters")
    bare = [re.sub(rf"^\(?{ascii_uppercase[i]}(\)|[.:] )\s*", "", text) for i, text in enumerate(texts)]
    return bare if all(map(str.__ne__, bare, texts)) else texts


def right_option(gold: Any, options: dict[str, str], is_letter: bool) -> Row:
    """The answer may be an option's letter, its text, or its position from 0."""
    text = text_of(gold).strip()
    by_text = {letter for letter, option in options.items() if option == text}
    by_position = {letter for index, letter in enumerate(options) if text in (str(index), f"{index}.0")}
    if text in options and by_text - {text}:
        doubt = "the answer is one option's letter and another's text; write a letter as (A)"
        return {"answer": text} | ({} if is_letter else {SKIP: doubt})
    if not (by_text or by_position or text.isdecimal()):
        return {"answer": text}
    by_letter = {text.upper()} & options.keys()
    letters = by_letter | by_text | by_position if isinstance(gold, str) else by_position  # a JSON number
    if len(letters) != 1:
        raise UserError(
            f"the answer {text} is not clearly one option, by its letter, its text or its position from 0; "
            "name a column of capital letters with --answer-field"
        )
    note = {NOTE: "an answer is read as an option's position, where 0 is A"} if by_position else {}
    return {"answer": letters.pop()} | note


def multiple_choice(row: Row) -> Row:
    """MMLU-Pro, and any other question with `options` or `choices`."""
    options = dict(zip(ascii_uppercase, option_texts(row), strict=False))
    lines = [f"({letter}) {option}" for letter, option in options.items()]
    after = "\n".join([*lines, "", "The final answer is the letter of the correct option."])
    question = in_context(row, chat_text(first(row, (*PROBLEMS, "instruction")), boxed=False))
    found = {"problem": worded(question, after=after), "grading": "choice"}
    if (gold := first(row, (*ANSWERS, "label", "correct"))) is not None:
        found |= right_option(gold, options, is_letter="answer_index" in row)
    if "answer_index" in row and text_of(row.get("category")).lower() not in ("", *STEM):
        found[OUTSIDE] = "outside the paper's six STEM categories"
    return found


def verl(row: Row, boxed: bool = True) -> Row:
    reward, info = nested(row["reward_model"]), nested(row.get("extra_info"))
    if not isinstance(reward, dict):
        raise UserError('reward_model must be a JSON object such as {"ground_truth": "4"}')
    found = {name: info[name] for name in ("solution", "level") if isinstance(info, dict) and name in info}
    return found | {"problem": chat_text(row["prompt"], boxed), "answer": first(reward, ANSWERS)}


LAYOUTS: list[tuple[set[str], Callable[[Row], Row]]] = [
    ({"body", "question"}, story),
    ({"question", "final_answer", "is_multiple_answer"}, olympiadbench),
    ({"premises", "conclusion", "label"}, folio),
    ({"proof", "label"}, boardgameqa),
    ({"code", "input", "output"}, cruxeval),
    ({"question", "answer", "facts"}, strategyqa),
    ({"table", "question", "qtype"}, tablebench),
    ({"prompt", "reward_model"}, verl),
]


def layout_of(row: Row) -> Callable[[Row], Row] | None:
    convert = next((convert for names, convert in LAYOUTS if names <= row.keys()), None)
    return convert or (multiple_choice if row.get("options") or row.get("choices") else None)


def in_our_layout(row: Row, boxed: bool = True, is_named: bool = False) -> Row:
    """The row with its layout's fields. `boxed`: we grade a box. `is_named`: a flag names the problem."""
    if (convert := layout_of(row)) is None:
        return row
    found = convert(row, boxed) if convert in (olympiadbench, verl) else convert(row)
    own, ours = ("".join(chat_text(fields.get("problem"), False).split()) for fields in (row, found))
    if own in ours:
        return row | found | ({"grading": row["grading"]} if row.get("grading") else {})
    if ours not in own and not is_named:
        raise UserError("its problem and its other fields differ; choose one with --problem-field")
    return row if row.get("answer") is not None else row | found | {"problem": row["problem"]}
