"""A client for OpenAI-compatible chat servers: concurrent, with bounded retries."""

import contextlib
import dataclasses
import os
import re
import threading
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import urllib3

from support.errors import RunError, UserError
from support.metrics import say

A = TypeVar("A")
WAIT, LONGEST_WAIT = 1.0, 600  # seconds: the wait doubles with each retry, or a Retry-After header sets it
PASSING = (408, 409, 429, *range(500, 600))  # the statuses of faults that may pass
OPENAI_KEY = "OPENAI_API_KEY"
_ADVICE = "once the server works, run the same command to continue"
# The values of finish_reason: for a whole reply, for a failure of the server, and for any early end.
_WHOLE = ("", "stop", "eos", "eos_token", "stop_sequence", "end_turn")
FAILED = ("abort", "aborted", "error", "insufficient_system_resource")
UNFINISHED = (*FAILED, "length", "model_length", "content_filter", "repetition")


@dataclass(frozen=True)
class Server:
    url: str  # such as http://localhost:8000/v1
    model: str = ""  # as the server names it; asked for when empty
    key_variable: str = ""  # only this name is ever stored or shown
    concurrency: int = 32
    timeout: float = 600.0
    retries: int = 5

    def key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    def hide_key(self, text: str) -> str:
        """Servers echo keys, sometimes with JSON's backslashes."""
        return re.sub(r"\\*".join(map(re.escape, self.key())), "[key]", text) if self.key() else text


class Refused(UserError):
    """The server will not take this request, such as a prompt beyond its context."""


class _InternalError(RunError):
    """HTTP 500 on every try. llama.cpp's server answers so when a prompt outgrows its context."""


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def check_url(url: str) -> str:
    """The root of a server's API. URLs are stored and shown, so one that may hold a secret is refused."""
    try:
        parts = urllib.parse.urlsplit(url)
        valid = parts.hostname and parts.port != 0 and url.isascii() and " " not in url
    except ValueError:  # its message may quote a password
        valid = False
    if not valid:
        raise UserError("a server's URL is not valid; it should look like http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError("a server's URL takes no password or query: give its key through --api-key-env")
    return url.rstrip("/").removesuffix("/chat/completions") + ("" if parts.path.strip("/") else "/v1")


def key_variables(names: Sequence[str], given: Sequence[str]) -> list[str]:
    """The variable that holds the key of the generator's server and of the critic's, or "" for no key.

    A key goes only to the server that it is named for. $OPENAI_API_KEY needs no naming for OpenAI's own
    server, or for a lone one on this machine.
    """
    if any(name not in ("", "none", OPENAI_KEY, *os.environ) for name in given):  # it may be the key itself
        raise UserError("--api-key-env and --critic-api-key-env take the name of a variable that is set")
    urls = [urllib.parse.urlsplit(check_url(name) if is_url(name) else "") for name in names]
    alone = len({(url.scheme, url.netloc) for url in urls if url.netloc}) < 2
    if given[0] and not given[1] and not alone:
        raise UserError(
            "of two servers, --api-key-env is the generator's: give --critic-api-key-env too, or none"
        )
    trusted = ("api.openai.com", *(("localhost", "127.0.0.1", "::1") if alone else ()))
    named = zip(urls, [given[0], given[1] or given[0]], strict=True)
    found = [name or (OPENAI_KEY if url.hostname in trusted else "") for url, name in named]
    return ["" if name == "none" else name for name in found]


def connections(url: str) -> urllib3.PoolManager:
    """Through the proxy that the environment names for this URL, if there is one."""
    parts = urllib.parse.urlsplit(url)
    if not (proxy := urllib.request.getproxies().get(parts.scheme)) or urllib.request.proxy_bypass(
        parts.netloc
    ):
        return urllib3.PoolManager()
    login = urllib.parse.unquote(urllib3.util.parse_url(proxy).auth or "")
    return urllib3.ProxyManager(proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=login or None))


def call(server: Server, path: str, body: Any, read: Callable[[Any], A]) -> A:
    """One JSON exchange, whose reply goes through `read`. A redirect could carry the key elsewhere."""
    url, key, status = server.url + path, server.key(), 0
    headers = {"User-Agent": "nanosatori"} | ({"Authorization": f"Bearer {key}"} if key else {})
    retries = urllib3.Retry(
        server.retries,
        allowed_methods=None,  # POST too
        status_forcelist=PASSING,
        backoff_factor=WAIT,
        retry_after_max=LONGEST_WAIT,
        raise_on_status=False,
    )
    how: dict[str, Any] = {
        "headers": headers,
        "retries": retries,
        "timeout": server.timeout,
        "redirect": False,
    }
    try:
        with connections(url) as pool:
            reply = pool.request("POST" if body else "GET", url, json=body, **how)
    except urllib3.exceptions.HTTPError as error:
        fault = str(error)
    else:
        if (status := reply.status) < 300:
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                return read(reply.json())
        what = "with no usable reply: " if status < 300 else ""
        fault = f"HTTP {status} {what}{reply.data[:10000].decode(errors='replace')}"
    fault = " ".join(server.hide_key(fault).split())[:500]
    if status in (401, 403):
        wanted = "wants a key: name its variable with --api-key-env, or --critic-api-key-env"
        raise UserError(f"{url} {f'refused the key in ${server.key_variable}' if key else wanted} ({fault})")
    if 300 <= status < 400:
        raise UserError(f"{url} redirects, which is not followed: give the final URL ({fault})")
    if 400 <= status < 500 and status not in PASSING:
        raise (Refused if status in (400, 413, 422) else UserError)(f"{url}: {fault}")
    raise (_InternalError if status == 500 else RunError)(f"{url}: gave up ({fault})")


