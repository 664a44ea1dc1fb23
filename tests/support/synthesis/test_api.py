"""The client for OpenAI-compatible servers, against a mock on loopback."""

import json
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import agents
import synth
from support.errors import RunError, UserError
from support.synthesis import client
from tests.fixtures.helpers import flags
from tests.fixtures.tiny import read_jsonl, write_jsonl

SAMPLING = {"temperature": 0.3, "top_p": 0.9, "max_tokens": 77}
KEY = "sk-test/0123456789abcdef"


@dataclass
class Reply:
    body: object = ""  # text is sent as it is, anything else as JSON
    status: int = 200
    headers: dict = field(default_factory=dict)


def says(text, reason="stop"):
    return Reply({"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": reason}]})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"], None))
        self.send(Reply({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        self.server.agents.add(self.headers["User-Agent"])
        self.send(self.server.answer(body["messages"][-1]["content"]))

    def send(self, reply):
        if reply is None:  # hang up
            return
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(data)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, answer, models):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.models, self.seen, self.agents = answer, models, [], set()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def messages(self):
        return [body["messages"][0]["content"] for _, _, body in self.seen if body]


@pytest.fixture
def serve(monkeypatch):
    """Start a server that gives the replies in turn, repeating the last. One may be a function."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(client, "WAIT", 0.001)
    started = []

    def serve(*replies, models=("only",)):
        queue = list(replies)

        def answer(text):
            reply = queue.pop(0) if len(queue) > 1 else queue[0]
            return reply(text) if callable(reply) else reply

        started.append(mock := Mock(answer, models))
        threading.Thread(target=mock.serve_forever, args=(0.005,), daemon=True).start()
        return mock

    yield serve
    for mock in started:
        mock.shutdown()
        mock.server_close()


def ask(mock, texts=("q",), **changes):
    calls = [(text, [number]) for number, text in enumerate(texts)]
    changes = {"key_variable": "OPENAI_API_KEY"} | changes
    return client.complete_all(client.Server(mock.url, "only", **changes), calls, SAMPLING)


def test_a_request_carries_the_settings_the_key_and_a_seed_of_its_own(serve):
    mock = serve(says("a"))
    assert ask(mock, "qq", concurrency=1) == ask(mock, "qq", concurrency=1) == ["a", "a"]
    seeds = [body.pop("seed") for _, _, body in mock.seen]
    assert seeds[:2] == seeds[2:] and seeds[0] != seeds[1] and all(0 <= seed < 2**31 for seed in seeds)
    body = {"model": "only", "messages": [{"role": "user", "content": "q"}]}
    body |= SAMPLING
    assert mock.seen == [("/v1/chat/completions", f"Bearer {KEY}", body)] * 4
    assert ask(mock, []) == [] and mock.agents == {"nanosatori"}


def test_requests_overlap_up_to_the_limit_and_come_back_in_order(serve):
    together, inside, counts = threading.Barrier(4, timeout=10), set(), []

    def answer(text):
        inside.add(text)
        together.wait()  # only four at once can pass
        time.sleep(0.02 - 0.004 * (int(text) % 4))  # the last in is the first out
        counts.append(len(inside))
        inside.remove(text)
        return says(text)

    texts = [str(n) for n in range(12)]
    assert ask(serve(answer), texts, concurrency=4, retries=0) == texts
    assert max(counts) == 4


def test_a_silent_server_times_out_on_each_try(serve):
    release = threading.Event()
    mock = serve(lambda text: release.wait(10) and None)
    with pytest.raises(RunError, match="timed out"):
        ask(mock, timeout=0.3, retries=1)
    assert mock.messages() == ["q", "q"]
    release.set()


def test_the_environments_proxy_is_used(serve, monkeypatch):
    proxy, server = serve(says("by proxy")), serve(says("direct"))
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
    assert ask(server) == ["direct"]  # no_proxy is set
    monkeypatch.setenv("no_proxy", "")
    assert ask(server) == ["by proxy"] and proxy.seen[0][0] == server.url + "/chat/completions"


@pytest.mark.parametrize("status", [200, 302, 401, 403, 404, 500])
def test_an_error_quotes_the_server(serve, status):
    with pytest.raises((RunError, UserError), match="<h1>Your region is blocked"):
        ask(serve(Reply("<h1>Your region is blocked</h1>", status)), retries=0)


PASSING = {
    **{str(status): Reply("busy", status) for status in (408, 429, 500, 502, 503)},
    "hang-up": None,
    "short body": Reply('{"choices"', headers={"Content-Length": 500}),
}
UNUSABLE = {
    "aborted": says("The ans", "abort"),
    "aborted, in another spelling": says("The ans", "aborted"),
    "short of resources": says("The ans", "insufficient_system_resource"),
    "content that is no text": says(7),
    "failed": says("", "error"),
    "null": says(None),
    "null, with no reason": says(None, None),
    "deeply nested": Reply("[" * 100_000 + "]" * 100_000),
    "malformed JSON": Reply('{"choices": [{"mess'),
    "HTML": Reply("<html>Gateway</html>"),
    "a list": Reply([1]),
    "an error under 200": Reply({"error": {"message": "overloaded"}}),
    "no choices": Reply({"choices": []}),
    "no message": Reply({"choices": [{"message": None}]}),
}


@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_that_may_pass_is_retried_a_bounded_number_of_times(serve, fault):
    mock = serve(PASSING[fault], PASSING[fault], says("a"))
    assert ask(mock, retries=2) == ["a"]
    mock = serve(PASSING[fault])
    with pytest.raises(RunError, match="gave up"):
        ask(mock, retries=2)
    assert mock.messages().count("q") == 3


@pytest.mark.parametrize("fault", UNUSABLE)
def test_an_unusable_reply_stops_the_run_and_is_never_taken_as_text(serve, fault):
    with pytest.raises(RunError, match="no usable reply.*run the same command"):
        ask(serve(UNUSABLE[fault]))


def test_waits_double_unless_retry_after_sets_them(serve, monkeypatch):
    def waits(reply, retries):
        pauses = []
        monkeypatch.setattr(time, "sleep", pauses.append)
        with pytest.raises(RunError):
            ask(serve(reply), retries=retries)
        return pauses

    monkeypatch.setattr(client, "WAIT", 1.0)
    assert waits(Reply("", 503), 5) == [2, 4, 8, 16]  # the first retry is at once
    assert waits(Reply("", 429, {"Retry-After": 3}), 2) == [3, 3]
    assert waits(Reply("", 429, {"Retry-After": 86400}), 1) == [600]


@pytest.mark.parametrize(("status", "words"), [(401, "refused the key"), (403, "HTTP 403"), (404, "no such")])
def test_a_users_mistake_is_not_retried_and_stops_the_other_requests(serve, status, words):
    mock = serve(Reply("no such model", status))
    with pytest.raises(UserError, match=words):
        ask(mock, "abcdefghij", concurrency=2)
    assert len(mock.seen) <= 2


def test_a_refused_request_is_dropped_alone_unless_all_are_refused(serve, capsys):
    mock = serve(lambda text: says(text) if text == "a" else Reply("beyond the context", 400))
    assert ask(mock, "abcdef") == ["a", *[None] * 5]
    assert len(mock.seen) == 6
    warning = capsys.readouterr().err
    assert "5 of 6" in warning and "beyond the context" in warning
    with pytest.raises(UserError, match="beyond the context"):
        ask(mock, "bcdef")


def test_only_a_finished_reply_counts(serve):
    reasons = ["stop", "eos", "length", "content_filter"]
    assert ask(serve(lambda text: says("a", text)), reasons) == ["a", "a", None, None]
    declined = Reply({"choices": [{"message": {"content": None, "refusal": "No."}, "finish_reason": "stop"}]})
    assert ask(serve(says(None, "length"))) == ask(serve(declined)) == [None]
    assert ask(serve(says("é \ud83d"))) == ["é ?"]


def test_a_reply_that_ended_for_an_unknown_reason_is_not_taken_as_whole(serve, capsys):
    reasons = ["STOP", "eos_token", "model_length", "tool_calls"]
    assert ask(serve(lambda text: says("a", text)), reasons) == ["a", "a", None, None]
    assert "unknown reason, tool_calls" in capsys.readouterr().err


def part(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": "4", "reasoning": "2+2"}, "<think>2+2</think>4"),
        ({"content": "4", "reasoning": None, "reasoning_content": "2+2"}, "<think>2+2</think>4"),
        ({"content": [{"type": "thinking", "thinking": [part("2+2")]}, part("4")]}, "<think>2+2</think>4"),
        ({"content": [part("So "), part("4")]}, "So 4"),
        ({"content": "4", "reasoning_content": "\n"}, "4"),
        ({"content": "", "reasoning_content": "hmm"}, None),
        ({"content": "\n", "refusal": "No."}, None),
        ({"content": "4", "reasoning": KEY}, None),
    ],
)
def test_a_replys_text_and_thoughts_are_read_wherever_the_server_put_them(serve, message, text):
    mock = serve(Reply({"choices": [{"message": message, "finish_reason": "stop"}]}))
    assert ask(mock, "abcdef") == [text] * 6 and len(mock.seen) == 6


def test_a_prompt_that_always_fails_a_working_server_is_dropped_alone(serve, capsys):
    mock = serve(lambda text: Reply("Context size has been exceeded.", 500) if text == "c" else says(text))
    assert ask(mock, "abcdef", retries=1) == ["a", "b", None, "d", "e", "f"]
    assert mock.messages().count("c") == 2 and "Context size" in capsys.readouterr().err
    assert ask(mock, "c", retries=1) == [None]


def test_running_again_is_advised_only_once_work_has_begun(serve):
    mock = serve(Reply("busy", 503))
    with pytest.raises(RunError, match="once the server works, run the same command"):
        ask(mock, retries=0)
    with pytest.raises(UserError, match=r"busy\)$"):
        client.connect(client.Server(mock.url, retries=0))


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_not_followed(serve, status):
    elsewhere = serve(says("a"))
    with pytest.raises(UserError, match="redirects"):
        ask(serve(Reply("", status, {"Location": elsewhere.url + "/chat/completions"})))
    assert elsewhere.seen == []


def test_connecting_finds_the_root_and_the_only_model(serve):
    mock = serve(says("", "length"))
    for url in (mock.url, mock.url + "/", mock.url + "/chat/completions", mock.url.removesuffix("/v1")):
        assert client.connect(client.Server(url)) == client.Server(mock.url, "only")
    several = serve(says("a"), models=["a", "b"])
    with pytest.raises(UserError, match="serves 2 models"):
        client.connect(client.Server(several.url))
    assert client.connect(client.Server(several.url, "b")).model == "b"


@pytest.mark.parametrize(
    "url", ["http://me:secret@host/v1", "http://host/v1?key=secret", "http://me:secret/v1", "http:///secret"]
)
def test_a_url_that_is_broken_or_may_hold_a_secret_is_refused_unquoted(url):
    with pytest.raises(UserError) as refused:
        client.check_url(url)
    assert "secret" not in str(refused.value)


def test_a_missing_a_broken_and_a_placeholder_key(serve, monkeypatch):
    mock = serve(Reply("", 401))
    monkeypatch.delenv("MY_KEY", raising=False)
    with pytest.raises(UserError, match="wants a key: name its variable with --api-key-env"):
        ask(mock, key_variable="MY_KEY")
    monkeypatch.setenv("MY_KEY", "first\nsecond")
    with pytest.raises(UserError, match="characters that a key cannot have"):
        client.connect(client.Server(mock.url, key_variable="MY_KEY"))
    assert [key for _, key, _ in mock.seen] == [None]
    monkeypatch.setenv("MY_KEY", "x")
    assert ask(serve(says("\\boxed{x}")), key_variable="MY_KEY") == ["\\boxed{x}"]


# synth.py through servers


def test_a_server_that_ignores_the_temperature_is_noticed(serve, capsys):
    def warns(mock, temperature):
        agent = agents.served_agent(client.Server(mock.url), synth.Settings(temperature=temperature))
        agent([agents.Request("q", [0])], 2)
        return "may ignore --temperature" in capsys.readouterr().err

    assert warns(serve(says("a")), 0.3)
    assert not warns(serve(says("a")), 0.0)
    assert not warns(serve(says("Hi"), says("a"), says("b")), 0.3)


def synthesise(folder, generator, critic, problems=("What is 6*7+5?",), **changes):
    rows = [{"problem": text, "answer": "47", "solution": "6*7=42 and 42+5=47"} for text in problems]
    data, out = write_jsonl(folder / "problems.jsonl", rows), folder / "out.jsonl"
    synth.main(flags(model=generator.url, critic=critic.url, data=data, out=out, **changes))
    return read_jsonl(out), json.loads((folder / "out.jsonl.yield.json").read_text())


ECHOES = {
    "401": (Reply({"error": f"bad key {KEY}"}, 401), 2),
    "404": (Reply({"error": f"no model for {KEY}"}, 404), 2),
    "500": (Reply(f"{'.' * 480}{KEY}", 500), 1),  # the key lies across the place where messages are cut
    "escaped": (Reply(json.dumps({"error": KEY}).replace("/", "\\/"), 500), 1),
    "400": (Reply({"error": KEY}, 400), 2),
    "200": (Reply({"headers": KEY}), 1),
    "in a review": (says(f"CHECK: {KEY} agrees."), 2),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_the_key_is_sent_but_never_shown_or_written(serve, tmp_path, capfd, echo):
    reply, expected = ECHOES[echo]
    solution = says("6*7=42.\n\n\\boxed{47}")
    generator = serve(solution, says(f"{KEY} \\boxed{{47}}"), solution)
    critic, status = serve(says("Hi"), reply), 0
    try:
        named = {"api_key_env": "OPENAI_API_KEY", "critic_api_key_env": "OPENAI_API_KEY"}
        synthesise(tmp_path, generator, critic, samples=2, retries=1, **named)
    except SystemExit as stopped:
        status = stopped.code
    assert status == expected
    assert len(critic.messages()) > 1
    assert {key for _, key, _ in generator.seen + critic.seen} == {f"Bearer {KEY}"}
    written = [path.read_text() for path in tmp_path.iterdir()]
    assert "OPENAI_API_KEY" in "".join(written)
    for text in (*capfd.readouterr(), *written):
        assert KEY[:7] not in text and KEY[-10:] not in text


def test_bad_reviews_from_a_served_critic_are_counted_and_dropped(serve, tmp_path):
    reviews = {
        "honest": says("STEP: 1\nERROR: That is 6*8.\nHINT: Use 35+7."),
        "rambling": says("Something seems off here."),
        "telling": says("STEP: 1\nERROR: The reference solution has 42.\nHINT: Use 35+7."),
        "blurting": says("STEP: 1\nERROR: That is 6*8.\nHINT: I should reach 47."),
        "endless": says("STEP: 1\nERROR: That is 6*8.\nHINT: Use 3", "length"),
    }
    critic = serve(says("Hi"), lambda text: reviews[text.split("<problem>")[1].split()[0]])
    generator = serve(lambda text: says("Step: \\boxed{47}" if "35+7" in text else "6*7=48.\n\n\\boxed{53}"))
    problems = [f"{name} <|im_end|>" for name in reviews]
    rows, counts = synthesise(tmp_path, generator, critic, problems, samples=1, stock_phrases=False)
    response = "6*7=48.<|reflect|>That is 6*8.<|explore|>Use 35+7.<|continue|>\\boxed{47}"
    assert [(row["problem"], row["response"], row["type"]) for row in rows] == [
        (problems[0], response, "III-I")
    ]
    assert counts["dropped"] == {
        "critic reply unparsable": 1,
        "critic gave away the reference": 2,
        "critic cut off or refused": 1,
    }
    saved = {row["problem"].split()[0]: row for row in read_jsonl(tmp_path / "out.jsonl.dropped.jsonl")}
    assert saved["rambling"] == {
        "reason": "critic reply unparsable",
        "problem": problems[1],
        "work": "6*7=48.\n\n\\boxed{53}",
        "reply": "Something seems off here.",
    }
    assert "reach 47" in saved["blurting"]["reply"] and len(saved) == 4
    for mock, sampling, calls in ((generator, (0.3, 2048), 6), (critic, (0.2, 256), 5)):
        used = Counter((body["temperature"], body["max_tokens"]) for _, _, body in mock.seen[2:])
        assert used == {sampling: calls}
        assert not any("<|im_end|>" in text for text in mock.messages())
    assert all("42+5=47" in text for text in critic.messages()[1:])
    assert not any("42+5=47" in text for text in generator.messages())


@pytest.mark.parametrize("broken", [says("6*7", "abort"), says(None), says("")])
def test_a_batch_that_the_server_failed_is_asked_for_again(serve, tmp_path, broken):
    failing = {"now": True}
    generator = serve(lambda text: broken if failing["now"] and "LATE" in text else says("\\boxed{47}"))
    given = (tmp_path, generator, serve(says("CHECK: Fine.")))
    problems = [f"{when} {number}" for when in ("EARLY", "LATE") for number in range(5)]
    with pytest.raises(SystemExit) as stopped:
        synthesise(*given, problems, samples=1, save_every=5, retries=1)
    assert stopped.value.code == 1
    failing["now"] = False
    generator.seen.clear()
    rows, counts = synthesise(*given, problems, samples=1, save_every=5, retries=1)
    assert [row["problem"] for row in rows if row["type"] == "I"] == problems and not counts["dropped"]
    assert not any("EARLY" in text for text in generator.messages())


@pytest.mark.parametrize(
    ("flags", "turns"),
    [
        ({"template": "Q: {problem}"}, [("user", "Q: Why?")]),
        ({"template": "chat", "system": "Be brief."}, [("system", "Be brief."), ("user", "Why?")]),
    ],
)
def test_a_served_generator_gets_the_users_prompt(serve, flags, turns):
    mock = serve(says("a"))
    agents.served_agent(client.Server(mock.url), synth.Settings(**flags))(
        [agents.Request("Why?", [0], True)], 1
    )
    assert [(turn["role"], turn["content"]) for turn in mock.seen[-1][2]["messages"]] == turns


@pytest.mark.parametrize(("template", "kept"), [("In <think> tags: {problem}", True), ("{problem}", False)])
def test_thoughts_that_the_server_split_off_are_kept_if_the_prompt_asks(serve, tmp_path, template, kept):
    message = {"content": "\\boxed{47}", "reasoning": "42+5"}
    generator = serve(Reply({"choices": [{"message": message, "finish_reason": "stop"}]}))
    rows, _ = synthesise(tmp_path, generator, serve(says("CHECK: Fine.")), samples=1, template=template)
    assert rows[0]["response"] == "<think>42+5</think>" * kept + "\\boxed{47}"


INSTRUCTIONS = r"""
[critic]
role = 'Puzzle: {problem} Notes: {notes}'
diagnose = '{work} Of {count}, say STEP: ERROR: HINT: in \text{words} {} {moves}'
[generator]
carry_on = '{situation} {problem} / {work} / \boxed{x}'
[after_an_error]
situation = "Go on."
"""


def test_one_file_replaces_the_instructions_and_other_braces_stay_text(serve, tmp_path, capsys):
    (file := tmp_path / "mine.toml").write_text(INSTRUCTIONS)
    generator = serve(lambda text: says("\\boxed{47}" if "Go on." in text else "{notes} \\boxed{1}"))
    critic = serve(says("STEP: 1\nERROR: No.\nHINT: Add."))
    given = {"samples": 1, "stock_phrases": False, "instructions": file}
    rows, _ = synthesise(tmp_path, generator, critic, ["{work}?"], **given)
    assert [row["type"] for row in rows] == ["III-I"]
    assert critic.messages()[-1] == (
        "Puzzle: {work}? Notes: 6*7=42 and 42+5=47\nFinal answer: 47\n\n"
        "Step 1: {notes} \\boxed{1} Of 1, say STEP: ERROR: HINT: in \\text{words} {} {moves}"
    )
    assert generator.messages()[-1] == "Go on. {work}? / {notes} \\boxed{1}\n\nNo.\n\nAdd. / \\boxed{x}"
    file.write_text(INSTRUCTIONS.replace("Go on", "Proceed"))
    with pytest.raises(SystemExit):
        synthesise(tmp_path, generator, critic, ["{work}?"], **given)
    assert "--instructions has other content" in capsys.readouterr().err


def test_each_server_gets_only_its_own_key(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("CRITICS", "the critic's own key")
    generator, critic = serve(says("\\boxed{47}")), serve(says("CHECK: Fine."))
    synthesise(tmp_path, generator, critic, samples=1, critic_api_key_env="CRITICS")
    assert {key for _, key, _ in generator.seen} == {None}
    assert {key for _, key, _ in critic.seen} == {"Bearer the critic's own key"}


LOCAL, OPENAI, OTHER = "http://localhost:8000/v1", "https://api.openai.com/v1", "https://example.com/v1"


@pytest.mark.parametrize(
    ("names", "given", "expected"),
    [
        ((LOCAL, LOCAL + "/"), ("", ""), ["OPENAI_API_KEY"] * 2),
        ((LOCAL, OPENAI), ("", ""), ["", "OPENAI_API_KEY"]),
        ((LOCAL, "http://localhost:8001/v1"), ("", ""), ["", ""]),
        (("a/checkpoint", OTHER), ("", ""), ["", ""]),
        ((OTHER, OTHER), ("PATH", ""), ["PATH", "PATH"]),
        ((OTHER, OPENAI), ("PATH", "none"), ["PATH", ""]),
    ],
)
def test_which_variable_holds_each_servers_key(names, given, expected):
    assert client.key_variables(names, given) == expected  # no request is made


@pytest.mark.parametrize("value", [KEY, "gsk_0123456789abcdef", "PATH"])
def test_a_key_in_place_of_its_variable_or_one_variable_for_two_servers_is_refused(
    serve, tmp_path, capfd, value
):
    generator, critic = serve(says("a")), serve(says("a"))
    with pytest.raises(SystemExit, match="2"):
        synthesise(tmp_path, generator, critic, api_key_env=value)
    shown = capfd.readouterr().err
    assert "--critic-api-key-env" in shown and value not in shown and not generator.seen + critic.seen
    assert [path.name for path in tmp_path.iterdir()] == ["problems.jsonl"]
