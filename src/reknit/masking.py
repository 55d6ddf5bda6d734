"""Finds the secrets in commands, URLs and messages, and replaces each with `***`.

Like `core`, this has no I/O and no state. It is outside `core` because `errors`, which `core` imports, needs it.
Where a value may or may not be a secret, it is hidden. A masked text is only for showing and comparing: never open it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

MASK = "***"


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """Commands that differ only in their secrets give the same result, and masking the result changes nothing."""
    return [_hide(argument, secrets) for argument, secrets in _in_arguments(arguments)]


def mask_url(location: str) -> str:
    """Only a URL's login and query are hidden, since the rest names a folder. A local path comes back as it is."""
    return _hide(location, _in_urls(location, _LONE_LOGIN)) if "://" in location else location


def mask(text: str) -> str:
    """Hide what looks like a secret in a message or a traceback."""
    return _hide(text, _in_message(text))


def mask_setting(name: str, value: object) -> str:
    """The `repr` of a setting, which is a secret if its name says so."""
    is_secret = isinstance(value, str) and _names_a_secret(name)
    return "***" if is_secret else mask(repr(value))


class Masker:
    """Does what `mask` does, and also hides a command's own secrets where a message quotes them with no name."""

    def __init__(self, arguments: Sequence[str] = ()) -> None:
        values = {value for argument, secrets in _in_arguments(arguments) for value in _spellings(argument, secrets)}
        # A short value may also be part of an ordinary word, or the name of a folder.
        self._patterns = [
            re.compile(re.escape(value) if len(value) >= _LONG else rf"(?<![^\W_]|/){re.escape(value)}(?![^\W_])")
            for value in values
        ]

    def __call__(self, text: str) -> str:
        known = [_Secret(*match.span()) for pattern in self._patterns for match in pattern.finditer(text)]
        return _hide(text, [*known, *_in_message(text)])


class _Secret(NamedTuple):
    start: int
    end: int
    is_password: bool = False
    """A password may be an ordinary word. Under another name, such a word is hidden only where it was given."""


def _hide(text: str, secrets: Iterable[_Secret]) -> str:
    pieces: list[str] = []
    done = 0
    for start, end, _ in sorted(secret for secret in secrets if secret.start < secret.end):
        if start > done or not pieces:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


_SHORTEST, _LONG = 6, 16
_ORDINARY = re.compile(r"[a-z_]+|[\d.]+")


def _spellings(argument: str, secrets: Iterable[_Secret]) -> Iterator[str]:
    """The ways in which an error may quote these secrets. A parser that trips on one quotes only its beginning."""
    for start, end, is_password in secrets:
        value = argument[start:end]
        beginning = re.split(r"[\s/?#@]", value)[0]
        encoded = quote(value, safe="", errors="replace")
        for each in (value, beginning, repr(value)[1:-1], unquote(value), encoded) if value != MASK else ():
            if len(each) >= (_SHORTEST if is_password or not _ORDINARY.fullmatch(each) else _LONG):
                yield each


# Names.

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r"(password|passwd|passphrase|secret|credential)s?(_|$)|(^|_)pwd?$")
_ACCESS = re.compile(r"(^|_)(api|access|auth|hf|hub|private|secret|wandb)_?(key|token)s?(_|$)")
_OTHER = re.compile(r"(^|_)(auth|authorization|bearer|cookie|pat|sas|sig|webhook|webhook_url|connection_string)$")
_POINTER = re.compile(r"_(file|path|dir|env|var|name|type|length)$")
"""A name that ends so says where a secret is, or describes one."""
_HARMLESS = {
    "token": re.compile(
        "pad|padding|eos|bos|eot|eod|unk|sep|cls|class|mask|blank|start|end|stop|special|extra|image|audio|video|think"
        "|prefix|suffix|placeholder|initializer|instance|trigger|first|last|next|new|per|by|max|min|num|n"
    ),
    "key": re.compile(
        "text|label|labels|target|input|output|source|prompt|response|completion|question|answer|chosen|rejected"
        "|messages|content|caption|image|audio|video|feature|column|field|data|dataset|json|jsonl|id|index|length|split"
        "|sort|group|partition|primary|keep|drop|ignore|metric|monitor|loss|reward|score|state|dict|model|checkpoint"
        "|ckpt|cache|config|task|query|train|val|valid|eval|test|rng|prng|d|per|by|max|min|num|n"
    ),
    "pass": re.compile("forward|backward|first|second|last|single|one|two|multi|low|high|band|per|max|min|num|n"),
}
"""A token, a key or a pass is a secret unless the word before it is one of these. A list of the words that make it a
secret would have to name every service that there is."""
_NO_SECRET = re.compile(r"true|false|none|null|[\w./~-]+\.(pem|key|crt|json|ya?ml|txt)", re.IGNORECASE)


