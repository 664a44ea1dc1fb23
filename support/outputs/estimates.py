"""What graded responses say about a model. The samples of one problem are never taken as independent."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

from support.data.responses import Response, by_problem
from support.grading import after_thought, final_answer
from support.metrics import mean, wilson_interval

K = TypeVar("K", bound=Hashable)
A = TypeVar("A")


def grouped(named: Iterable[tuple[K, A]]) -> dict[K, list[A]]:
    groups: dict[K, list[A]] = {}
    for name, item in named:
        groups.setdefault(name, []).append(item)
    return groups


def stated_answer(text: str) -> str | None:
    """The content of the last box or, for tasks that ask for <answer> tags, of the last such tags."""
    if (box := final_answer(text)) is not None:
        return box
    tagged = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", after_thought(text), re.DOTALL)
    return tagged[-1].strip() if tagged else None


def accuracy_and_length(responses: Sequence[Response]) -> dict[str, Any]:
    """`n` counts responses, and the interval counts problems."""
    accuracy, problems = mean(response.correct for response in responses), len(by_problem(responses))
    lengths = [response.tokens for response in responses if response.tokens is not None]
    return {
        "accuracy": accuracy,
        "mean_score": mean(response.score for response in responses),
        "interval": wilson_interval(accuracy, problems),
        "n": len(responses),
        "problems": problems,
        "mean_tokens": mean(lengths) if lengths else None,
    }


def pass_at_k(groups: Sequence[Sequence[Response]]) -> dict[str, float]:
    """The chance that one of k samples is right. Its unbiased estimate is 1 - C(wrong, k) / C(all, k)."""
    fewest = min(map(len, groups))
    counts = [(sum(not response.correct for response in group), len(group)) for group in groups]
    ks = sorted({fewest, *(2**power for power in range(fewest.bit_length()))})
    return {str(k): mean(1 - math.comb(wrong, k) / math.comb(n, k) for wrong, n in counts) for k in ks}


def accuracy_by_budget(responses: Sequence[Response]) -> dict[str, float]:
    """The accuracy under limits of 1, 2, 3, 4, 6, 8, 12, ... tokens, up to the longest response.

    A limit changes none of the tokens before it. It only cuts off the longer responses, which are then wrong.
    """
    if any(response.tokens is None for response in responses):
        return {}
    longest = max(response.tokens or 1 for response in responses)
    ladder = {size * 2**power for size in (1, 3) for power in range(longest.bit_length())}
    limits = sorted({min(limit, longest) for limit in ladder} | {longest})
    return {str(limit): mean(r.correct and (r.tokens or 0) <= limit for r in responses) for limit in limits}


def association_p_value(cases: Sequence[tuple[int, int, bool, bool]]) -> float:
    """Each case is (cluster, stratum, x, y). Do x and y go together within strata? A one-sided test.

    It is Cochran, Mantel and Haenszel's, with the variance taken over whole clusters. If x varies in no
    stratum, the strata are pooled.
    """
    strata = list(grouped((case[1], case) for case in cases).values())
    if all(len({x for _, _, x, _ in some}) == 1 for some in strata):
        strata = [list(cases)] if cases else []
    sums = defaultdict[int, float](float)
    for some in strata:
        mean_x, mean_y = mean(case[2] for case in some), mean(case[3] for case in some)
        for cluster, _, x, y in some:
            sums[cluster] += (x - mean_x) * (y - mean_y)
    spread = math.hypot(*sums.values())
    return statistics.NormalDist().cdf(-sum(sums.values()) / spread) if spread else 1.0
