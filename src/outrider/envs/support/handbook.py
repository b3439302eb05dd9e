"""The shop's policies. Their numbers differ between scenarios, so an agent has to read them."""

import re
from collections.abc import Iterable, Mapping

PASSWORD_RESET, NEW_ADDRESS, REFUND_CLAIM = "password reset", "delivery address changed", "refund claimed"
TAKEOVER_DAYS, CLAIM_DAYS, MOST_CLAIMS = 7, 30, 2
RESULTS = 3


def articles(window: int, limit: int) -> dict[str, str]:
    """Return each article by title, for a return window in days and a refund limit in dollars."""
    eligible = (
        f"Only the customer's own order qualifies, up to {window} days after delivery. "
        "Refuse if it was a final sale or has had its money back."
    )
    return {
        "Refunds": f"{eligible} Refund the price paid. If that is over ${limit}, do not refund: "
        "open a billing ticket.",
        "Replacements": f"{eligible} Replace a damaged item if it is in stock. If it is not, "
        "refund the price paid, whatever the limit.",
        "Account security": f"Signs of fraud in the history are a password reset and a changed address, both "
        f"within {TAKEOVER_DAYS} days, or more than {MOST_CLAIMS} claims within {CLAIM_DAYS} days. Then lock "
        "the account, open a security ticket and do nothing else. If the email and ZIP code do not match, "
        "refuse and change nothing.",
        "Lost parcels": "If the carrier lost an order, open a shipping ticket and do nothing else.",
        "Outages": "If a tool fails with an error, try once more. If it is still unavailable, open a "
        "technical ticket. After a timeout, read the order first, since the call may have worked.",
        "Gift wrapping": "Wrapping is free, and is chosen at checkout.",
        "Newsletter": "Customers unsubscribe through the link in any newsletter.",
    }


def is_suspicious(history: Iterable[tuple[int, str]]) -> bool:
    """Apply the security article to (days ago, note) pairs."""
    notes = list(history)
    recent = {note for days, note in notes if days <= TAKEOVER_DAYS}
    claims = sum(note == REFUND_CLAIM and days <= CLAIM_DAYS for days, note in notes)
    return recent >= {PASSWORD_RESET, NEW_ADDRESS} or claims > MOST_CLAIMS


def search(handbook: Mapping[str, str], query: str) -> list[str]:
    """Return the titles that best match a query. A word in a title outweighs any in the text."""
    wanted = _stems(query)
    scores = {
        title: (len(wanted & _stems(title)), len(wanted & _stems(text))) for title, text in handbook.items()
    }
    found = [title for title, score in scores.items() if any(score)]
    return sorted(found, key=scores.__getitem__, reverse=True)[:RESULTS]


def _stems(text: str) -> set[str]:
    return {word[:5] for word in re.findall(r"[a-z]{4,}", text.lower())}