def _snake_case(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()


def _names_a_secret(name: str) -> bool:
    name = _snake_case(name)
    if _POINTER.search(name):
        return False
    if _PASSWORD.search(name) or _ACCESS.search(name) or _OTHER.search(name):
        return True
    before, last = ["", *name.split("_")][-2:]
    if last.endswith("token") and last != "token":
        before, last = last.removesuffix("token"), "token"
    return last in _HARMLESS and not _HARMLESS[last].fullmatch(before)


def _value_of(name: str, text: str, start: int, end: int) -> Iterator[_Secret]:
    if _names_a_secret(name) and not _NO_SECRET.fullmatch(text, start, end):
        yield _Secret(start, end, is_password=bool(re.search("pass|pw|secret", name, re.IGNORECASE)))


# Arguments and messages.

_NAME = r"[A-Za-z_][\w.-]{0,100}+"
_FLAG = re.compile(rf"--?{_NAME}")
_NEXT_FLAG = re.compile(r"--(?:[a-z_][\w.-]*|[A-Z][A-Za-z_.-]*)?(?![^\s='\"])|-[A-Za-z][a-z_-]*(?![^\s='\"])")
"""What follows a switch. Any other word that begins with a dash may be a random secret."""
_SHELL_FLAG = re.compile(r"-[a-z]{0,3}c")
_NEXT_PAIR = rf"[,;&] ?[+~]*{_NAME}[=:]"
_SETTING = re.compile(rf"(--?{_NAME})=(.*)|[+~]*({_NAME})=(.*?)(?={_NEXT_PAIR}|\Z)", re.DOTALL)
"""An argument that is one setting, whose value may have spaces and quotes."""
_NAMED = re.compile(
    rf"(?<![\w./-])(?:(?P<flag>--?{_NAME})(?:=|(?P<space>(?:[ \t]|\\\n)+|['\"], ?(?=['\"])))"
    rf"|(?P<name>{_NAME})(?:\\?['\"])?(?P<sign>=(?!=)| = |: ?(?![:/]/)))"
)
_VALUE = re.compile(
    r"""\\"(.*?)\\"|"((?:\\.|[^"\\\n])*+)"(?![\w'"])|'((?:\\.|[^'\\\n])*+)'(?![\w'"\\])"""
    r"""|(\[[^][\n]*]|\{[^{}\n]*})(?![^\s,}'"])"""
    rf"""|(?:Bearer |Basic |Token )?((?:\\ |(?!{_NEXT_PAIR}|['"],)\S)+)"""
)
"""In escaped quotes, in double or single quotes, a list or a dict, or a bare word. Each of the five has a group."""
_CLOSING = "'\"`)]},;:"
_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|wandb_v1_|xox[abprs]-|AIza|ya29\.)[\w-]{20,}"
    r"|sk-(?=[\w-]{0,60}[A-Z]|[a-z0-9]{32})[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,200}\.eyJ[\w-]+\.[\w-]+"
    r"|(?<=Bearer )[\w.~+/=-]{16,}|(?<=hooks\.slack\.com/services/)[\w/]+"
    r")|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]*"
)
"""Tokens of Hugging Face, GitHub, GitLab, W&B, Slack, Google, OpenAI and AWS, JSON web tokens, and private keys."""
_BARE_LOGIN = re.compile(r"^(?:[\w.-]+=)?[\w.-]+:(?![:/]|\d+/)(\S+)@[\w.-]+(?::\d{1,5})?(?:/|$)")
_CURL_LOGIN = re.compile(r"\bcurl\b[^|;\n]*?\s(?:-u ?|--user )['\"]?[^\s:]*:([^\s'\"]+)")
_CODE_OR_PATH = re.compile(r"^ {4}.*|(?<![^\s'\"(])/\S*", re.MULTILINE)


def _in_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, list[_Secret]]]:
    before = ""
    for argument in arguments:
        is_script = bool(_SHELL_FLAG.fullmatch(before)) and " " in argument
        secrets = [*_in_urls(argument, _LOGIN if is_script else _LONE_LOGIN), *_by_shape(argument)]
        secrets += _by_name(argument, is_message=False)
        for pattern in (_BARE_LOGIN, _CURL_LOGIN):
            secrets += [_Secret(*match.span(1), is_password=True) for match in pattern.finditer(argument)]
        if is_value := bool(_FLAG.fullmatch(before)) and not _NEXT_FLAG.match(argument):
            secrets += _value_of(before, argument, 0, len(argument))
        if not is_script and (setting := _SETTING.match(argument)):
            secrets += _value_of(setting[1] or setting[3], argument, *setting.span(2 if setting[1] else 4))
        yield argument, secrets
        if not (is_value and before.endswith(("keys", "tokens", "secrets", "passwords"))):  # These take several values.
            before = argument


