"""A shop's help desk: its tools, what they give back, and what customers ask."""

import json
from typing import Any

from draftwire import Tool, ToolCall
from tests.support.schemas import TEXT, WHOLE, record

SYSTEM = "You work at the help desk of a shop. Look facts up with the tools, and never guess."
TOOLS = [
    Tool("get_order", "Gives an order's items and status.", record(order_id=TEXT)),
    Tool("search_products", "Finds products by keywords.", record(query=TEXT)),
    Tool("track_parcel", "Says where a parcel is.", record(tracking_number=TEXT)),
    Tool(
        "create_ticket",
        "Passes a problem on to the staff.",
        record(order_id=TEXT, summary=TEXT, priority=WHOLE | {"minimum": 1, "maximum": 3}),
    ),
]
QUESTIONS = [
    "What is the status of my order A-1042?",
    "Find me a waterproof hiking jacket, and tell me its price.",
    "Where is my parcel? The tracking number is ZX90817263.",
    "The lamp in order B-2210 came with a cracked shade. Please open a ticket with priority 2.",
    "Which items are in order C-7788?",
    "Do you sell a cast iron frying pan? Search for one.",
    "Track the parcel QP55501984 for me, please.",
    "Open a ticket with priority 1 for order D-3051: I was charged twice.",
]


def run(call: ToolCall) -> str:
    given = json.loads(call.arguments)
    results: dict[str, Any] = {
        "get_order": {
            "order_id": given.get("order_id"),
            "status": "shipped",
            "items": ["steel water bottle", "wool socks"],
            "total": "41.50 EUR",
        },
        "search_products": [
            {"name": f"Classic {given.get('query')}", "price": "59.00 EUR", "in_stock": True},
            {"name": f"Premium {given.get('query')}", "price": "94.00 EUR", "in_stock": False},
        ],
        "track_parcel": {"location": "the depot in Leipzig", "expected_delivery": "Thursday"},
        "create_ticket": {"ticket_id": "T-88213", "status": "open", "reply_within": "24 hours"},
    }
    return json.dumps(results[call.name])
