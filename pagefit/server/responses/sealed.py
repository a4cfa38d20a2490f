"""Reasoning as `encrypted_content`, the only form in which some clients send it back.

It is merely encoded, since the same item shows it in the clear.
"""

import base64

_PREFIX = "pagefit:"


def seal(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for what another server sealed."""
    if not sealed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