def _in_message(text: str) -> list[_Secret]:
    return [*_in_urls(text, _LOGIN), *_by_shape(text), *_by_name(text, is_message=True)]


def _by_shape(text: str) -> list[_Secret]:
    return [_Secret(*match.span()) for match in _SHAPES.finditer(text)]


def _by_name(text: str, *, is_message: bool) -> Iterator[_Secret]:
    """Finds `--name value`, `name=value` and `"name": "value"`."""
    spans = [match.span() for match in _CODE_OR_PATH.finditer(text)] if is_message else []
    in_code_or_path = {named.start() for span in spans for named in _NAMED.finditer(text, *span)}
    end = 0
    for named in _NAMED.finditer(text):
        name, is_quoted = named["flag"] or named["name"], text.startswith(("'", '"', '\\"'), named.end())
        if named.end() < end or not _names_a_secret(name):
            continue
        if named["space"] and _NEXT_FLAG.match(text, named.end() + is_quoted):
            continue
        if is_message and named["name"]:
            # Prose has "bad token: expected", code has `token=args.token`, and a sweep's folder has `a=1,hash_key=2`.
            is_setting = named["sign"] == "=" and named.start() not in in_code_or_path
            if name == "key" or not (is_quoted or is_setting):
                continue
        if (value := _VALUE.match(text, named.end())) and not text.startswith(f"{MASK}/", named.end()):
            start, end = value.span(value.lastindex or 0)
            if unquoted := value[5]:
                end = start + len(unquoted.rstrip(_CLOSING))
            yield from _value_of(name, text, start, end)


# URLs.

_SCHEME = r"(?<![a-z0-9+])(?P<scheme>[a-z][a-z0-9+]{1,20})://"
_USER = r"(?P<user>[^\s:/?#\[\"]*)"
_COLON = r":(?!\d{1,5}(?:/|['\"],)|:[a-z0-9:]+://)"
"""The colon before a password: not the one before a port, and not the `::` that chains fsspec's URLs."""
_LOGIN = re.compile(rf"{_SCHEME}{_USER}(?:{_COLON}(?P<password>(?:(?!://)\S)*))?@", re.IGNORECASE)
_LONE_LOGIN = re.compile(rf"{_SCHEME}{_USER}(?:{_COLON}(?P<password>(?:(?!://| --).)*))?@", re.IGNORECASE)
"""Where the URL stands alone, its password may have spaces."""
_HOST_AND_PATH = re.compile(r"@(?:localhost|[\w-]+(?:\.[\w-]+)+|[\w-]+(?=:\d))(?::\d+)?/")
"""A password may have `@` and `/`, so it reaches to the last `@`, unless an earlier one is clearly before a host."""
_USER_IS_A_PLACE = re.compile(r"abfss?|wasbs?|az|adl|oci|(git\+)?ssh|s?ftps?|smb|(web)?hdfs", re.IGNORECASE)
"""In these schemes the user's name picks a container or a home folder. In others it may be a token."""
_QUERY = re.compile(rf"{_SCHEME}(?:(?!://)[^\s?])*\?(?P<query>(?:(?!::[a-z0-9]+://|['\"],)\S)+)", re.IGNORECASE)
_PARAMETER = re.compile(r"(?:(?P<name>[^&=]*)=)?(?P<value>[^&]*)")


def _in_urls(text: str, logins: re.Pattern[str]) -> Iterator[_Secret]:
    passwords = []
    for login in logins.finditer(text):
        if not _USER_IS_A_PLACE.fullmatch(login["scheme"]):
            yield _Secret(*login.span("user"))
        if login["password"]:
            start, end = login.span("password")
            host = _HOST_AND_PATH.search(text, start, end)
            passwords.append(_Secret(start, host.start() if host else end, is_password=True))
    yield from passwords
    for start, end, _ in passwords:  # A password's `?` does not begin a query.
        text = text[:start] + "*" * (end - start) + text[end:]
    for url in _QUERY.finditer(text):
        start = url.start("query")
        for parameter in _PARAMETER.finditer(text, start, start + len(url["query"].rstrip(_CLOSING + "."))):
            is_glob = parameter["name"] is None and not url["scheme"].lower().startswith("http")
            # A file's name may have been added to a masked URL.
            if not is_glob and not parameter["value"].startswith(MASK):
                yield _Secret(*parameter.span("value"))
