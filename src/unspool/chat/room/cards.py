"""Read Character Card V2 and V3 files, as JSON or inside a PNG picture."""

import base64
import io
import re
from typing import Any

from unspool._utils import files
from unspool._utils.strings import checked_text
from unspool.errors import InputError

_PNG = b"\x89PNG\r\n\x1a\n"
_CARD_FIELDS = {
    "system_prompt": "{}",
    "description": "{}",
    "personality": "{{{{char}}}}'s personality: {}",
    "scenario": "Scenario: {}",
    "mes_example": "Examples of how {{{{char}}}} talks:\n{}",
    "post_history_instructions": "{}",
}


def parse_card(data: bytes, path: str) -> dict[str, Any]:
    """A card's name, description, greeting and lorebook."""
    card = files.parse_json(files.decode(_embedded(data, path) if data.startswith(_PNG) else data, path), path)
    card = card.get("data", card) if isinstance(card, dict) else None
    if not isinstance(card, dict) or not card.get("name"):
        raise InputError(f"{path} is not a Character Card: it has no name. Export it as a V2 or V3 card.")
    texts = {key: checked_text(card.get(key) or "", f"{path}: {key}") for key in (*_CARD_FIELDS, "first_mes")}
    texts = {key: re.sub(r"(?i)<START>\s*|\{\{original\}\}", "", text).strip() for key, text in texts.items()}
    description = "\n\n".join(form.format(texts[key]) for key, form in _CARD_FIELDS.items() if texts[key])
    name = card.get("nickname") or card["name"]
    return {
        "name": name,
        "description": description,
        "greeting": texts["first_mes"],
        "lorebook": card.get("character_book"),
    }


def _embedded(png: bytes, path: str) -> bytes:
    from PIL import PngImagePlugin

    try:
        chunks = {key.lower(): text for key, text in PngImagePlugin.PngImageFile(io.BytesIO(png)).text.items()}
        return base64.b64decode(chunks.get("ccv3") or chunks["chara"])
    except KeyError:
        raise InputError(f"{path} is a picture with no Character Card in it. Image editors often drop it.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} is a damaged picture or card ({error}). Fetch it again.") from None
