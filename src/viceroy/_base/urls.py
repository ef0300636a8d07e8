"""URLs without what could grant access: for showing, for logging, and for naming a download."""

import hashlib
import re

_IN_TEXT = re.compile(r"[A-Za-z][\w+.-]{0,31}://\S*[^\s'\",.)]")
_CHAIN = re.compile(r"::(?=[\w+.-]+://)")  # As in fsspec's zip://*.txt::https://host/a.zip.
# People leave `/`, `?` and `@` unescaped in a password. After a host or its port, a `?` begins the query.
_USER = re.compile(r"(?:[^/:@?\[]*:(?!\d*(?:[/?]|$))[^@]*@)?(?:(?![^/@:]*(?::\d+)?\?)[^/]*@)?")
_NO_USER = ("hf", "github", "abfs", "abfss", "az", "oci")  # Their `@` follows a repository or a container.
_SIGNATURE = r"x-(amz|goog|oss)-.*|\w*access_?(key_?)?id|signature|expires|policy|key-pair-id"
_AZURE_SIGNATURE = r"sig|s[eiprstv]|sip|spr|srt|sdd|sk[estv]|sk[ot]id"
_CREDENTIAL = r"(access|private)_token|api_?key|password"  # A plain `token` or `key` may choose the file.
_LOGGED = re.compile(r"#download=([0-9a-f]{20})$")


def _parts(link: str) -> tuple[str, str, str, str]:
    """The scheme with its `://`, the user with the `@`, the place, and the query with the `?`."""
    scheme, mark, rest = link.partition("://")
    name = scheme.rpartition(":")[2].lower()
    user = found[0] if name not in _NO_USER and (found := _USER.match(rest)) else ""
    rest = rest.removeprefix(user)
    # In other stores, a `?` is usually a wildcard.
    query = re.search(r"\?" if name in ("http", "https") else r"\?[\w-]+=", rest)
    end = query.start() if query else len(rest)
    return scheme + mark, user, rest[:end], rest[end:]


def public(url: str) -> str:
    """The URL without its user, password and query. A path stays as it is."""
    return "::".join(
        scheme + place for scheme, _, place, _ in map(_parts, _CHAIN.split(_LOGGED.sub("", url)))
    )


def has_secrets(url: str) -> bool:
    """Whether it has a password or a query. A user's name alone is no secret."""
    return any(":" in user or query for _, user, _, query in map(_parts, _CHAIN.split(url)))


def scrubbed(text: str, url: str = "") -> str:
    """The text with each URL in it made public. The secrets of `url` are removed wherever they stand."""
    for _, user, _, query in map(_parts, _CHAIN.split(url)):
        text = text.replace(user, "").replace(query if len(query) > 1 else "", "")
    return _IN_TEXT.sub(lambda found: public(found[0]), text)


def key_of(url: str) -> str:
    """A digest of what the URL names, which stays the same when it gets a new password or signature."""
    if found := _LOGGED.search(url):
        return found[1]
    kept = []
    for scheme, _, place, query in map(_parts, _CHAIN.split(url)):
        pairs = [(pair.partition("=")[0].lower(), pair) for pair in query[1:].split("&") if pair]
        names, passing = {name for name, _ in pairs}, [_CREDENTIAL]
        passing += [_SIGNATURE] * any(name.endswith("signature") for name in names)
        passing += [_AZURE_SIGNATURE] * ("sig" in names)
        kept.append([scheme, place, *(p for name, p in pairs if not re.fullmatch("|".join(passing), name))])
    return hashlib.sha256(ascii(kept).encode()).hexdigest()[:20]


def for_log(url: str) -> str:
    """The public URL. If that is not all of it, the key follows, by which `--resume` finds the download."""
    return url if public(url) == url else f"{public(url)}#download={key_of(url)}"


def lacks_secrets(url: str) -> bool:
    """Whether `for_log` has taken something out of it, so that it no longer names the same file."""
    return bool(_LOGGED.search(url))