def _greet(server: Server) -> None:
    """The shortest request, which any working server answers."""
    hello = {"model": server.model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    call(server, "/chat/completions", hello, lambda reply: reply["choices"][0]["message"])


def _text_of(content: Any, key: str = "text") -> str:
    """Content is text, or a list of parts such as {"text": ...} and {"thinking": ...}."""
    if isinstance(content, list):
        return "".join(_text_of(part.get(key)) for part in content)
    return "" + (content or "")  # anything but text raises


def complete(server: Server, body: dict[str, Any]) -> str | None:
    """The reply's text. Thoughts that the server split off are put back in front of it, in <think> tags."""

    def read(reply: Any) -> str | None:
        choice = reply["choices"][0]
        message, reason = choice["message"], (choice.get("finish_reason") or "").lower()
        if reason in FAILED:
            raise ValueError("the server gave up")
        if reason in UNFINISHED:
            return None
        if reason not in _WHOLE:
            raise Refused(f"{server.url}: a reply ended for an unknown reason, {server.hide_key(reason):.80}")
        content, apart = message.get("content"), message.get("reasoning") or message.get("reasoning_content")
        text = _text_of(content)
        thoughts = (
            _text_of(content, "thinking") if isinstance(content, list) and not apart else _text_of(apart)
        )
        if not text.strip() and (thoughts or message.get("refusal")):
            return None  # the model's own doing, which asking again would not change
        if content is None:
            raise ValueError("no text")
        return f"<think>{thoughts}</think>{text}" if thoughts.strip() else text

    try:
        text = call(server, "/chat/completions", {"model": server.model} | body, read)
    except _InternalError as error:
        with contextlib.suppress(RunError):
            _greet(dataclasses.replace(server, retries=0))
            raise Refused(str(error)) from None  # the server works, so the fault lies in this request
        raise
    if text is None:
        return None
    if len(server.key()) >= 8 and server.hide_key(text) != text:  # a shorter key is a placeholder, like `x`
        return None
    return text.encode(errors="replace").decode()  # JSON can hold half a character; a tokenizer cannot


def connect(server: Server) -> Server:
    """Check the address, the key and the model's name with one short request, before any long work."""
    if not (server.key().isascii() and server.key().isprintable()):
        raise UserError(f"${server.key_variable} holds characters that a key cannot have")
    server = dataclasses.replace(server, url=(url := check_url(server.url)))
    try:
        if not server.model:
            names = call(server, "/models", None, lambda reply: [str(m["id"]) for m in reply["data"]])
            if len(names) != 1:
                raise UserError(
                    f"{url} serves {len(names)} models: name one with --model-name or --critic-name"
                )
            server = dataclasses.replace(server, model=names[0])
        _greet(server)
    except RunError as error:
        raise UserError(str(error)) from None
    return server


def complete_all(
    server: Server,
    calls: Sequence[tuple[str, Sequence[int]]],
    sampling: dict[str, Any],
    system: str = "",
) -> list[str | None]:
    """The reply to each (message, seed), in order; None where it was cut off or refused."""
    stop = threading.Event()
    faults: list[Exception] = []
    refusals: list[Refused] = []

    def one(text: str, seed: Sequence[int]) -> str | None:
        turns = [{"role": "system", "content": system}] if system else []
        body = {
            "messages": [*turns, {"role": "user", "content": text}],
            **sampling,
            "seed": zlib.crc32(repr(tuple(seed)).encode()) >> 1,
        }
        try:
            return None if stop.is_set() else complete(server, body)
        except Refused as error:
            refusals.append(error)
        except (UserError, RunError) as error:
            faults.append(error)
            stop.set()
        return None

    with ThreadPoolExecutor(server.concurrency) as pool:
        try:
            replies = list(pool.map(one, *zip(*calls, strict=True)))
        finally:
            stop.set()
    if faults:
        raise RunError(f"{faults[0]}; {_ADVICE}") if isinstance(faults[0], RunError) else faults[0]
    if len({text for text, _ in calls}) > 4:  # so many prompts fail alike only by a setting, or the server
        if len(refusals) == len(calls):
            raise refusals[0]
        if set(replies) == {""}:
            raise RunError(f"{server.url}: all {len(calls)} replies were empty; {_ADVICE}")
        if not any(replies):
            say(f"warning: {server.url} finished none of {len(calls)} replies within the token limit")
    if refusals:
        say(f"warning: {len(refusals)} of {len(calls)} requests were refused, such as {refusals[0]}")
    return replies
