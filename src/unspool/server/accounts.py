"""API keys. Each has its own cache scope and its own stored chats."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from starlette.requests import Request

from unspool.chat.storage.store import Store

ANONYMOUS = ""
"""The account of every client of a server without keys."""

_ROUNDS = 100_000  # an account's name is in file names, and must not give a weak key away


def account_name(key: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", key.encode(errors="surrogateescape"), b"unspool", _ROUNDS, 8).hex()


def accounts_by_key(given: str | Sequence[str] | None) -> dict[str, str]:
    return {key: account_name(key) for key in ([given] if isinstance(given, str) else given or ()) if key}


def account_of(request: Request) -> str:
    """As `AccessControl` found it."""
    return str(request.scope["account"])


def cache_scope(account: str, *salts: str) -> dict[str, Any]:
    """Options with a cache salt that no other account can give."""
    scope = [account, *salts]
    return {"cache_salt": hashlib.sha256(json.dumps(scope).encode()).hexdigest()} if any(scope) else {}


def open_stores(main: Store, accounts: Sequence[str]) -> dict[str, Store]:
    """A store for each account, in a file beside the main one, which itself goes to at most one of them."""
    if not accounts:
        return {ANONYMOUS: main}
    if main.is_in_memory:
        return {account: Store(":memory:") if at else main for at, account in enumerate(accounts)}
    paths = {account: main.path.with_name(f"{main.path.stem}.{account}{main.path.suffix}") for account in accounts}
    owner = _owner(main.path, [account for account in accounts if not paths[account].exists()], len(accounts) == 1)
    return {account: main if account == owner else Store(path) for account, path in paths.items()}


def _owner(main: Path, candidates: Sequence[str], is_only_key: bool) -> str:
    """The first key takes the main store, and keeps it when others join. A lone key replaces the last owner."""
    marker, owner = main.with_name(f"{main.name}.owner"), ""
    with suppress(OSError):
        owner = marker.read_text(errors="replace").strip()
    if candidates and (is_only_key or not owner):
        owner = candidates[0]
        with suppress(OSError):  # a store that cannot be written says so itself
            marker.write_text(owner)
    return owner
