"""Divide an ordinary solution into steps of about one thought each.

A step is a paragraph, or a line if there is only one paragraph. A long one is divided into sentences.
Maths is never divided, and an equation stays with the words that lead into it.
"""

import itertools
import re

LONG = 160  # characters in a paragraph that is divided further
SPAN = re.compile(
    r"(?P<display>\$\$.+?\$\$|\\\[.+?\\\]|\\begin(\{[\w*]+\}).+?\\end\2|\[asy\].+?\[/asy\]|```.+?```)"
    r"|(?P<inline>\\\(.+?\\\)|\$(?:\\.|(?!\n\n)[^$\\])+\$(?!\.?\d))"  # `$5 and $6` is money
    r"|\\boxed\{(?:[^{}]|\{[^{}]*\})*\}|<answer>.+?</answer>|\\[\\$]",
    re.DOTALL,
)
# Cuts are looked for in a mask of the text, where each span is filled with one of these characters.
DISPLAY, INLINE, WORD = "\ue000", "\ue001", "\ue002"
PARAGRAPH_END, LINE_END = re.compile(r"\n\s*\n\s*"), re.compile(r"\n\s*")
SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b[MD][rs])(?<!Mrs)(?<!\.[a-z])"  # J. Smith, Dr. Lee, e.g.
    rf"[.!?]\)?\s+(?=[A-Z{INLINE}])|{DISPLAY}\.?\s*(?=[A-Z])|\n\s*(?=[A-Z]|\d+\. )"
)
# A lead-in ends in a colon, or is a heading, a line in bold or the number of an item.
LEAD_IN = re.compile(r"(?::\**|^ *#+ .*|^ *(?:\d+\. )?\*\*[^*\n]+\*\*|^ *\d+\.)\Z", re.MULTILINE)
EQUATION = re.compile(rf"{DISPLAY}|[{INLINE}.,; ]+(?:\n|\Z)")
BOLD_LABEL = re.compile(r"^([-#* \t]*?)(\*\*?|__)(Step[ \t]*\d*(?:[:.].*?)?)\2", re.MULTILINE)
STEP_LABEL = re.compile(r"^[-#* \t]*Step[ \t]*\d*(?:[ \t]*[:.]|$)[ \t]*", re.MULTILINE)


def masked(span: re.Match[str]) -> str:
    """As long as the span. A full stop inside the maths, as in `$x=1.$`, still ends a sentence."""
    if span["inline"] and re.search(r"\.\s*(?:\$|\\\))\Z", span[0]):
        return INLINE * (len(span[0]) - 1) + "."
    return (DISPLAY if span["display"] else INLINE if span["inline"] else WORD) * len(span[0])


def split_solution(text: str) -> list[str]:
    """The steps, in order. Only the white space between them is lost."""
    text = text.strip()
    mask = SPAN.sub(masked, text)
    has_maths = DISPLAY in mask or INLINE in mask
    gap = PARAGRAPH_END if PARAGRAPH_END.search(mask) else LINE_END
    cuts = [0, *(found.end() for found in gap.finditer(mask)), len(text)]
    for start, end in list(itertools.pairwise(cuts)):
        if end - start > LONG:
            cuts += [found.end() for found in SENTENCE_END.finditer(mask, start, end)]

    steps: list[str] = []
    before = ""
    for start, end in itertools.pairwise(sorted(set(cuts))):
        piece = mask[start:end].strip()
        same_sentence = has_maths and piece[0].islower() and not before.endswith(".")
        if steps and (LEAD_IN.search(before) or EQUATION.match(piece) or same_sentence):
            steps[-1] += text[start:end]
        else:
            steps.append(text[start:end])
        before = piece
    return [step.strip() for step in steps]


def unlabelled_steps(text: str) -> list[str]:
    """The steps of a model's solution, without labels such as `**Step 1:**`."""
    found = split_solution(text.replace("Remaining steps:", ""))
    return [STEP_LABEL.sub("", BOLD_LABEL.sub(r"\1\3", step)).strip() for step in found]
